"""Does the run's claim have room for the checkpoints that are still to come?"""

import contextlib
import errno
import os
import threading
import time

from mnist_api.names import CHECKPOINTS_FOLDER, GENERATIONS_FOLDER, WORK_FOLDER
from mnist_store.folder import Folder, StorageError
from mnist_store.saver import BackgroundSaver, SaverState
from mnist_store.served import ServedFolder
from mnist_store.volume import VolumeFolder

_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))
_MOST_AHEAD = 3  # the run may end long before it has `keep` checkpoints, and a claim never shrinks
_LOOK_SECONDS = 1.0
_MOST_OF_THE_TIME = 0.01  # work/ may hold a million files


class RoomMeter:
    """Looks in a thread of its own until it is closed."""

    def __init__(self, folder: Folder, keep: int, saver: BackgroundSaver) -> None:
        self._keep, self._saver, self._closed = keep, saver, threading.Event()
        self._failures = self._least = 0
        self.needed_bytes: int | None = None
        """What the volume should hold. None while it is large enough, and for a bucket."""
        if isinstance(folder, VolumeFolder | ServedFolder):
            threading.Thread(target=self._watch, args=(folder,), name="room", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, folder: VolumeFolder | ServedFolder) -> None:
        pause = _LOOK_SECONDS
        while not self._closed.wait(pause):
            began = time.monotonic()
            with contextlib.suppress(StorageError):  # the saves report it
                self._look(folder, self._saver.state)
                pause = min(max(_LOOK_SECONDS, (time.monotonic() - began) / _MOST_OF_THE_TIME), 120)

    def _look(self, folder: VolumeFolder | ServedFolder, saved: SaverState) -> None:
        space = folder.space()
        # What did not fit has left no trace of its size. Each failure counts once, as the volume may grow.
        if not any(words in (saved.error or "") for words in _NO_ROOM):
            self._least = 0
        elif saved.failures > self._failures:
            self._least = 2 * space.total
        self._failures = saved.failures
        needed = max(self._least, space.total - space.free + self._still_to_come(folder))
        self.needed_bytes = needed if needed > space.total else None

    def _still_to_come(self, folder: VolumeFolder | ServedFolder) -> int:
        """The checkpoints up to `keep`, one more before the oldest goes, the model, and work/ anew."""
        stored = {name: size for name, size, _ in folder.files(f"{CHECKPOINTS_FOLDER}/")}
        count = max(1, sum(name.endswith(".ckpt") for name in stored))
        work = max(
            sum(size for _, size, _ in folder.files(f"{each}/")) for each in (WORK_FOLDER, GENERATIONS_FOLDER)
        )
        return sum(stored.values()) // count * (min(max(0, self._keep - count), _MOST_AHEAD) + 2) + work
