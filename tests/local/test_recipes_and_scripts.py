"""What the supervisor does alike for a recipe and a script: each behaviour, once for each kind."""

import re
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import pytest

from mnist_store import newest_checkpoint, open_folder, read_history, read_log
from tests.local.processes import Trainers, files_in, halting, script, toy, trains_past_a_snapshot

pytestmark = pytest.mark.preloaded

ENDLESS = 10**6
IMPATIENT = {"stallTimeoutSeconds": 5}
WAITS_FOR_A_CHILD = """
import subprocess, sys
from mnist_runtime.session import attach
attach().end_step(3)
subprocess.run([sys.executable, "-c", "import time\\nend = time.time() + 8\\nwhile time.time() < end: pass"])
"""


class Kind(NamedTuple):
    name: str
    spec: Callable[..., dict]
    weights: Callable[..., object]
    """Of a result."""
    hanging: dict
    """A spec whose rank 1 hangs in a step under FAULT=hang."""
    hang: tuple[int, str]
    """The step before it, and its frame in the stack."""
    slow: dict
    """A spec that under SLOW takes three steps, and has a child process work beyond the stall timeout."""


RECIPE = Kind(
    name="recipe",
    spec=toy,
    weights=lambda result: result.weights_sha256,
    hanging=toy(20, workers=2, recovery=IMPATIENT),
    hang=(10, r'toys.py", line \d+ in _hang'),
    slow=halting(),  # which also reads and computes at length
)
SCRIPT = Kind(
    name="script",
    spec=lambda steps=200, **fields: script("toy.py", steps, **fields),
    weights=lambda result: result.metrics["weights"],
    hanging=script("unchanged.py", "hang", workers=2, recovery=IMPATIENT),
    hang=(5, r'unchanged.py", line \d+ in wait_for_ever'),
    slow=script("-c", WAITS_FOR_A_CHILD, recovery=IMPATIENT),
)


