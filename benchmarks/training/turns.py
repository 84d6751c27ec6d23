"""Runs contenders side by side in short turns, with all processes of the others frozen.

A machine's speed drifts by more within seconds than most targets allow. So all meet the same spells of it.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from benchmarks.training.timeline import Clock, Timeline

_TURN_SECONDS = 0.2
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Entrant:
    command: Sequence[str]
    ready: str
    """It runs alone until it has printed this."""
    read: Callable[[str, Clock], Timeline]
    variables: dict[str, str] = field(default_factory=dict)
    share: float = 1
    """Of a turn. One that has more to do gets more, so that all end at about the same time."""
    one_core: bool = False
    """Its youngest process is held on the first core once it is ready, as cores differ in speed too."""


class _Running:
    def __init__(self, entrant: Entrant, log: Path) -> None:
        self._entrant, self._log, self._moments = entrant, log, [time.time()]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                entrant.command,
                cwd=_ROOT,
                env=os.environ | entrant.variables,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self._groups = {self.process.pid}

    def get_ready(self) -> None:
        while self._entrant.ready not in self._log.read_text() and self.process.poll() is None:
            time.sleep(0.01)
        family = self._find_family()
        self._switch(signal.SIGSTOP)
        for thread in family[-1].threads() if family and self._entrant.one_core else ():
            os.sched_setaffinity(thread.id, [min(os.sched_getaffinity(0))])

    def take_turn(self) -> None:
        self._switch(signal.SIGCONT)
        time.sleep(_TURN_SECONDS * self._entrant.share)
        self._switch(signal.SIGSTOP)

    def is_running(self) -> bool:
        if self.process.poll() is not None:
            self.close()  # what it has left behind is frozen, and could never end
        return bool(self._groups)

    def close(self) -> None:
        self._find_family()
        self._signal(signal.SIGKILL)
        self._groups.clear()
        self.process.wait()

    def _find_family(self) -> list[psutil.Process]:
        """And notes its groups, as a launcher may give each rank one of its own."""
        if self.process.poll() is not None:
            return []
        family = [top := psutil.Process(self.process.pid), *top.children(recursive=True)]
        for each in family:
            with contextlib.suppress(ProcessLookupError):
                self._groups.add(os.getpgid(each.pid))
        return family

    def _switch(self, number: int) -> None:
        self._moments.append(time.time())
        self._signal(number)

    def _signal(self, number: int) -> None:
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def timeline(self) -> Timeline:
        if self.process.returncode:
            raise RuntimeError(f"{' '.join(self._entrant.command)} failed:\n{self._log.read_text()[-3000:]}")
        spans = np.diff(self._moments)
        spans[1::2] = 0  # it was frozen
        own = np.concatenate([[0], spans.cumsum()])
        return self._entrant.read(
            self._log.read_text(), lambda moment: float(np.interp(moment, self._moments, own))
        )


def race(*entrants: Entrant) -> list[Timeline]:
    """Each by a clock that runs only in its own turns."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        running = []
        for number, entrant in enumerate(entrants):
            running.append(each := _Running(entrant, Path(folder, str(number))))
            stack.callback(each.close)
            each.get_ready()
        while alive := [each for each in running if each.is_running()]:
            for each in alive:
                each.take_turn()
        return [each.timeline() for each in running]
