"""Marks in time, on the host or on a GPU.

On a GPU the host only queues work. So a mark there is an event, which is read once the device has passed it.
"""

import sys
import time
from typing import Any

_streams: dict[tuple[int, int], Any] = {}


class HostClock:
    mark = staticmethod(time.perf_counter)

    def can_read(self) -> bool:
        return True

    def has_passed(self, mark: Any) -> bool:
        return True

    def between(self, first: Any, second: Any) -> float:
        return float(second - first)


class GpuClock:
    """No call waits for the device. While a CUDA graph is captured there are no marks."""

    def __init__(self, index: int) -> None:
        self._cuda, self._index = sys.modules["torch"].cuda, index

    def mark(self) -> Any:
        if self._cuda.is_current_stream_capturing():
            return None
        event = self._cuda.Event(enable_timing=True)
        event.record(current_stream(self._index))
        return event

    def can_read(self) -> bool:
        return not self._cuda.is_current_stream_capturing()

    def has_passed(self, mark: Any) -> bool:
        return mark is None or bool(mark.query())

    def between(self, first: Any, second: Any) -> float:
        return 0.0 if first is None or second is None else max(0.0, float(first.elapsed_time(second)) / 1000)


Clock = HostClock | GpuClock


def current_stream(index: int) -> Any:
    """Of that GPU. `torch.cuda.current_stream` takes longer than the launch of a kernel."""
    torch = sys.modules["torch"]
    if (key := (index, torch._C._cuda_getCurrentRawStream(index))) not in _streams:
        _streams[key] = torch.cuda.current_stream(index)
    return _streams[key]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing can be read from a GPU then."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
