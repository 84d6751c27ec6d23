"""Asks the CUDA driver about this process's GPUs, from a thread that launches no work."""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

_CAPTURE_MODE_RELAXED = 2
_NO_DRIVER = (OSError, AttributeError, KeyError, RuntimeError)  # as with another maker's GPU


class GpuQueue(NamedTuple):
    is_busy: bool
    """A default stream has work left, or does not answer."""
    allocations: int
    """Grows with nearly every operation, so it tells a loop from one call that does not return."""


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def look_at_gpus() -> GpuQueue | None:
    """None if the process uses no GPU. From then on this thread's calls leave a graph's capture intact."""
    if not (cuda := _started_cuda()):
        return None
    try:
        driver = _driver()
        if driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))):
            raise OSError
        used = _in_use(cuda, driver)
        counts = (cuda.memory_stats_as_nested_dict(index)["allocation"]["all"]["allocated"] for index in used)
        return GpuQueue(any(_has_work(driver, index) for index in used), sum(counts))
    except _NO_DRIVER:
        return GpuQueue(is_busy=True, allocations=0)


def main_gpu() -> str:
    """The UUID of the one on which the process has the most memory, or empty."""
    if not (cuda := _started_cuda()):
        return ""
    try:
        driver, found = _driver(), ctypes.create_string_buffer(16)
        used = _in_use(cuda, driver)
        if not used or driver.cuDeviceGetUuid(found, _device(driver, max(used, key=cuda.memory_reserved))):
            return ""
    except _NO_DRIVER:
        return ""
    import uuid  # not needed to start

    return f"GPU-{uuid.UUID(bytes=found.raw)}"


def _started_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "_initialized", False) else None


def _in_use(cuda: Any, driver: Any) -> list[int]:
    return [index for index in range(cuda.device_count()) if _has_context(driver, index)]


def _has_context(driver: Any, index: int) -> bool:
    """To ask a device without one would make one, which takes its memory."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(_device(driver, index), ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def _has_work(driver: Any, index: int) -> bool:
    context, device = ctypes.c_void_p(), _device(driver, index)
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return True
    try:
        return bool(driver.cuCtxSetCurrent(context) or driver.cuStreamQuery(None))
    finally:
        driver.cuCtxSetCurrent(None)
        driver.cuDevicePrimaryCtxRelease_v2(device)


def _device(driver: Any, index: int) -> ctypes.c_int:
    driver.cuDeviceGet(ctypes.byref(device := ctypes.c_int()), index)
    return device
