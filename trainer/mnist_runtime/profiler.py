"""Profiles a rank's next steps when `kubectl mnist profile` asks for it. It never ends the training."""

import contextlib
import json
import mmap
import sys
import warnings
from pathlib import Path
from typing import Any, Final

from mnist_runtime.clocks import is_capturing
from mnist_runtime.state import SharedRankState

REQUEST_FILE: Final = "profile"
"""In the rank's channel: JSON with the `folder` to answer in, and the `bytes` of memory that it may take."""
TRACE_FILE: Final = "trace.json"
ANSWER_FILE: Final = "answer"
"""Comes last. It is empty, or says why there is no trace."""


class Profiler:
    def __init__(self, shared: SharedRankState, channel: Path) -> None:
        self._shared, self._channel = shared, channel
        self._running: Any = None
        self._folder, self._steps_left, self._most_bytes = Path(), 0, 0

    def end_step(self) -> None:
        """For each step at whose end `profile_steps` is set."""
        if is_capturing():
            return
        if self._running is None:
            self._try(self._start)
            return
        self._steps_left -= 1
        if self._steps_left <= 0:
            self.stop()
        self.stop_if_large()

    def stop_if_large(self) -> None:
        if self._running is not None and _resident_bytes() > self._most_bytes:
            self.stop()

    def stop(self) -> None:
        if self._running is not None:
            self._try(self._export)

    def _start(self) -> None:
        torch, request = sys.modules["torch"], json.loads((self._channel / REQUEST_FILE).read_text())
        self._folder, self._steps_left = Path(request["folder"]), self._shared.profile_steps
        self._most_bytes = _resident_bytes() + request["bytes"]
        if torch._C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            self._answer("the script runs a profiler of its own: use that one's trace")
            return
        kinds = torch.profiler.ProfilerActivity
        profile = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA][: 1 + torch.cuda.is_initialized()]
        )
        profile.start()
        self._running = profile

    def _export(self) -> None:
        profile, self._running = self._running, None
        profile.stop()
        if self._folder.exists():  # or whoever asked has given up
            profile.export_chrome_trace(str(self._folder / TRACE_FILE))
        self._answer("")

    def _try(self, work: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                work()
        except Exception as error:
            self._answer(f"torch's profiler failed ({type(error).__name__}: {error}): see the rank's log")

    def _answer(self, text: str) -> None:
        if self._folder.is_absolute():
            with contextlib.suppress(OSError):
                (self._folder / ANSWER_FILE).write_text(text)
        self._shared.profile_steps = 0


def _resident_bytes() -> int:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0
