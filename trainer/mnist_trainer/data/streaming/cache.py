"""Keeps the pictures that a worker has fetched from S3 on its disk, as far as there is room to spare."""

import contextlib
import logging
import mmap
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from mnist_api.names import DISK_LIMIT_VARIABLE
from mnist_trainer.data.trees import LocalTree

log = logging.getLogger(__name__)
_RESERVED_SHARE = 0.2  # of a node's disk: with less than 15% free, its kubelet evicts pods
_RESERVED_BYTES = 2 << 30  # of any other disk
_SHARE_OF_LIMIT = 0.25  # of the pod's ephemeral storage, half of which snapshots may take


class PictureCache:
    """One sparse file, with a fixed place for each picture that fits. Forked processes share it.

    Each epoch reads all pictures in a new order, so replacing one with another would win nothing. A picture
    is marked only once it is written whole, so there is no lock, and any process may be killed at any time.
    """

    def __init__(self, sizes: NDArray[np.int64], location: str, scratch: Path) -> None:
        disk = shutil.disk_usage(scratch)
        limit = os.environ.get(DISK_LIMIT_VARIABLE, "")  # every pod has it
        self._reserved = _RESERVED_SHARE * disk.total if limit else _RESERVED_BYTES
        spare = 0 if _is_in_memory(scratch) else max(0, disk.free - self._reserved) / 2
        self._least_free = disk.free - spare  # other workers may be filling the same disk
        if limit.isdecimal() and int(limit):
            spare = min(spare, _SHARE_OF_LIMIT * int(limit))
        self._starts = np.concatenate([[0], sizes.cumsum()])
        self._rows = int(self._starts[1:].searchsorted(spare, "right"))
        self._is_kept, self._is_dropped = mmap.mmap(-1, len(sizes) + 1), mmap.mmap(-1, 1)
        self._folder = LocalTree.temporary(location, scratch)
        self._path = self._folder.root / "pictures"
        self._path.touch()
        if self._rows < len(sizes):
            log.info(
                f"there is room to keep {self._rows:,} of {len(sizes):,} pictures, so the others are fetched "
                f"in every epoch: give {scratch.parent} a larger disk, or raise the pod's limit on it"
            )

    def get(self, row: int) -> bytes | None:
        if self._is_kept[row] and self._free_bytes():
            start, size = self._place(row)
            with contextlib.suppress(OSError), self._path.open("rb", buffering=0) as file:
                if len(content := os.pread(file.fileno(), size, start)) == size:
                    return content
        return None

    def put(self, row: int, content: bytes) -> None:
        start, size = self._place(row)
        if row < self._rows and len(content) == size and self._free_bytes() - size >= self._least_free:
            with contextlib.suppress(OSError), self._path.open("r+b", buffering=0) as file:
                if os.pwrite(file.fileno(), content, start) == size:
                    self._is_kept[row] = True

    def _place(self, row: int) -> tuple[int, int]:
        return int(self._starts[row]), int(self._starts[row + 1] - self._starts[row])

    def _free_bytes(self) -> int:
        """0 once the cache is dropped, which it is here if something else has filled the disk."""
        with contextlib.suppress(OSError):
            if not self._is_dropped[0]:
                if (free := shutil.disk_usage(self._folder.root).free) >= self._reserved:
                    return free
                self._is_dropped[0] = True
                self._path.unlink()
                log.warning("the disk is nearly full, so all pictures are fetched again: free some space")
        return 0


def _is_in_memory(folder: Path) -> bool:
    """Files there would count towards the pod's memory, and the kernel could not give them up."""
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    above = folder.resolve(), *folder.resolve().parents
    return next((kinds[each] for each in above if each in kinds), None) in ("tmpfs", "ramfs")
