"""Lies beside a script, which calls `tick()` once in each step. Without a marker file it does nothing.

A marker `fault-0` that holds `kill 1 9` ends rank 1 in the ninth step that its process takes. With `stop`,
the rank waits there until somebody has sent SIGTERM to the supervisor and removed the marker.
`fault-1` is for the processes that come next.
"""

import itertools
import os
import signal
import time
from pathlib import Path

_marker = min(Path().glob("fault-*"), default=None)
_kind, _rank, _nth = _marker.read_text().split() if _marker else (None, None, None)
_ticks = itertools.count(1)


def tick():
    if not _marker or _rank != os.environ["RANK"] or next(_ticks) < int(_nth):
        return
    if _kind == "stop":
        _await_stop()
    elif _await_checkpoint():  # or else in the next step
        _marker.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def _await_stop():
    """It writes no file, as a step that does is not taken twice for a check."""
    if _marker.exists():
        print(f"waiting for a stop: {_marker}", flush=True)
        while _marker.exists():
            time.sleep(0.02)
        time.sleep(0.3)
    time.sleep(0.1)  # so that the loop does not outrun the stop


def _await_checkpoint():
    run, deadline = Path(os.environ["MNIST_OUTPUT_DIR"]).parent, time.monotonic() + 10
    while not any(int(each.stem.removeprefix("step-")) for each in run.glob("checkpoints/*/step-*.ckpt")):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
