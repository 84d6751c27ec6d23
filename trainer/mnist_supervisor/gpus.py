"""Reads a GPU through NVML, which needs no CUDA context. By UUID, as its order of devices is not CUDA's."""

import contextlib
import threading
from concurrent.futures import Future, wait
from typing import NamedTuple


class GpuReading(NamedTuple):
    used_bytes: int | None = None
    capacity_bytes: int | None = None
    utilization: float | None = None


_latest: dict[str, Future[GpuReading]] = {}


def begin_reading(uuid: str) -> Future[GpuReading]:
    """NVML may never answer about a broken GPU, so a reading that is under way serves every caller."""
    if (reading := _latest.get(uuid)) is None or reading.done():
        reading = Future()
        threading.Thread(target=_answer, args=(reading, uuid), daemon=True).start()
        _latest[uuid] = reading
    return reading


def _answer(reading: Future[GpuReading], uuid: str) -> None:
    found = GpuReading()
    try:
        found = _read(uuid)
    finally:
        reading.set_result(found)


def read_gpus(uuids: list[str], seconds: float) -> list[GpuReading]:
    """Empty ones for those that have not answered by then."""
    readings = [*map(begin_reading, uuids)]
    wait(readings, seconds)
    return [each.result() if each.done() else GpuReading() for each in readings]


def _read(uuid: str) -> GpuReading:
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
