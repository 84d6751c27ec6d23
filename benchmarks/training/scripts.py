"""A user's script under mnist-train, against the same script under torchrun. On the CPU.

A difference of 2% is far less than a machine's speed drifts between two runs. So the contenders run side by
side and take short turns, with all processes of the others frozen. No side saves meanwhile: snapshots
go by the clock, which runs on in the others' turns. The suite `goodput` has their cost.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
import psutil

from benchmarks.table import Row
from benchmarks.training.bench import ROOT, Bench
from benchmarks.training.turns import TURN_SECONDS

_SCRIPT = (sys.executable, str(ROOT / "benchmarks/baselines/script.py"))
_TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-port=29399", _SCRIPT[1])
_TURNS = 12
_STEP_SECONDS = 0.005
# Without the first, torchrun's store would wait for DNS to name the loopback address.
_VARIABLES = {"RES_OPTIONS": "attempts:0", "PYTHONSAFEPATH": "1"}


class _Contender:
    """Is frozen from its first step on, except during its turns."""

    def __init__(self, command: Sequence[str]) -> None:
        self._turns: list[tuple[float, float]] = []
        self._began = time.time()
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | _VARIABLES,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._read_until("stepping")
        self._pids = [
            self._process.pid,
            *(each.pid for each in psutil.Process(self._process.pid).children(True)),
        ]
        self._signal(signal.SIGSTOP)
        for thread in psutil.Process(self._pids[-1]).threads():  # of the rank: cores differ in speed too
            os.sched_setaffinity(thread.id, [min(os.sched_getaffinity(0))])

    def take_turn(self) -> None:
        self._signal(signal.SIGCONT)
        began = time.time()
        time.sleep(TURN_SECONDS)
        self._turns.append((began, time.time()))
        self._signal(signal.SIGSTOP)

    def finish(self) -> tuple[float, float]:
        """The seconds from its launch to its first step, and of a step during its turns."""
        self._signal(signal.SIGCONT)
        ends = json.loads(self._read_until("ends:"))
        self._process.communicate()
        began, ended = np.transpose(self._turns)
        seconds = sum(end - begin for begin, end in self._turns if end < ends[-1])
        steps = (np.searchsorted(ends, ended) - np.searchsorted(ends, began))[ended < ends[-1]].sum()
        return ends[0] - self._began, seconds / steps

    def close(self) -> None:
        if self._process.poll() is None:
            self._signal(signal.SIGKILL)
            self._process.communicate()

    def _read_until(self, word: str) -> str:
        assert self._process.stdout
        output = ""
        for line in self._process.stdout:
            if word in line:
                return str(line.partition(word)[2])
            output += line
        raise RuntimeError(f"{self._process.args!r} failed:\n{output[-3000:]}")

    def _signal(self, number: int) -> None:
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def _race(*commands: Sequence[str]) -> list[tuple[float, float]]:
    with contextlib.ExitStack() as stack:
        contenders = [stack.enter_context(contextlib.closing(_Contender(command))) for command in commands]
        for contender in contenders * _TURNS:
            contender.take_turn()
        return [contender.finish() for contender in contenders]


def _fit_width() -> str:
    """The flag with which a step under torchrun takes `_STEP_SECONDS` on this machine."""
    width = 640
    for _ in range(2):
        [(_, seconds)] = _race([*_TORCHRUN, f"--width={width}"])
        width = 16 * round(width * (_STEP_SECONDS / seconds) ** 0.5 / 16)
    return f"--width={width}"


def rows(bench: Bench) -> Iterator[Row]:
    def ours(*flags: str) -> list[str]:
        command, _ = bench.trainer_command("--gpus-per-worker=0", "--checkpoint-every-seconds=0")
        return [*command, "--", *_SCRIPT, *flags]

    width = _fit_width()
    races = np.array(
        [_race([*_TORCHRUN, width], ours(width), ours(width, "--steps")) for _ in range(bench.brief_repeats)]
    )
    (their_starts, their_steps), *others = races.transpose(1, 2, 0)
    for what, (starts, steps) in zip(
        ("an unchanged script", "a script with `steps()` and `log()`"), others, strict=True
    ):
        yield Row.of_repeats(
            steps / their_steps,
            what=f"A step of {what}, against torchrun",
            at_most=1.02,
            detail=f"{1000 * np.median(steps):.2f} against {1000 * np.median(their_steps):.2f} ms",
        )
        yield Row.of_repeats(
            starts / their_starts,
            what=f"Launch to first step of {what}, against torchrun",
            at_most=1,
            detail=f"{np.median(starts):.2f} against {np.median(their_starts):.2f} s",
        )
