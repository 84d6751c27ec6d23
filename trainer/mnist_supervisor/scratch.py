"""A worker's temporary folders, on disk and in shared memory."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from mnist_api.names import DISK_LIMIT_VARIABLE
from mnist_supervisor import host

log = logging.getLogger(__name__)
_PREFIX = "mnist-worker-"
_YOUNG_SECONDS = 5  # a folder is made a moment before it is locked
_LONGEST_SOCKET_FOLDER = 75  # a socket's whole path has about 100 bytes
_SPARE = 3  # one checkpoint is staged while the last is read for its upload
_SPARE_FOR_SNAPSHOT = 4  # the last one, the new one, and two copies on its way
_KUBELETS_SHARE = 0.15  # of a disk: with less free it evicts pods
_STAGED = "staged-"


class Scratch:
    """What a killed worker leaves behind is removed by the next."""

    def __init__(self, *, pod: bool) -> None:
        self._folders: list[Path] = []
        self._has_refused = False
        # In pods the same path on every worker and at every start, as scripts store and exchange paths.
        self.disk = self._make(Path(tempfile.gettempdir()), "pod" if pod else None)
        self._memory = self._make(host.SHARED_MEMORY) if os.access(host.SHARED_MEMORY, os.W_OK) else None
        self.channels = self._memory or self.disk
        if len(bytes(self.channels)) > _LONGEST_SOCKET_FOLDER:
            self.channels = self._make(Path("/tmp"))

    def staging_folder(self, size: int) -> Path:
        """In memory if `size` bytes are far from filling it, as they count towards the pod's limit."""
        parent = self.disk
        if self._memory:
            rooms = (shutil.disk_usage(self._memory).free, host.memory_headroom())
            parent = self._memory if all(room is None or room > _SPARE * size for room in rooms) else parent
        return Path(tempfile.mkdtemp(prefix=_STAGED, dir=parent))

    def snapshot_folder(self, size: int) -> Path | None:
        """None unless `size` bytes are far from filling the memory and the disk.

        Not in shared memory, as a snapshot stays while the training goes on to need more. The kernel keeps
        a file in memory too, but gives that memory up before it kills a process for it.
        """
        disk, limit = shutil.disk_usage(self.disk), os.environ.get(DISK_LIMIT_VARIABLE, "")
        rooms = [host.memory_available(), disk.free]
        if limit.isdecimal() and int(limit):
            rooms += [int(limit) // 2, int(disk.free - _KUBELETS_SHARE * disk.total)]
        if min(rooms) > _SPARE_FOR_SNAPSHOT * size:
            return Path(tempfile.mkdtemp(prefix=_STAGED, dir=self.disk))
        if not self._has_refused:
            self._has_refused = True
            log.info(
                f"no room for a snapshot of {size >> 20} MiB, so a crash goes back to the last checkpoint: "
                f"leave {_SPARE_FOR_SNAPSHOT} times that free in memory and in {self.disk.parent}"
            )
        return None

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
