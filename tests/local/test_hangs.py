"""A hang is found in every stage, and slow work that moves is left alone."""

import re
from pathlib import Path

import pytest

from mnist_runtime.channel import CHANNEL_VARIABLE
from mnist_supervisor import scratch
from mnist_supervisor.ranks.ask_stacks import ask
from mnist_supervisor.ranks.stacks import STACKS_SOCKET
from tests.local.processes import halting, script

IMPATIENT = {"stallTimeoutSeconds": 5}


@pytest.mark.parametrize(
    ("stage", "index"), [("loading", 1), ("preparing", 1), ("evaluating", 1), ("saving", 0)]
)
def test_hang_is_named_with_its_stage_and_its_stack(trainers, stage, index):
    workers = trainers.pods(halting(), HANG_WHILE=stage)
    for worker in workers:
        report = worker.ends("Stalled", 1)
        assert report.message.startswith(
            f"worker {index} (rank {index}) has shown no work for 5 s while {stage}"
        )
        assert report.culprit == index
    assert re.search(r'stacks of rank.*halting.py", line \d+ in _pass', workers[index].log, re.DOTALL)


def test_script_that_does_nothing_before_its_first_step_is_found_after_the_start_timeout(trainers):
    spec = script("-c", "import time; time.sleep(999)", recovery=IMPATIENT | {"startTimeoutSeconds": 6})
    report = trainers.local(spec).ends("Stalled", 1)
    assert (report.message.startswith("no process has shown work for 6 s"), report.culprit) == (True, None)


def test_script_that_hangs_in_a_save_is_found(trainers):
    spec = script("unruly.py", "save", workers=2, recovery=IMPATIENT, checkpoint={"everySteps": 3})
    report = trainers.local(spec, "--output", "out").ends("Stalled", 1)
    assert "(rank 1) has shown no work for 5 s while saving" in report.message


def test_different_collectives_are_named(trainers):
    report = trainers.local(script("unruly.py", "differ", workers=2, recovery=IMPATIENT)).ends("Stalled", 1)
    calls = r"\(rank 0 in all_reduce at unruly.py:\d+, rank 1 in barrier at unruly.py:\d+\)"
    assert re.search(f"different collectives for 5 s {calls}", report.message)
    assert report.culprit is None


def test_by_default_a_sleep_is_left_alone_and_a_stuck_loader_is_found_early(trainers):
    trainer = trainers.local(script("stuck_loader.py", workers=2))
    trainer.says("resting")
    channel = Path(trainer.ranks()[0].environ()[CHANNEL_VARIABLE])
    path = channel.with_name(STACKS_SOCKET)
    assert path in scratch.find(f"*/{STACKS_SOCKET}")

    def with_the_nap():
        seen = "".join(f"{each['rank']} {each['name']} {each['stack']}\n" for each in ask(path))
        return "in nap" in seen and seen

    seen = trainer.wait(with_the_nap, "a child's stack")
    assert all(words in seen for words in ("in barrier", "in rest", "1 sleep   no Python stack (sleeping)"))
    assert "_show_life" not in seen

    report = trainer.ends("Stalled", 1)
    assert re.search(
        r"\(rank 1\) has finished no step for \d\d s after step 3, .* in all_reduce", report.message
    )
    assert "children alive: [True, True]" in trainer.log
    assert "the timeout is 20 days" in trainer.log
    assert re.search(
        r'stacks of rank 1:.*its process.*stuck_loader.py", line \d+ in __getitem__', trainer.log, re.S
    )


STUCK_IN_A_SNAPSHOT = """
import inspect, threading, time, torch, torch.distributed as dist, mnist_runtime as run
dist.init_process_group("gloo")

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 9999

    def __getitem__(self, at):
        is_saving = any(each.name == "mnist-saving" for each in threading.enumerate())
        is_peeking = any(each.function == "peek" for each in inspect.stack(0))
        if dist.get_rank() == 1 and at > 20 and is_saving and is_peeking:
            threading.Event().wait()
        return at

for step, number in run.steps(torch.utils.data.DataLoader(Numbers()), state={"sums": {"a": torch.zeros(3)}}):
    time.sleep(0.05)
    dist.barrier()
"""


def test_loader_that_is_stuck_while_a_snapshot_waits_for_it_is_found_early(trainers):
    report = trainers.local(script("-c", STUCK_IN_A_SNAPSHOT, workers=2), "--output=out").ends("Stalled", 1)
    assert re.search(r"\(rank 1\) has finished no step for \d\d s", report.message)


def test_rank_that_is_aborted_for_waiting_is_not_blamed(trainers):
    for worker in trainers.pods(script("late.py", "cpu", "abort", workers=2)):
        report = worker.ends("Stalled", 1)
        assert "(rank 0) gave up waiting for worker 1 (rank 1) in all_reduce" in report.message
        assert report.culprit == 1
