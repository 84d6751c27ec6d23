"""The parts of saves that a worker holds in files: its own ranks', and copies of another worker's.

They outlast a round. Not in shared memory: the kernel keeps a file in memory too, but gives that memory up
before it kills a process for it.
"""

import logging
import shutil
import threading
import weakref
from dataclasses import dataclass, field
from pathlib import Path

from mnist_api.model import Json
from mnist_supervisor.scratch import Scratch

log = logging.getLogger(__name__)
Key = tuple[int, int]
"""Of a save: its round, and its number within that."""
NO_KEY: Key = (-1, 0)
_MOST_UNDECIDED = 2  # saves of which other ranks' parts may be still to come
_VERSIONS = 4  # the safe one, the whole one, one that is being written, and one that is being stored


@dataclass(eq=False)
class Part:
    """One rank's files of one save. They stay as they are for as long as this object lives."""

    key: Key
    rank: int
    step: int
    ranks: int
    """How many have a part in this save."""
    is_loops_end: bool
    folder: Path
    files: dict[str, list[int] | None]
    """With the sizes of the pieces in which to store each, where those matter."""
    about: Json = field(default_factory=dict)
    """With rank 0's part, all else that makes a checkpoint of the save. Empty until that is known."""


class HeldParts:
    def __init__(self, scratch: Scratch, *, has_copies: bool) -> None:
        self._scratch, self._versions = scratch, _VERSIONS * (2 if has_copies else 1)
        self._lock = threading.RLock()
        self._parts: dict[tuple[Key, int], Part] = {}
        self._lent: dict[int, Path] = {}
        self._unused: dict[int, Path] = {}
        self._sizes: dict[Path, int] = {}
        """Of every folder that it has made, as it was last lent."""
        self._kept = NO_KEY, NO_KEY
        self._has_refused = False

    def lend(self, rank: int, size: int, *, times: int = 1) -> Path | None:
        """A folder for that rank's next part, if there is room for `times` such ranks.

        If it can, it gives one that has been used before, whose files are quicker to write again.
        """
        with self._lock:
            needed = self._versions * size * times
            if self._scratch.disk_room(taken=sum(self._sizes.values())) <= needed:
                self._say_no_room(needed)
                return None
            if rank not in self._lent:
                unused = self._unused.pop(rank, None)
                self._lent[rank] = unused or self._scratch.lasting_folder()
            self._sizes[folder := self._lent[rank]] = size
            return folder

    def add(self, part: Part, *, is_good: bool = True) -> bool:
        """Whether it holds the part, as it does a good one in a folder that it has lent."""
        with self._lock:
            if self._lent.get(part.rank) != part.folder:
                weakref.finalize(part, shutil.rmtree, part.folder, ignore_errors=True)
                return False
            weakref.finalize(part, self._take_back, part.rank, self._lent.pop(part.rank))
            if is_good:
                self._parts[part.key, part.rank] = part
                self.keep_only(*self._kept)
            return is_good

    def of(self, key: Key) -> dict[int, Part]:
        return {each.rank: each for each in self.all() if each.key == key}

    def all(self) -> list[Part]:
        with self._lock:
            return list(self._parts.values())

    def keep_only(self, whole: Key, safe: Key) -> None:
        """Those two saves, and the newest after them."""
        with self._lock:
            self._kept = whole, safe
            newer = sorted({key for key, _ in self._parts if key > whole})[-_MOST_UNDECIDED:]
            self._parts = {at: each for at, each in self._parts.items() if each.key in (whole, safe, *newer)}

    def _take_back(self, rank: int, folder: Path) -> None:
        with self._lock:
            if self._unused.setdefault(rank, folder) == folder:
                return
            del self._sizes[folder]
        shutil.rmtree(folder, ignore_errors=True)

    def _say_no_room(self, needed: int) -> None:
        if not self._has_refused:
            self._has_refused = True
            log.info(
                "no room for a snapshot, so a crash goes back to the last checkpoint: "
                f"leave {(needed >> 20) + 1} MiB free in {self._scratch.disk.parent}"
            )
