"""A worker's own copy of work/, for a run on S3: what it holds of a generation, and what has changed."""

import contextlib
import heapq
import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Protocol

from mnist_api.names import WORK_FOLDER
from mnist_runtime.files.journal import LARGE_BYTES, Journal, is_log
from mnist_store.generations import PIECE_BYTES, Changes, PieceWriter, piece_bytes
from mnist_store.work import StoredWork
from mnist_store.work_files import Entry, Found, explained, scan
from mnist_supervisor.folder.work_undo import without_unfinished

log = logging.getLogger(__name__)
_CACHES = "__pycache__"
_KEPT_AT_ONCE = 128  # of the newest changes, which are the likeliest to change again
_CLOCK_TICK_SECONDS = 0.01  # a write within it may leave a file's times as they are
_LONG_OPEN_SECONDS = 300
Held = dict[str, tuple[Found, Entry | None]]
"""Each entry as it was when it was last stored or fetched, and what the storage has for it."""


class Writers(Protocol):
    """The script's processes."""

    def open_files(self) -> set[str]:
        """Those in work/ that they are writing now, and that the journal does not know."""

    def cut_off_files(self) -> set[str]:
        """The same for those that they were writing when they were killed."""

    def frozen(self) -> contextlib.AbstractContextManager[object]: ...


class InFluxError(Exception):
    """A file is no longer what it was at the look."""


