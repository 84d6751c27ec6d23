"""What a worker tells worker 0 about its time, its cores and its memory. It judges nothing."""

import contextlib
import mmap
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from mnist_api.names import NODE_NAME_VARIABLE
from mnist_runtime.spares import IMPORTING_NAME, READY_NAME
from mnist_runtime.state import TIME_PARTS, SharedRankState
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig

_MEMORY_SECONDS = 1.5


class RankUsage(NamedTuple):
    """Totals since its first step."""

    rank: int
    steps: int = 0
    data: float = 0
    compute: float = 0
    peers: float = 0
    evaluating: float = 0
    saving: float = 0
    other: float = 0
    queued: float = 0
    """The seconds that its main thread has waited for a core. 0 where the system does not count them."""
    loader_workers: int = -1


class Memory(NamedTuple):
    used: int = 0
    available: int = 0
    limit: int | None = None
    shared_size: int = 0
    shared_free: int = 0


class WorkerUsage(NamedTuple):
    worker: int
    ranks: tuple[RankUsage, ...]
    node: str | None = None
    cores: float = 1
    throttled: float = 0
    """The seconds that its CPU limit has held it back."""
    storing: float = 0
    """How long the storage took for its last save, or has taken for the present one."""
    memory: Memory = Memory()

    @classmethod
    def parse(cls, fields: list[Any]) -> "WorkerUsage":
        usage = cls(*fields)
        ranks = tuple(RankUsage(*each) for each in usage.ranks)
        return usage._replace(ranks=ranks, memory=Memory(*usage.memory))


class UsageMeter:
    def __init__(self, config: WorkerConfig, shared: list[SharedRankState]) -> None:
        self._config, self._shared = config, shared
        self._memory, self._next_memory = Memory(), 0.0
        self._cores, self._cpu_stat = 1.0, host.limiting_cpu_stat()

    def read(self, now: float, *, storing: float) -> WorkerUsage:
        config = self._config
        if now >= self._next_memory:
            self._memory, self._next_memory = self._read_memory(), now + _MEMORY_SECONDS
            self._cores = host.cores(pod=config.mode == "pod")  # a pod can be resized while it runs
        return WorkerUsage(
            worker=config.worker,
            ranks=tuple(map(_of_rank, config.ranks, self._shared)),
            node=os.environ.get(NODE_NAME_VARIABLE),
            cores=self._cores,
            throttled=host.throttled_seconds(self._cpu_stat) if self._cpu_stat else 0,
            storing=storing,
            memory=self._memory,
        )

    def _read_memory(self) -> Memory:
        """Only a container's own count shows the pages that forked workers copy. Others are shared."""
        limit, available = host.memory_limit(), host.memory_available()
        used = host.memory_in_use() if os.getpid() == 1 else None
        if used is not None:  # spares grow for a while, and give way
            used, available = used - (of_spares := _bytes_of_spares()), available + of_spares
        else:
            used = sum(_private_bytes(shared.pid) for shared in self._shared if shared.pid)
        memory = Memory(used, available, limit)
        with contextlib.suppress(OSError):
            shared = shutil.disk_usage(host.SHARED_MEMORY)
            return memory._replace(shared_size=shared.total, shared_free=shared.free)
        return memory


def _of_rank(rank: int, shared: SharedRankState) -> RankUsage:
    queued = 0.0
    with contextlib.suppress(OSError, IndexError):
        queued = int(Path(f"/proc/{shared.pid}/schedstat").read_bytes().split()[1]) / 1e9
    parts = (getattr(shared, name) for name in TIME_PARTS)
    return RankUsage._make((rank, sum(shared.step_buckets), *parts, queued, shared.loader_workers))


def _bytes_of_spares() -> int:
    """In a container, where all processes are the worker's."""
    total = 0
    for file in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError, ValueError):
            if file.read_text().strip() in (IMPORTING_NAME, READY_NAME):
                total += _private_bytes(int(file.parent.name))
    return total


def _private_bytes(pid: int) -> int:
    """With its main thread's descendants, such as a loader's workers. psutil would read all of /proc."""
    total = 0
    with contextlib.suppress(OSError, ValueError):
        _, resident, of_files, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
        total = (resident - of_files) * mmap.PAGESIZE
        total += sum(
            map(_private_bytes, map(int, Path(f"/proc/{pid}/task/{pid}/children").read_bytes().split()))
        )
    return total
