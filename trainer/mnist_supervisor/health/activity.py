"""Tells from outside whether a process and its children do anything: compute, read or write."""

import contextlib
from collections.abc import Hashable
from typing import NamedTuple

_FIRST_LOOK_SECONDS = 2.0  # most pauses are over by then, and cost no look
_BUSY_SHARE = 0.05  # of a core. The threads of an idle rank take less
_BYTES_A_SECOND = 1 << 14


class _Usage(NamedTuple):
    time: float
    cpu_seconds: float
    transferred: int
    resident: int
    """A download into memory shows only here."""


class ProcessActivity:
    def __init__(self, look_seconds: float) -> None:
        """Usage is averaged over `look_seconds`, so that a helper which wakes now and then is not work."""
        self._look_seconds = look_seconds
        self._task: Hashable = None
        self._next_look = 0.0
        self._last: _Usage | None = None

    def has_worked(self, pid: int, task: Hashable, now: float, *, without: int | None) -> bool:
        """Since the last look, leaving out one process. Another `task` starts the watch anew."""
        if (pid, without, task) != self._task:
            self._task, self._next_look, self._last = (pid, without, task), now + _FIRST_LOOK_SECONDS, None
        if now < self._next_look:
            return False
        last, usage = self._last, _usage(pid, without, now)
        self._last, self._next_look = usage, now + self._look_seconds
        if last is None:
            return False
        # The totals fall when a child ends, which is movement too.
        busy = abs(usage.cpu_seconds - last.cpu_seconds) > _BUSY_SHARE * (now - last.time)
        moved = max(abs(usage.transferred - last.transferred), usage.resident - last.resident)
        return busy or moved > _BYTES_A_SECOND * self._look_seconds


def _usage(pid: int, without: int | None, now: float) -> _Usage:
    import psutil  # not needed to start

    family, cpu_seconds, transferred, resident = [], 0.0, 0, 0
    with contextlib.suppress(psutil.Error):
        family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
    for process in (each for each in family if each.pid != without):
        with contextlib.suppress(psutil.Error, AttributeError):  # it has ended, or macOS does not count bytes
            cpu_seconds += sum(process.cpu_times()[:4])
            resident += process.memory_info().rss
            counters = process.io_counters()
            transferred += counters.read_chars + counters.write_chars
    return _Usage(now, cpu_seconds, transferred, resident)
