"""What the benchmarks' figures rest on. Nothing here is timed."""

import contextlib
import sys

import psutil
import pytest

from benchmarks.peers.step_log import Step, goodput, same_weights, seconds_to_next_step
from benchmarks.table import Row
from benchmarks.training.turns import Entrant, race
from tests.local.processes import until

_DIES_BEFORE_ITS_RANK = """
import os, pathlib, signal, subprocess, sys
rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path(sys.argv[1]).write_text(str(rank.pid))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
print("ready", flush=True)
signal.sigwait([signal.SIGCONT])
os._exit(1)
"""


@pytest.mark.parametrize(
    ("repeats", "measured"),
    [
        ([1, 1.5, 2], "1.5 s"),
        ([1, 1.5, 9], "1.5 s (close)"),
        ([1, 3, 4], "**3 s, missed** (close)"),
        ([3, 4, 9], "**4 s, missed**"),
    ],
)
def test_row_tells_its_median_and_whether_the_repeats_agree(repeats, measured):
    row = Row.of_repeats(repeats, what="x", unit="s", at_most=2)
    assert str(row) == f"| x | ≤ 2 s | {measured} | 3 repeats: {repeats[0]} to {repeats[-1]} |"


def test_goodput_counts_a_repeated_step_once_and_half_a_batch_half():
    def step(number, ended, ranks=2, checksum=None):
        return Step(0, 1, number, ended - 1, ended, ranks, checksum)

    restarted = [step(1, 0), step(2, 1, checksum=7), step(3, 2), step(3, 7), step(4, 8, checksum=0)]
    assert goodput(restarted, step_seconds=1) == 100 * 3 / 8
    assert seconds_to_next_step(restarted, kill=1.5) == 5.5
    assert goodput([step(1, 0), step(2, 1, ranks=1), step(3, 2)], step_seconds=1) == 75
    assert same_weights(restarted, [step(2, 1, checksum=7), step(4, 3, checksum=9)]) == {2: True, 4: False}


def test_contender_that_dies_leaves_no_frozen_rank(tmp_path):
    command = sys.executable, "-c", _DIES_BEFORE_ITS_RANK, str(tmp_path / "pid")
    with pytest.raises(RuntimeError, match="failed"):
        race(Entrant(command=command, ready="ready", read=print))
    with contextlib.suppress(psutil.NoSuchProcess):  # its new parent may have reaped it
        rank = psutil.Process(int((tmp_path / "pid").read_text()))
        until(lambda: rank.status() == psutil.STATUS_ZOMBIE, "the rank's end")
