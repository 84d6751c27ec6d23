"""Writes work/ to S3 or a served claim: each worker its pieces, worker 0 the generations and plain copies."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from mnist_api.names import GENERATIONS_FOLDER, WORK_FOLDER
from mnist_store.folder import RemoteFolder, StorageError
from mnist_store.served import ServedFolder
from mnist_store.starts import Start, SupersededError, require_newest
from mnist_store.work import STORED_NAME, TRANSFERS, StoredWork, digest_of
from mnist_store.work_files import Entry, as_tree

log = logging.getLogger(__name__)
PIECE_BYTES = 16 << 20
_MOST_PIECES = 10_000  # as many parts as S3 joins
_COPIES_IN_A_BATCH = 200
Changes = dict[str, Entry | None]
"""None for what was removed."""


def piece_bytes(size: int) -> int:
    return max(PIECE_BYTES, size // _MOST_PIECES + 1)


class PieceWriter:
    """Uploads in the background what is not stored yet. All is stored once the `with` has ended."""

    def __init__(self, run: RemoteFolder, start: Start, inherited: set[str]) -> None:
        """`inherited` are the pieces that the start began with. Earlier starts may still delete others."""
        self._run, self._start = run, start
        stored = (name.removeprefix(f"{GENERATIONS_FOLDER}/") for name in run.names(GENERATIONS_FOLDER))
        usable = (piece for piece in stored if piece in inherited or piece.startswith(start.name))
        self._known = {piece.rpartition("-")[2]: piece for piece in usable}
        self._pool, self._room = ThreadPoolExecutor(TRANSFERS), threading.Semaphore(TRANSFERS)
        self._writes: list[Future[None]] = []

    def add(self, content: bytes) -> str:
        if (digest := digest_of(content)) not in self._known:
            self._room.acquire()
            for done in [each for each in self._writes if each.done()]:
                self._writes.remove(done)
                done.result()
            self._known[digest] = piece = f"{self._start.name}/piece-{digest}"
            self._writes.append(self._pool.submit(self._run.write, f"{GENERATIONS_FOLDER}/{piece}", content))
            self._writes[-1].add_done_callback(lambda _: self._room.release())
        return self._known[digest]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown()
        for each in () if kind else self._writes:
            each.result()


class _LaterError(Exception):
    pass


class GenerationWriter:
    """Only worker 0 has one. No worker may upload during `commit` or `finish`, which delete pieces."""

    def __init__(self, run: RemoteFolder, start: Start, stored: StoredWork) -> None:
        self._run, self._start, self.stored = run, start, stored
        self._guard = functools.partial(require_newest, run, start)
        self._serial, self._outdated = 0, set(stored.outdated)

    def commit(self, changes: Mapping[str, Entry | None]) -> None:
        """A folder that was removed stays while another worker has something in it."""
        before = self.stored.entries
        entries = as_tree({name: entry for name, entry in {**before, **changes}.items() if entry})
        old, new = _files(before), _files(entries)
        self._outdated |= {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        self._write(entries, still_read=pieces_in(before))  # by a fetch that is under way

    def copy_plainly(self, has_time: Callable[[], bool]) -> None:
        """Brings work/NAME up to date, the newest first. What is left waits for the next call or start."""
        files = _files(self.stored.entries)
        gone = sorted(self._outdated - files.keys())
        there = sorted(self._outdated & files.keys(), key=lambda name: files[name].mtime_ns, reverse=True)
        failures: list[StorageError] = []
        with ThreadPoolExecutor(TRANSFERS) as pool:
            for names in (gone, there):  # a file may have taken a folder's place
                for at in range(0, len(names), _COPIES_IN_A_BATCH):
                    if has_time():
                        self._guard()
                        copy = functools.partial(self._copy, files, has_time)
                        failures += filter(None, pool.map(copy, names[at : at + _COPIES_IN_A_BATCH]))
        if failures:
            log.warning(
                "%d files of %s/ can be had only with fetch: %s", len(failures), WORK_FOLDER, failures[0]
            )

    def finish(self) -> None:
        """Once the run is over, a large file's plain copy serves in place of its pieces."""
        if isinstance(self._run, ServedFolder):
            self._run.flatten_work(self._start)
            return
        self.copy_plainly(lambda: True)
        entries = {
            name: entry._replace(pieces=()) if entry.offset is None and name not in self._outdated else entry
            for name, entry in self.stored.entries.items()
        }
        if self.stored.generation:
            self._write(entries, still_read=set())

    def _write(self, entries: dict[str, Entry], *, still_read: set[str]) -> None:
        self._serial += 1
        name = f"{GENERATIONS_FOLDER}/{self._start.name}/generation-{self._serial:06d}.json.gz"
        stored = replace(self.stored, entries=entries, generation=name, outdated=frozenset(self._outdated))
        self._run.write(name, stored.encode(), guard=self._guard)
        self._guard()  # again, as a start that has begun meanwhile may go on from the generation before
        self.stored = stored
        needed = {name, *(f"{GENERATIONS_FOLDER}/{piece}" for piece in pieces_in(entries) | still_read)}
        try:
            matches = filter(None, map(STORED_NAME.fullmatch, self._run.names(GENERATIONS_FOLDER)))
            unneeded = [
                each[0] for each in matches if Start.of(each) <= self._start and each[0] not in needed
            ]
            with ThreadPoolExecutor(TRANSFERS) as pool:
                list(pool.map(self._run.delete, unneeded))
        except StorageError as error:
            log.warning("Older files of %s/ stay until its next upload: %s", WORK_FOLDER, error)

    def _copy(self, files: dict[str, Entry], has_time: Callable[[], bool], name: str) -> StorageError | None:
        def go_on() -> None:
            if not has_time():
                raise _LaterError

        entry, plain = files.get(name), f"{WORK_FOLDER}/{name}"
        try:
            with contextlib.suppress(_LaterError):
                go_on()
                if entry is None:
                    self._run.delete(plain)
                elif entry.offset is not None or not entry.size:
                    self._run.write(plain, b"".join(self.stored.content(name)))
                elif entry.pieces:
                    pieces = [f"{GENERATIONS_FOLDER}/{piece}" for piece in entry.pieces]
                    self._run.join(plain, pieces, guard=self._guard, before_each=go_on)
                self._outdated.discard(name)
        except SupersededError:
            raise
        except StorageError as error:  # as for a name that S3 does not take
            return error
        return None


def pieces_in(entries: Mapping[str, Entry]) -> set[str]:
    return {piece for entry in entries.values() for piece in entry.pieces}


def _files(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: entry for name, entry in entries.items() if entry.kind == "file"}