class WorkCopy:
    def __init__(self, path: Path, held: Held) -> None:
        """`held` outlasts the round, as the files do."""
        self.path, self._held = path, held
        self._restless: set[str] = set()
        """Files that have changed during their upload."""
        self._open: dict[str, float] = {}
        """Since when each has been open at every look, of the files that the journal does not know."""
        self._seen: dict[str, Found] = {}
        self._changed: dict[str, Found] = {}
        self._removed: set[str] = set()
        self._kept: dict[str, tuple[IO[bytes], int | None]] = {}
        """A changed file itself, or a spool and the place of its copy there."""
        self._files = contextlib.ExitStack()
        self._uploaded: Changes = {}

    def restore(self, stored: StoredWork, add_code: Callable[[], object]) -> None:
        """Makes the folder what is stored, and fetches only what it lacks."""
        with explained("write", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            found, whole = scan(self.path, skip=_CACHES), set()
            for name, each in sorted(found.items()):
                entry = stored.entries.get(name)
                if entry and entry.kind == each.entry.kind == "folder":
                    Path(each.path).chmod(each.entry.mode | stat.S_IRWXU)
                elif entry and self._held.get(name) == (each, entry):
                    whole.add(name)
                else:
                    _remove(Path(each.path))
        add_code()
        stored.copy_to(self.path, stored.entries.keys() - whole)
        self._held.clear()
        for name, each in scan(self.path, skip=_CACHES).items():
            self._held[name] = each, stored.entries.get(name)

    def look(self, journal: Journal, group: int, writers: Writers | None, *, thoroughly: bool) -> bool:
        """Finds the changes, and keeps hold of their content. Returns whether there are any.

        `group` is the last save of all ranks that is whole. Thoroughly, it copies all small files.
        """
        self.let_go()
        self._seen = without_unfinished(scan(self.path, skip=_CACHES), journal, group)
        in_doubt = self._in_doubt(writers)
        self._changed = {
            name: each
            for name, each in self._seen.items()
            if name not in in_doubt and (name not in self._held or self._held[name][0] != each)
        }
        # Not while a file is in doubt, which may be what replaces them.
        self._removed = set() if in_doubt else self._held.keys() - self._seen.keys()
        files = {name: each for name, each in self._changed.items() if each.entry.size}
        time.sleep(_CLOCK_TICK_SECONDS if files else 0)
        newest = set(heapq.nlargest(_KEPT_AT_ONCE, files, key=lambda name: files[name].ctime_ns))
        with explained("copy", self.path), contextlib.suppress(InFluxError):  # which `is_unchanged` tells
            spool = self._files.enter_context(tempfile.TemporaryFile(dir=self.path.parent))  # noqa: SIM115
            for name, each in files.items():
                is_small = each.entry.size <= LARGE_BYTES
                if name in self._restless or (is_small and (thoroughly or name in newest)):
                    at = spool.tell()
                    spool.writelines(self._content(name))
                    spool.flush()
                    self._kept[name] = spool, at
                elif name in newest:
                    self._kept[name] = self._files.enter_context(_open(each)), None
        return bool(self._changed or self._removed)

    def has_news(self) -> bool:
        """Whether a file other than a log is not stored as it is. For any thread."""
        found = scan(self.path, skip=_CACHES).items()
        files = ((name, each) for name, each in found if each.entry.kind != "folder" and not is_log(name))
        return any(self._held.get(name, (None,))[0] != each for name, each in files)

    def is_unchanged(self, journal: Journal, group: int) -> bool:
        """Since the look. A log may have grown."""
        now = without_unfinished(scan(self.path, skip=_CACHES), journal, group)
        return (
            now.keys() == self._seen.keys()
            and all(
                each == now[name] or _has_grown(name, each, now[name]) for name, each in self._seen.items()
            )
            and journal.last_whole_group() <= group
        )

    def upload(self, pieces: PieceWriter, is_wanted: Callable[[], bool]) -> Changes:
        """The changes as they were at the look."""
        changes: Changes = dict.fromkeys(self._removed)
        small: dict[bool, list[str]] = {False: [], True: []}
        with explained("read", self.path):
            for name, each in sorted(self._changed.items()):
                changes[name] = entry = each.entry
                if entry.size > LARGE_BYTES:
                    stored = tuple(map(pieces.add, self._content(name, is_wanted)))
                    changes[name] = entry._replace(pieces=stored)
                elif entry.size:  # those that are rewritten go apart, so that their pieces can be deleted
                    small[name in self._held].append(name)
            for names in small.values():
                for pack in _packs(names, self._changed):
                    piece = pieces.add(
                        b"".join(part for name in pack for part in self._content(name, is_wanted))
                    )
                    offset = 0
                    for name in pack:
                        changes[name] = (entry := self._changed[name].entry)._replace(
                            pieces=(piece,), offset=offset
                        )
                        offset += entry.size
        self._uploaded = changes
        return changes

    def note_stored(self) -> None:
        """The last upload is in a generation."""
        for name, entry in self._uploaded.items():
            if entry is None:
                del self._held[name]
            else:  # a write through a mapping need not change the times
                found = self._changed[name]
                self._held[name] = (found._replace(ctime_ns=0) if name in self._open else found), entry
        self._uploaded = {}

    def let_go(self) -> None:
        self._files.close()
        self._kept, self._uploaded = {}, {}

    def _in_doubt(self, writers: Writers | None) -> set[str]:
        """The files that may be half written. One that stays open, like a database, has no better moment."""
        now = time.monotonic()
        self._open = {name: self._open.get(name, now) for name in (writers.open_files() if writers else ())}
        names = {name for name, since in self._open.items() if now - since < _LONG_OPEN_SECONDS}
        names |= writers.cut_off_files() if writers else set()
        return {name for name in names & self._seen.keys() if not is_log(name)}

    def _content(self, name: str, is_wanted: Callable[[], bool] = lambda: True) -> Iterator[bytes]:
        found = self._changed[name]
        size, step = found.entry.size, piece_bytes(found.entry.size)
        with contextlib.ExitStack() as stack:
            file, copied_at = self._kept.get(name) or (stack.enter_context(_open(found)), None)
            for at in range(0, size, step):
                if not is_wanted():
                    raise InFluxError
                piece = os.pread(file.fileno(), min(step, size - at), (copied_at or 0) + at)
                if copied_at is None and not _is_as_found(name, found, os.fstat(file.fileno())):
                    self._restless.add(name)
                    raise InFluxError
                yield piece


def warn_of(cut_off: Collection[str]) -> None:
    for name in sorted(cut_off):
        if not is_log(name):
            log.warning("%s/%s is not stored, as its writer was killed", WORK_FOLDER, name)


def _open(found: Found) -> IO[bytes]:
    try:
        return Path(found.path).open("rb", 0)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise InFluxError from None


def _is_as_found(name: str, found: Found, now: os.stat_result) -> bool:
    """Also after it has been renamed or removed."""
    is_same = (now.st_size, now.st_mtime_ns) == (found.entry.size, found.entry.mtime_ns)
    return now.st_ino == found.inode and (is_same or (is_log(name) and now.st_size > found.entry.size))


def _has_grown(name: str, before: Found, now: Found) -> bool:
    return before.inode == now.inode and before.entry.size < now.entry.size and is_log(name)


def _packs(names: list[str], found: dict[str, Found]) -> Iterator[list[str]]:
    pack: list[str] = []
    size = 0
    for name in names:
        if (size := size + found[name].entry.size) > PIECE_BYTES:
            yield pack
            pack, size = [], found[name].entry.size
        pack.append(name)
    if pack:
        yield pack


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        for folder, _, _ in os.walk(path):  # a script may have made one read-only
            Path(folder).chmod(stat.S_IRWXU)
        shutil.rmtree(path)
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
