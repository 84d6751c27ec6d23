"""A worker's temporary folders, on disk and in shared memory."""

import contextlib
import fcntl
import functools
import os
import re
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from mnist_api.names import DISK_LIMIT_VARIABLE
from mnist_supervisor import host

_PREFIX = "mnist-worker-"
_YOUNG_SECONDS = 5  # a folder is made a moment before it is locked
_LONGEST_SOCKET_FOLDER = 75  # a socket's whole path has about 100 bytes
_SPARE = 3  # one checkpoint is staged while the last is read for its upload
_SPARE_FOR_COPY = 1.5
_KUBELETS_SHARE = 0.15  # of a disk: with less free it evicts pods
_TRIFLING_SHARE = 0.02  # of what is free: a kubelet that has not evicted us yet has a lower threshold
_STAGED = "staged-"


class Scratch:
    """What a killed worker leaves behind is removed by the next."""

    def __init__(self, *, pod: bool) -> None:
        self._folders: list[Path] = []
        # In pods the same path on every worker and at every start, as scripts store and exchange paths.
        self.disk = self._make(Path(tempfile.gettempdir()), "pod" if pod else None)
        self._memory = self._make(host.SHARED_MEMORY) if os.access(host.SHARED_MEMORY, os.W_OK) else None
        self.channels = self._memory or self.disk
        if len(bytes(self.channels)) > _LONGEST_SOCKET_FOLDER:
            self.channels = self._make(Path("/tmp"))

    def staging_folder(self, size: int) -> Path:
        """For one round. In memory if it fits there."""
        parent = self._memory if self._memory and self._fits_in_memory(size) else self.disk
        return Path(tempfile.mkdtemp(prefix=_STAGED, dir=parent))

    def lasting_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="part-", dir=self.disk))

    def _fits_in_memory(self, size: int) -> bool:
        """Whether `size` bytes are far from filling the shared memory, which counts towards a pod's limit."""
        rooms = (shutil.disk_usage(self._memory).free, host.memory_headroom()) if self._memory else (0,)
        return all(room is None or room > _SPARE * size for room in rooms)

    def disk_room(self, *, taken: int) -> int:
        """For files that now have `taken` bytes, so that the pod is not evicted or killed for them."""
        disk, limit = shutil.disk_usage(self.disk), os.environ.get(DISK_LIMIT_VARIABLE, "")
        rooms = [disk.free + taken]
        if self._is_disk_in_memory:
            rooms.append((host.memory_available() + taken) // 2)
        if limit.isdecimal() and int(limit):
            above_eviction = int(disk.free + taken - _KUBELETS_SHARE * disk.total)
            rooms += [int(limit) // 2, max(above_eviction, int(_TRIFLING_SHARE * disk.free))]
        return min(rooms)

    @functools.cached_property
    def _is_disk_in_memory(self) -> bool:
        import psutil

        mounts = [
            each for each in psutil.disk_partitions(all=True) if self.disk.is_relative_to(each.mountpoint)
        ]
        return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs"

    def remove_staged(self) -> None:
        for folder in self._folders:
            for staged in folder.glob(f"{_STAGED}*"):
                shutil.rmtree(staged, ignore_errors=True)

    def remove(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _make(self, parent: Path, name: str | None = None) -> Path:
        _sweep(parent)
        folder = parent / f"{_PREFIX}{name or secrets.token_hex(4)}"
        try:
            folder.mkdir(0o700)
        except FileExistsError:
            return self._make(parent)
        with contextlib.suppress(OSError):  # where nothing can be locked, nothing is swept
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)  # held for the life of the process
        self._folders.append(folder)
        return folder


def fits_copy(size: int, pids: list[int]) -> bool:
    """Whether there is memory for `size` more bytes, even while these processes use their most so far."""
    below_peaks = 0
    for pid in pids:
        with contextlib.suppress(OSError, ValueError):
            peak, now = re.findall(r"Vm(?:HWM|RSS):\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
            below_peaks += (int(peak) - int(now)) << 10
    return host.memory_available() - below_peaks > _SPARE_FOR_COPY * size


def find(pattern: str) -> list[Path]:
    """In the folders of the workers on this machine. A pod has one worker."""
    parents = {host.SHARED_MEMORY, Path(tempfile.gettempdir()), Path("/tmp")}
    return [path for parent in parents for path in parent.glob(f"{_PREFIX}*/{pattern}")]


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                found = os.fstat(descriptor)
                if found.st_uid == os.getuid() and time.time() - found.st_mtime > _YOUNG_SECONDS:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
