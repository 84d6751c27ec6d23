"""Shows what a rank waits for once its steps have paused: its peers, its GPU, a lock or a timer."""

import atexit
import linecache
import math
import os
import re
import threading
import time
from itertools import dropwhile, takewhile
from pathlib import Path

from mnist_runtime import collectives
from mnist_runtime.blocked import ANY_MOMENT, NEVER, stuck_until
from mnist_runtime.frames import Call, Stack, all_stacks, main_stack
from mnist_runtime.gpu_queue import look_at_gpus, main_gpu
from mnist_runtime.state import AWAITED_BYTES, SharedRankState

LIVENESS_THREAD, CHANNEL_THREAD, HOLD_THREAD = "mnist-liveness", "mnist-channel", "mnist-buffer"
_PEERS = "/mnist_runtime/loops/peers.py"
_WAITING = re.compile(
    rf"/torch/(distributed/|nn/parallel/|autograd/(graph|__init__)\.py)|/deepspeed/comm/|{_PEERS}"
)
_LIBRARY = re.compile(r"/(torch|deepspeed|mnist_runtime)/")
_WRAPPER = re.compile(r"_|.*wrap|decorate")
# These wake on a timer, but only to look at another thread or process.
_POLLING = re.compile(r"/torch/utils/data/(dataloader|_utils/pin_memory)\.py|/tqdm/_monitor\.py")
_LOCKING_FILE = re.compile(r"/(threading|queue)\.py$|/(multiprocessing|concurrent/futures)/")
_LOCKING_LINE = re.compile(r"\.acquire\(|^\s*with [\w.]+:")
_STANDARD = str(Path(threading.__file__).parent)
_LOOK_SECONDS = 0.5
_SETTLED_SECONDS = 2.0  # in one place, before the dearer questions are asked


def awaited_call(stack: Stack) -> str:
    """Such as `barrier at train.py:31`, or empty if it does not wait. On a GPU a rank may wait anywhere."""
    if stack and stack[0].function == "wrapped_collective":
        stack = stack[1:]
    if (callers := _outside_standard_library(stack)) and callers[0].file.endswith(_PEERS):
        stack = callers
    if not stack or not _WAITING.search(stack[0].file):
        return ""
    inside = list(takewhile(lambda call: _LIBRARY.search(call.file), stack[:-1]))
    names = [stack[0].function, *(call.function for call in inside if not _WRAPPER.match(call.function))]
    caller = stack[len(inside)]
    return f"{names[-1]} at {Path(caller.file).name}:{caller.line}"


class WaitMonitor:
    """While steps end it does next to nothing."""

    def __init__(self, shared: SharedRankState) -> None:
        self._shared = shared
        self._step, self._looked, self._arrived, self._read_threads = -1, 0.0, 0.0, 0.0
        self._position: Stack = []
        self._allocations, self._knows_gpu = 0, False
        self._begun: dict[str, int] = {}
        self._unfinished: dict[str, tuple[int, str]] | None = None
        self._looking = threading.Lock()
        atexit.register(self._close, os.getpid())

    def look(self) -> None:
        shared, now = self._shared, time.monotonic()
        if not self._knows_gpu and self._looking.acquire(blocking=False):
            try:  # a script may touch another GPU before it trains on its own
                has_stepped, shared.gpu = math.isfinite(shared.first_step_time), main_gpu().encode()
                self._knows_gpu = has_stepped and bool(shared.gpu)
            finally:
                self._looking.release()
        if shared.step != self._step:
            self._step, self._looked, self._position = shared.step, now, []
            shared.awaited, shared.may_spin, shared.stuck_until = b"", False, ANY_MOMENT
            return
        shared.awaited = awaited_call(main_stack()).encode(errors="replace")[:AWAITED_BYTES]
        if now - self._looked >= _LOOK_SECONDS and self._looking.acquire(blocking=False):
            try:
                self._looked = now
                self._look_closely(now)
            finally:
                self._looking.release()

    def _look_closely(self, now: float) -> None:
        shared, position = self._shared, main_stack()
        if position != self._position:
            self._position, self._arrived = position, now
        if (begun := collectives.begun()) != self._begun:
            self._begun, self._unfinished = begun, None
            shared.activity += 1
        is_settled = now - self._arrived >= _SETTLED_SECONDS
        shared.may_spin = is_settled and self._may_spin()
        if not is_settled:
            shared.stuck_until = ANY_MOMENT
        elif now - self._read_threads >= _SETTLED_SECONDS:  # seldom, as reading much would pass for work
            shared.stuck_until, self._read_threads = _threads_stuck_until(), now
        if is_settled and begun and self._unfinished is None and (shared.awaited or shared.may_spin):
            self._unfinished = collectives.unfinished(list(begun))
        unfinished = self._unfinished or {}
        shared.show_groups([(key, count, *unfinished.get(key, (0, ""))) for key, count in begun.items()])

    def _may_spin(self) -> bool:
        """A wait for a GPU keeps a core busy, and so does NCCL while it connects."""
        if (gpus := look_at_gpus()) is None:
            return False
        before, self._allocations = self._allocations, gpus.allocations
        in_torch_distributed = self._shared.awaited and not self._shared.awaited.startswith(b"backward ")
        return gpus.allocations == before and bool(gpus.is_busy or in_torch_distributed)

    def _close(self, pid: int) -> None:
        """For good, as a thread that is inside torch when Python ends aborts the process."""
        if pid == os.getpid():
            self._looking.acquire(timeout=5)
            self._shared.may_spin, self._shared.stuck_until = False, ANY_MOMENT


def _threads_stuck_until() -> float:
    """The first moment at which one of the rank's Python threads may go on by itself."""
    stacks, until = all_stacks(), NEVER
    threads = {each.ident: each for each in threading.enumerate()}
    for ident, stack in stacks.items():
        if not (thread := threads.get(ident)) or not thread.native_id:
            return ANY_MOMENT
        if thread.name in (LIVENESS_THREAD, CHANNEL_THREAD, HOLD_THREAD) or _only_polls(stack):
            continue
        # After a fork, some releases of Python keep the parent's number for the main thread.
        number = os.getpid() if thread is threading.main_thread() else thread.native_id
        until = min(until, stuck_until(os.getpid(), number, trust_locks=_takes_a_lock(stack[0])))
    return until


def _only_polls(stack: Stack) -> bool:
    callers = _outside_standard_library(stack)
    return bool(0 < len(callers) < len(stack) and _POLLING.search(callers[0].file))


def _takes_a_lock(call: Call) -> bool:
    """One of Python's. In a native library a thread may wait for that library's own, which are not seen."""
    line = linecache.getline(call.file, call.line)
    return bool(_LOCKING_FILE.search(call.file) or _LOCKING_LINE.search(line))


def _outside_standard_library(stack: Stack) -> Stack:
    return list(
        dropwhile(lambda call: call.file.startswith(_STANDARD) and "-packages/" not in call.file, stack)
    )
