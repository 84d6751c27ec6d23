"""Tells work from a hang in a script that has stopped taking steps, as it does to evaluate or to save.

It looks only once steps have paused, so it costs training nothing. Work is a forward pass, a batch, bulk
input or output, or computing that gets somewhere. The supervisor watches long calls and child processes.
"""

import contextlib
import resource
import sys
import threading
import time
from pathlib import Path
from typing import Any

from mnist_runtime.compiled import has_compiled
from mnist_runtime.frames import Stack, main_stack
from mnist_runtime.state import SharedRankState
from mnist_runtime.timing import EVALUATION, StepTimer

_LOOK_SECONDS = 0.5
_BUSY_SHARE = 0.05
_BULK_BYTES = 1 << 18
_BULK_PAGES = 256


class ActivityMonitor:
    def __init__(self, shared: SharedRankState, timer: StepTimer) -> None:
        self._shared, self._timer = shared, timer
        self._main = threading.main_thread().ident or 0
        self._looked, self._step = time.monotonic(), -1
        self._cpu_seconds, self._bytes, self._pages = 0.0, 0, 0
        self._position: Stack = []
        self._forward_hook: Any = None

    def look(self) -> None:
        shared, now = self._shared, time.monotonic()
        if (elapsed := now - self._looked) < _LOOK_SECONDS:
            return
        stepping, self._step, self._looked = shared.step != self._step, shared.step, now
        if stepping or shared.stage == "Stopping":
            shared.waiting = False
            self._unhook()
            return
        shared.waiting = bool(shared.awaited)
        shared.activity += self._computes(elapsed) | self._transfers()
        if shared.stage in ("Training", "Saving"):  # before that, a model may be about to be traced
            self._await_forward_pass()

    def _computes(self, elapsed: float) -> bool:
        """A wait for a device is busy too, but it stays in one place and touches no new memory."""
        position = main_stack()
        if hasattr(time, "pthread_getcpuclockid"):
            seconds = time.clock_gettime(time.pthread_getcpuclockid(self._main))
        else:
            seconds = time.process_time()
        pages = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        moves = position != self._position or pages - self._pages > _BULK_PAGES
        busy = moves and seconds - self._cpu_seconds > _BUSY_SHARE * elapsed
        self._position, self._cpu_seconds, self._pages = position, seconds, pages
        return busy

    def _transfers(self) -> bool:
        before = self._bytes
        with contextlib.suppress(OSError, ValueError):
            self._bytes = sum(map(int, Path("/proc/self/io").read_text().split()[1:4:2]))
        return self._bytes - before > _BULK_BYTES

    def _await_forward_pass(self) -> None:
        """A hook on every module slows them all, so it goes at its first call."""
        modules = sys.modules.get("torch.nn.modules.module")
        # A hook that comes and goes would have compiled code compiled again.
        if has_compiled():
            self._unhook()
        elif modules and self._forward_hook is None:
            self._forward_hook = modules.register_module_forward_pre_hook(self._see_forward_pass)

    def _see_forward_pass(self, module: Any, _: object) -> None:
        if not is_compiling():
            self._shared.activity += 1
            is_in_long_pause = self._shared.step == self._step and self._timer.may_begin()
            if is_in_long_pause and not (module.training or sys.modules["torch"].is_grad_enabled()):
                self._timer.note(EVALUATION)
            self._unhook()

    def _unhook(self) -> None:
        hook, self._forward_hook = self._forward_hook, None
        if hook is not None:
            with contextlib.suppress(KeyError):  # two threads may come here at once
                hook.remove()


def is_compiling() -> bool:
    import torch

    return hasattr(torch, "compiler") and getattr(torch.compiler, "is_compiling", bool)()
