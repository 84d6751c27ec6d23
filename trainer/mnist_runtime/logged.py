"""The numbers that a script logs, on their way from the training loop to the supervisor."""

import contextlib
import ctypes
import math
import struct
import sys
import time
from collections import deque
from typing import Any, ClassVar, Final, NamedTuple, Protocol

from mnist_runtime.clocks import current_stream
from mnist_runtime.compiled import has_compiled

MOST_NAMES: Final = 32
"""Besides those with a column of their own."""
COLUMNS: Final = ("loss", "accuracy")
_MOST_WAITING = 100_000
_SLOTS_IN_A_BLOCK = 2048
"""More than CUDA queues, so one block is enough as a rule: pinning another may wait for the device."""
_NOT_ARRIVED = 0x7FF4_6D6E_7FA3_7421
"""A signalling NaN, which no arithmetic gives, as a double and in its first half as a float."""
_POLL_SECONDS = 50e-6
_tensor: Any = None
"""torch's class, once a tensor has been logged."""

Entry = tuple[int, int, float, float | None, dict[str, Any]]
"""The step, the epoch, the time, the learning rate and the values."""


class _InFlight(Protocol):
    """A number that a device is still computing or copying."""

    def peek(self) -> float | None:
        """The number, if it has arrived. For any thread."""

    def wait(self) -> float: ...


Value = float | _InFlight


class _Slot(NamedTuple):
    """Eight bytes of pinned memory: as tensors for the copy, and as bits to be read without torch."""

    double: Any
    single: Any
    bits: ctypes.c_uint64


class _CudaCopy:
    """Is copied over a mark in pinned memory, so that seeing it arrive takes no CUDA call.

    Asking or freeing an event, or freeing pinned memory, would invalidate a graph that another thread is
    capturing. So there are no events, and the slots are used again and never freed.
    """

    _unused: ClassVar[list[_Slot]] = []
    _started: ClassVar[deque["_CudaCopy"]] = deque()

    def __init__(self, torch: Any, tensor: Any, index: int) -> None:
        self._number: float | None = None
        self._stream, number = current_stream(index), tensor.detach()
        self._slot = slot = self._free_slot(torch)
        self._is_single = number.dtype is torch.float32  # which then needs no kernel
        target, number = (slot.single, number) if self._is_single else (slot.double, number.double())
        slot.bits.value = _NOT_ARRIVED
        target.copy_(number.reshape(()) if number.ndim else number, non_blocking=True)
        self._started.append(self)

    def peek(self) -> float | None:
        bits = self._slot.bits.value  # first, since the slot may be another's once the number is known
        if self._number is None and bits != _NOT_ARRIVED:
            self._number = struct.unpack_from("f" if self._is_single else "d", struct.pack("Q", bits))[0]
        return self._number

    def wait(self) -> float:
        """Not for the work that was queued after it. The stream is asked so that a broken device raises."""
        while self.peek() is None and not self._stream.query():
            time.sleep(_POLL_SECONDS)
        return math.nan if (number := self.peek()) is None else number

    def _free_slot(self, torch: Any) -> _Slot:
        with contextlib.suppress(IndexError):
            oldest = self._started.popleft()
            if oldest.peek() is not None:
                return oldest._slot
            self._started.appendleft(oldest)
        if not self._unused:
            with torch.inference_mode(False):  # else only inference could write to it
                block = torch.empty(_SLOTS_IN_A_BLOCK, dtype=torch.float64, device="cpu", pin_memory=True)
                for double, single in zip(block, block.view(torch.float32)[::2], strict=True):
                    self._unused.append(
                        _Slot(double, single, ctypes.c_uint64.from_address(double.data_ptr()))
                    )
        return self._unused.pop()


