"""Reads a GPU through NVML, which needs no CUDA context. By UUID, as its order of devices is not CUDA's."""

import contextlib
import threading
from concurrent.futures import Future
from typing import NamedTuple


class GpuReading(NamedTuple):
    used_bytes: int | None = None
    capacity_bytes: int | None = None
    utilization: float | None = None


def begin_reading(uuid: str) -> Future[GpuReading]:
    """For a caller that must go on, as NVML may never answer about a broken GPU."""
    reading: Future[GpuReading] = Future()
    threading.Thread(target=lambda: reading.set_result(read_gpu(uuid)), daemon=True).start()
    return reading


def read_gpu(uuid: str) -> GpuReading:
    import pynvml

    reading = GpuReading()
    with contextlib.suppress(pynvml.NVMLError):  # a MIG slice, for one, has no utilisation
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            reading = GpuReading(memory.used, memory.total)
            reading = reading._replace(utilization=pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        finally:
            pynvml.nvmlShutdown()
    return reading
