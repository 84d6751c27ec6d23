"""A hang is found in every stage, and slow work that moves is left alone."""

import re

import pytest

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