class _EventCopy:
    """From any other device, such as Apple's, which has neither pinned memory nor doubles."""

    def __init__(self, torch: Any, tensor: Any) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._copied = getattr(torch, tensor.device.type).Event()
        self._copied.record()

    def peek(self) -> float | None:
        return float(self._copy.item()) if self._copied.query() else None

    def wait(self) -> float:
        self._copied.synchronize()
        return float(self._copy.item())


class _Captured(float):
    """Was given while a CUDA graph was captured. Nothing is computed then, so there is no number."""

    were_made = False


def as_value(name: object, value: Any) -> Value:
    """The number, or the start of its copy from a device. It never waits for one."""
    global _tensor
    if type(value) is float:
        return value
    if type(value) is _tensor and value.is_cpu and not value.ndim:  # the usual case, in the fewest calls
        return float(value.tolist())
    if not hasattr(value, "is_cpu"):
        if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
            raise TypeError(f"log() got a {type(value).__name__} for {name!r}: give a number or a tensor")
        return float(value)
    if value.numel() != 1:
        raise ValueError(f"log() got {value.numel()} numbers for {name!r}: give one, such as their mean")
    if hasattr(value, "to_local"):  # the whole of a DTensor would need the peers
        value = value.detach().to_local()
    _tensor = (torch := sys.modules["torch"]).Tensor
    if value.is_cpu:
        return float(value.item())
    # In a compiled function, the copy would be compiled too, and again for each slot.
    start = torch._disable_dynamo(_start_copy) if has_compiled() else _start_copy
    return start(torch, value)


def peek(value: Value) -> float | None:
    """The number of a value that `as_value` gave, or None while its device has not delivered it."""
    return value if isinstance(value, float | int) else value.peek()


def resolve(value: Value) -> float:
    """Waits for a value that `as_value` gave. It is NaN for a tensor given during a CUDA graph's capture.

    It may call CUDA, so it is not for the runtime's own threads.
    """
    return value if isinstance(value, float | int) else value.wait()


def _start_copy(torch: Any, tensor: Any) -> Value:
    if (device := tensor.device).type != "cuda":
        return _EventCopy(torch, tensor)
    if not (cuda := torch.cuda).is_current_stream_capturing():
        if device.index == cuda.current_device():
            return _CudaCopy(torch, tensor, device.index)
        with cuda.device_of(tensor):
            if not cuda.is_current_stream_capturing():
                return _CudaCopy(torch, tensor, device.index)
    _Captured.were_made = True
    return _Captured(math.nan)


class LogBuffer:
    def __init__(self) -> None:
        self.waiting: deque[Entry] = deque(maxlen=_MOST_WAITING)
        self._names: set[str] = set(COLUMNS)
        self._warned: set[str] = set()

    def take(self, *, wait: bool) -> list[Entry]:
        """In order, up to the first that a device has not delivered, unless told to wait for it.

        Without `wait` it makes no CUDA call.
        """
        taken: list[Entry] = []
        while self.waiting:
            values = self.waiting[0][-1]
            if _Captured.were_made:
                self._drop_captured(values)
            if not self._names.issuperset(values):
                self._admit(values)
            for name, value in values.items():
                if type(value) is float:
                    continue
                if (number := resolve(value) if wait else peek(value)) is None:
                    return taken
                values[name] = number
            taken.append(self.waiting.popleft())
        return taken

    def _drop_captured(self, values: dict[str, Any]) -> None:
        for name in [name for name, value in values.items() if isinstance(value, _Captured)]:
            del values[name]
            self._warn_once(
                "captured",
                f"log() drops {name!r}, which has no value while a CUDA graph is captured: "
                "log it after each replay",
            )

    def _admit(self, values: dict[str, Any]) -> None:
        for name in [name for name in values if name not in self._names]:
            if len(self._names) < MOST_NAMES + len(COLUMNS):
                self._names.add(name)
                continue
            del values[name]
            self._warn_once(
                "names", f"log() keeps {MOST_NAMES} names, so {name!r} and later ones are dropped"
            )

    def _warn_once(self, kind: str, line: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            print(line, flush=True)
