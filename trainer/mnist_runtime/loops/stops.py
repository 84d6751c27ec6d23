"""SIGTERM during a loop: it asks for a save, and the script's own handler runs after that."""

import builtins
import contextlib
import functools
import io
import os
import signal
import sys
import threading
from typing import Any

from mnist_runtime.state import SharedRankState

_WATCHED_STEPS = 2


class StopHandler:
    def __init__(self, shared: SharedRankState) -> None:
        self._shared, self._pid = shared, os.getpid()
        self._before: Any = signal.getsignal(signal.SIGTERM)
        in_main_thread = threading.current_thread() is threading.main_thread()
        # A script that ignores the signal, or handles it in C, keeps doing so. The supervisor needs none.
        if in_main_thread and self._before not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, self._ask_to_stop)
        shared.handles_stop = True

    def _ask_to_stop(self, number: int, _: object) -> None:
        if os.getpid() == self._pid:
            self._shared.stop_requested = True
        else:  # a forked helper does as it would have
            signal.signal(number, self._before)
            signal.raise_signal(number)

    @property
    def scripts_own(self) -> Any:
        """The handler that the script has set, before the loop or within it."""
        now = signal.getsignal(signal.SIGTERM)
        handler = self._before if now == self._ask_to_stop else now
        return handler if callable(handler) else None

    def run_scripts_own(self) -> None:
        if handler := self.scripts_own:
            handler(signal.SIGTERM, sys._getframe())

    def remove(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._ask_to_stop:
            with contextlib.suppress(ValueError):  # in another thread
                signal.signal(signal.SIGTERM, self._before)
        self._shared.handles_stop = False


class FileWatch:
    """Finds out whether every step writes to a file. Such a step must not be taken twice for a stop.

    It wraps `open` for a loop's first steps only. An audit hook could never be removed.
    """

    def __init__(self) -> None:
        self._open, self._steps, self._has_written = builtins.open, 0, False
        self._wrapper: Any = functools.partial(self._watched_open)  # a function would bind, unlike `open`
        self.steps_write = True
        self.is_watching = True
        builtins.open = io.open = self._wrapper

    def _watched_open(self, *arguments: Any, **options: Any) -> Any:
        mode = arguments[1] if len(arguments) > 1 else options.get("mode", "r")
        self._has_written |= isinstance(mode, str) and not set(mode).isdisjoint("wax+")
        return self._open(*arguments, **options)

    def begin_step(self) -> None:
        self._has_written = False

    def end_step(self) -> None:
        self._steps, self.steps_write = self._steps + 1, self.steps_write and self._has_written
        if self._steps == _WATCHED_STEPS or not self.steps_write:
            self.remove()

    def remove(self) -> None:
        self.is_watching = False
        for module in (builtins, io):
            if module.open is self._wrapper:
                vars(module)["open"] = self._open
