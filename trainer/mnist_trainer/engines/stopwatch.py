"""Splits each step's time into computing and waiting for data and peers. It is read some steps later."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch

from mnist_runtime.clocks import GpuClock, HostClock
from mnist_runtime.state import SharedRankState

NO_TIMEOUT = timedelta(days=20)
"""For every group. Hangs are the watchdog's to find, which knows a slow evaluation from a stall."""


class Stopwatch:
    def __init__(self, device: torch.device, shared: SharedRankState) -> None:
        self._device, self._shared = device, shared
        self._steps: list[Any] = []
        self._waits: list[tuple[Any, Any]] = []
        self._wait_began: Any = None
        self._on_gpu = device.type == "cuda"
        clock = GpuClock(device.index) if self._on_gpu else HostClock()
        self._mark, self._between = clock.mark, clock.between
        self._reads: list[tuple[Any, Any]] = []
        self._queued: deque[list[Any]] = deque()
        """On a GPU, the marks of each wait that the device may not have passed yet."""

    def restart(self) -> None:
        """Forgets all since the last reading, such as an evaluation."""
        self._steps, self._waits, self._reads = [self._mark()], [], []

    def begin_wait(self) -> None:
        self._wait_began = self._mark()
        if self._on_gpu:
            self._queued.append([self._wait_began])
        else:
            self._shared.waiting = True

    def end_wait(self, *, timed: bool = True) -> None:
        if self._wait_began is None:
            return
        ended = self._mark()
        if timed:
            self._waits.append((self._wait_began, ended))
        if self._on_gpu:
            self._queued[-1].append(ended)
        else:
            self._shared.waiting = False
        self._wait_began = None
        self._shared.activity += 1

    def look_at_device(self) -> None:
        """From another thread. A rank waits for its peers while its device is inside a collective.

        The host only queues one, and later blocks wherever it next needs a result.
        """
        queued = self._queued
        with suppress(RuntimeError):  # the main thread meets a CUDA error too, and reports it
            while queued and len(queued[0]) == 2 and queued[0][1].query():
                queued.popleft()
            self._shared.waiting = bool(queued and queued[0][0].query())

    @contextmanager
    def waiting(self, *, timed: bool = True) -> Iterator[None]:
        """Without `timed`, only the watchdog hears of it."""
        # One collective may be made of others, and an event in a graph can be neither timed nor asked.
        if self._wait_began is not None or (self._on_gpu and torch.cuda.is_current_stream_capturing()):
            yield
            return
        self.begin_wait()
        try:
            yield
        finally:
            self.end_wait(timed=timed)

    @contextmanager
    def reading(self) -> Iterator[None]:
        began = self._mark()
        yield
        self._reads.append((began, self._mark()))

    def end_step(self) -> None:
        self._steps.append(self._mark())

    def read(self) -> tuple[list[float], float, float]:
        """The seconds of each step since `restart`, and how many of them went to peers and to data."""
        self._steps[-1] = self._mark()  # the last step pays for the exchange that followed it
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
        steps = [self._between(*marks) for marks in pairwise(self._steps)]
        waited, read = (sum(self._between(*marks) for marks in each) for each in (self._waits, self._reads))
        return steps, min(sum(steps), waited), min(max(0, sum(steps) - waited), read)
