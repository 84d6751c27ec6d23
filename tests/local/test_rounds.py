"""Restarts in place, the snapshots that they go on from, and the account of the time that they cost."""

import os
import signal

import psutil
import pytest
import torch

from mnist_store import open_folder, read_log, read_result
from tests.local.processes import script, toy, trains_past_a_snapshot

pytestmark = pytest.mark.preloaded

ENDLESS = 10**6
RARE_SAVES = {"everySeconds": 3600}


def test_crash_and_hang_keep_the_workers_and_the_weights(trainers, undisturbed_toy):
    spec = toy(workers=2, checkpoint=RARE_SAVES, recovery={"stallTimeoutSeconds": 5})
    first, second = trainers.pods(spec, restarts=2, PACE=0.1)
    step = trains_past_a_snapshot(first)
    first.ranks()[0].kill()
    first.steps_in_round(1)
    first.reaches(lambda beat: (beat.checkpoint.step or 0) >= step, "the snapshot to be stored")
    assert second.get("/readyz")[0] == 200
    second.ranks()[0].suspend()
    first.steps_in_round(2)
    (trainers.folder / "hurry").touch()

    report = first.ends("Completed", 0)
    result = report.result
    assert (result.weights_sha256, result.restarts) == (undisturbed_toy.weights_sha256, 2)
    assert [(each.reason, each.worker) for each in report.rounds.recent] == [("Killed", 0), ("Stalled", 1)]
    assert second.ends("Completed", 0).rounds == report.rounds
    assert result.lost_seconds.keys() == {"Killed", "Stalled", "Saving"}
    assert result.lost_seconds["Stalled"] > 5
    assert 0 < result.goodput < 0.9 < undisturbed_toy.goodput
    folder = open_folder(str(trainers.pod_folder))
    assert read_result(folder) == result
    assert read_log(folder, 1).index("stacks of rank 1") < read_log(folder, 1).index("in place (2 of 2)")


def test_worker_keeps_to_the_restarts_that_are_left(trainers):
    [worker] = trainers.pods(toy(ENDLESS), restarts=1, PACE=0.01)
    for number, signal_number in enumerate((signal.SIGKILL, signal.SIGSEGV)):
        worker.steps_in_round(number)
        worker.ranks()[0].send_signal(signal_number)
    report = worker.ends("Killed", 1)
    assert ("SIGSEGV" in report.message, report.rounds.by_cause) == (True, {"Killed": 1})


def test_fault_that_comes_again_at_its_step_is_left_to_the_operator(trainers):
    first, second = trainers.pods(toy(workers=2), restarts=9, FAULT="exception", ONLY_RANK=1)
    assert second.ends("Exception", 1).rounds.by_cause == {"Exception": 1}
    assert first.ends("PeerLost", 1).culprit == 1


def test_worker_that_cannot_come_back_costs_no_restart_in_place(trainers):
    first, second = trainers.pods(toy(ENDLESS, workers=2), restarts=9, PACE=0.01)
    first.steps_in_round(0)
    psutil.Process(second.process.pid).children()[0].kill()  # its fork server
    assert second.ends("Killed", 1).rounds is None
    first.process.terminate()  # as the operator would
    report = first.ends("PeerLost", 1)
    assert (report.culprit, report.rounds) == (1, None)


def test_no_snapshot_is_taken_without_room(trainers):
    [worker] = trainers.pods(toy(ENDLESS, checkpoint=RARE_SAVES), PACE=0.05, MNIST_DISK_LIMIT=100_000)
    worker.says("no room for a snapshot")
    worker.passes_step(worker.heartbeat().progress.step + 5)
    worker.ranks()[0].kill()
    assert worker.ends("Killed", 1).checkpoint.step is None


def test_sharded_script_goes_on_from_its_snapshot_exactly(trainers):
    spec = script("resumable.py", "fsdp", workers=2, checkpoint=RARE_SAVES)
    first, second = trainers.pods(spec, restarts=1, PACE=0.4, LOADER_WORKERS=0)
    step = trains_past_a_snapshot(first)
    (trainers.pod_folder / "work/hurry").touch()
    second.ranks()[0].kill()
    result = first.completes()
    assert (result.restarts, result.resumed_from_step >= step) == (1, True)
    trainers.local(spec, "--output", "calm", LOADER_WORKERS=0).completes()
    for name in ("weights-0.pt", "weights-1.pt"):
        folders = trainers.pod_folder, trainers.folder / "calm"
        torch.testing.assert_close(*(torch.load(each / "work" / name) for each in folders), rtol=0, atol=0)


FAILS_TWICE = """
import os, subprocess, sys
count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if count == 0:
    print("stray", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
sys.exit(2 - count)
"""


@pytest.mark.real_start
def test_local_run_restarts_only_when_asked_and_leaves_no_process(trainers):
    assert trainers.local(script("-c", "exit(1)")).ends("Exception", 1).rounds is None
    run = trainers.local(script("-c", FAILS_TWICE), "--max-restarts=2", "--output=out", "--overwrite")
    assert run.completes().restarts == 2
    with pytest.raises(ProcessLookupError):
        os.kill(int(run.says(r"stray (\d+)")[1]), 0)
    assert "restarting (1 of 2): worker 0 (rank 0) exited with code 2" in run.log


def test_local_script_that_fails_alike_twice_is_not_tried_a_third_time(trainers):
    run = trainers.local(script("-c", "1 / 0"), "--max-restarts=9")
    assert run.ends("Exception", 1).rounds.count == 1


@pytest.mark.real_start
def test_rounds_leave_no_threads_or_descriptors_behind(trainers):
    spec = script(
        "-c", "import os, time; print('up', os.environ['TORCHELASTIC_RESTART_COUNT']); time.sleep(600)"
    )
    run, held = trainers.local(spec, "--max-restarts=30"), []
    supervisor = psutil.Process(run.process.pid)
    for number in range(24):
        run.says(f"up {number}\n")
        held.append(supervisor.num_fds() + supervisor.num_threads())
        run.ranks()[0].kill()
    assert min(held[-4:]) <= max(held[2:6])
