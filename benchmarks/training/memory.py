"""One epoch of `fast` on MNIST, and on ten copies of it. Linux only, as it reads /proc."""

import contextlib
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.table import Row
from benchmarks.training.bench import ROOT, Bench, run

# With the collector off, as in the trainer.
_IMPORTS = (
    "import gc; gc.disable();"
    "import mnist_trainer.command, mnist_trainer.training.rank, os;"
    "print(open('/proc/self/status').read(), flush=True); os._exit(0)"
)


class Cost(NamedTuple):
    seconds: float
    resident: float
    """The peak of the largest process, in MB."""
    allocated: float
    """That without mapped files, of which a forked rank counts only the pages that it touches."""


def rows(bench: Bench) -> Iterator[Row]:
    rounds = [(_imports(), _epoch(bench, 1), _epoch(bench, 10)) for _ in range(bench.repeats)]
    seconds, resident, allocated = np.transpose(rounds)  # each for the imports, once and tenfold
    yield Row.of_repeats(
        resident[1].round(),
        what="Peak resident memory of the largest process, on MNIST",
        unit="MB",
        at_most=1000,
        detail=f"the imports alone take {np.median(resident[0]):.0f} MB",
    )
    for what, unit, (imports, once, tenfold) in (("time", "s", seconds), ("memory", "MB", allocated)):
        small, large = once - imports, tenfold - imports
        yield Row.of_repeats(
            large / small,
            what=f"Ten times the images, one epoch of `fast`: {what} beyond the imports",
            at_most=10,
            detail=f"{np.median(large):.1f} against {np.median(small):.1f} {unit}",
        )


def _imports() -> Cost:
    status, began, ended = run(sys.executable, "-c", _IMPORTS)
    return _cost(ended - began, [status])


def _epoch(bench: Bench, times: int) -> Cost:
    command, _ = bench.trainer_command("--model", "fast", "--epochs", 1, "--dataset", bench.data(times))
    began, statuses = time.monotonic(), []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout
        announced = (re.search(r"is process (\d+)", line) for line in trainer.stdout)
        rank = next((int(found[1]) for found in announced if found), 0)
        threading.Thread(target=trainer.stdout.read, daemon=True).start()
        while trainer.poll() is None:
            with contextlib.suppress(OSError):  # it has just ended
                status = Path(f"/proc/{rank}/status").read_text()
                # Its parent has read the data, which takes more than holding it.
                statuses += [status, Path(f"/proc/{_field(status, 'PPid')}/status").read_text()]
            time.sleep(0.05)
    if trainer.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return _cost(time.monotonic() - began, statuses)


def _cost(seconds: float, statuses: list[str]) -> Cost:
    resident = max(_field(each, "VmHWM") for each in statuses)
    allocated = max(_field(each, "VmHWM") - _field(each, "RssFile") for each in statuses)
    return Cost(seconds, resident * 1024 / 1e6, allocated * 1024 / 1e6)


def _field(status: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", status, re.MULTILINE)
    return int(found[1]) if found else 0  # a process that has ended has no memory fields