@pytest.fixture(scope="module", params=[RECIPE, SCRIPT], ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def undisturbed_weights(kind, request, tmp_path_factory):
    if kind is RECIPE:  # other modules need it too
        return kind.weights(request.getfixturevalue("undisturbed_toy"))
    started = Trainers(tmp_path_factory.mktemp("undisturbed"))
    try:
        return kind.weights(started.local(kind.spec(workers=2)).completes())
    finally:
        started.kill_all()


def test_stop_loses_no_step_and_a_finished_run_is_not_trained_again(trainers, kind, undisturbed_weights):
    spec = kind.spec(workers=2, checkpoint={"everySeconds": 0}, minAccuracy=0.999)
    workers = trainers.pods(spec, PACE=0.2)
    seen = workers[1].passes_step(2)
    for _ in range(3):
        workers[1].process.terminate()
    reports = [worker.ends("Interrupted", 143) for worker in workers]
    [step] = {step for report in reports for step in (report.progress.step, report.checkpoint.step)}
    assert step >= seen
    assert {report.message for report in reports} == {f"worker 1 was asked to stop and saved step {step}"}
    assert all(report.first_step_time for report in reports)
    assert workers[0].log.endswith("continue it with resumeFrom: team/run-1234\n")

    result, nothing = (worker.completes() for worker in trainers.pods(spec, attempt=1))
    assert (result.resumed_from_step, kind.weights(result), nothing) == (step, undisturbed_weights, None)
    log = read_log(open_folder(str(trainers.pod_folder)), 1)
    assert log.index(f"saved step {step}") < log.index(f"resumed from step {step}")

    [again] = trainers.pods(spec | {"workers": 1}, attempt=2, FAULT="exception")
    assert (again.completes(), again.report.progress.step) == (result, 200)


@pytest.mark.real_start
def test_crash_says_where_and_the_peer_only_lost_it(trainers, kind):
    first, second = trainers.pods(kind.spec(workers=2), FAULT="exception", ONLY_RANK=1, root=None)
    failure, echo = second.ends("Exception", 1), first.ends("PeerLost", 1)
    assert failure.message.startswith(
        "worker 1 (rank 1) raised ValueError: broken on <two> lines at toys.py:"
    )
    assert (failure.progress.step, failure.checkpoint) == (10, None)  # one pass comes before the first step
    assert (echo.culprit, failure.time < echo.time) == (1, True)
    assert ("Traceback" in second.log, "Traceback" in first.log) == (True, False)


def test_restart_resumes_exactly_and_does_not_overwrite_again(trainers, kind, undisturbed_weights):
    spec = kind.spec(workers=2, checkpoint={"everySteps": 5}, recovery={"maxRestarts": 1})
    run = trainers.local(spec, "--output=out", "--overwrite", PACE=0.1)
    saved = run.reaches(lambda beat: beat.checkpoint and beat.checkpoint.step, "a checkpoint").checkpoint.step
    run.ranks()[1].kill()
    (trainers.folder / "hurry").touch()
    result = run.completes()
    assert (result.resumed_from_step >= saved, kind.weights(result)) == (True, undisturbed_weights)


def test_snapshot_outlives_any_worker_but_the_first(trainers, kind):
    spec = kind.spec(ENDLESS, workers=2, checkpoint={"everySeconds": 3600})
    first, second = trainers.pods(spec, restarts=9, PACE=0.4)
    step = trains_past_a_snapshot(first)
    time.sleep(0.3)  # for the second worker's part to arrive
    second.signal_all(signal.SIGKILL)
    report = first.ends("PeerLost", 1)
    assert newest_checkpoint(open_folder(str(trainers.pod_folder))).step == report.checkpoint.step >= step


@pytest.mark.real_start  # the script sets a variable that torch reads at its import
def test_hang_is_named_with_its_stack_and_is_not_undone_by_sigterm(trainers, kind):
    workers, (step, frame) = trainers.pods(kind.hanging, ONLY_RANK=1, FAULT="hang"), kind.hang
    began = float(workers[1].says(r"pauses at (\S+)\n")[1])
    for worker in workers:
        worker.says("stacks of rank")
        worker.process.terminate()
    for worker in workers:
        report = worker.ends("Stalled", 1)
        assert report.message.startswith(f"worker 1 (rank 1) has finished no step for 5 s after step {step}")
        assert (report.culprit, report.progress.step) == (1, step)
        assert report.time.timestamp() - began < IMPATIENT["stallTimeoutSeconds"] + 10  # the promise
    assert re.search(f"stacks of rank 1:.*{frame}", workers[1].log, re.DOTALL)
    assert 'File "' in workers[0].log


def test_busy_child_process_is_work(trainers, kind):
    assert trainers.pods(kind.slow, SLOW="1")[0].completes().steps == 3


def test_non_finite_loss_that_returns_fails_the_run_and_is_never_saved(trainers, kind):
    [worker] = trainers.pods(kind.spec(checkpoint={"everySteps": 1}), FAULT="nan")
    report = worker.ends("NonFiniteLoss", 1)
    assert ("the loss is nan at step 11" in report.message, report.rounds.by_cause) == (
        True,
        {"NonFinite": 1},
    )
    kept = newest_checkpoint(open_folder(str(trainers.pod_folder))).step
    assert (kept <= 10, report.message.endswith(f"the checkpoint of step {kept} is kept")) == (True, True)
    assert read_history(open_folder(str(trainers.pod_folder)))[-1].step >= 10


def test_unfinished_runs_folder_is_refused_to_the_other_kind(trainers, kind):
    first = trainers.local(kind.spec(ENDLESS), "--output", "out", PACE=0.01)
    first.passes_step(1)
    first.process.terminate()
    first.ends("Interrupted", 143)
    files, other = files_in(trainers.folder / "out"), SCRIPT if kind is RECIPE else RECIPE
    refusals = {
        "--output": f"out holds the unfinished run of a {kind.name}",
        "--resume-from": f"in out is not a {other.name}'s",
    }
    for flag, words in refusals.items():
        assert words in trainers.local(other.spec(), flag, "out").ends("CheckpointRefused", 1).message
    assert files_in(trainers.folder / "out") == files
