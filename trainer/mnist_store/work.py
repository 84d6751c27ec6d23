"""Reads a run's work/. On S3 that is its newest generation: a list of all entries as they were at one moment.

| in the run's folder | is |
| --- | --- |
| .work/START/generation-N.json.gz | The entries, each file with the pieces that hold it |
| .work/START/piece-DIGEST | Up to 16 MiB of a large file, or many small ones. It never changes |
| work/NAME | A plain copy, for people. In a run that has no generation, these are all there is |
"""

import functools
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from mnist_api.names import GENERATIONS_FOLDER, WORK_FOLDER
from mnist_store.folder import Folder, RemoteFolder, StorageError, refused, retry
from mnist_store.served import ServedFolder
from mnist_store.starts import START_PATTERN, Start
from mnist_store.volume import VolumeFolder
from mnist_store.work_files import Entry, Found, as_tree, explained, make_entry, scan, set_mode_and_time

STORED_NAME = re.compile(
    rf"{re.escape(GENERATIONS_FOLDER)}/{START_PATTERN}/(?:generation-(\d+)\.json\.gz|piece-([0-9a-f]+))"
)
SERVED_MARKER = f"{GENERATIONS_FOLDER}/served"
"""On a volume, generations count only beside this. Others are of a bucket that someone has copied there."""
TRANSFERS = 8
"""At a time. Each holds a piece in memory."""
_FORMAT = 1
_READ_BYTES = 1 << 20
_LIVE = "if the run is still training, try again"


@dataclass(frozen=True)
class StoredWork:
    run: Folder
    entries: dict[str, Entry]
    """By their names within work/, each folder before its content."""
    generation: str | None = None
    outdated: frozenset[str] = frozenset()
    """On S3, the names whose plain copy may not be what `entries` says."""
    paths: dict[str, str] = field(default_factory=dict)
    """On a volume, where each is."""
    sources: dict[str, str] = field(default_factory=dict)
    """On a served claim, the names in the run's folder of those that an undo journal holds."""

    @classmethod
    def on_volume(cls, run: Folder, found: Mapping[str, Found]) -> "StoredWork":
        entries = as_tree({name: each.entry for name, each in found.items()})
        return cls(run, entries, paths={name: each.path for name, each in found.items()})

    def encode(self) -> bytes:
        fields = {"formatVersion": _FORMAT, "entries": self.entries, "outdated": sorted(self.outdated)}
        return gzip.compress(json.dumps(fields).encode(), 1)

    def content(self, name: str) -> Iterator[bytes]:
        """Of a file. Small ones come quickest in the order of their `pieces`."""
        entry, size = self.entries[name], 0
        if entry.offset is not None:
            yield self._shared_piece(entry.pieces[0])[entry.offset : entry.offset + entry.size]
        elif entry.pieces:
            yield from (read_piece(self.run, piece) for piece in entry.pieces)
        elif path := self.paths.get(name):
            with explained("read", Path(path)), Path(path).open("rb") as file:
                yield from iter(lambda: file.read(_READ_BYTES), b"")
        elif entry.size:
            with self.run.stream(self.sources.get(name, f"{WORK_FOLDER}/{name}")) as found:
                while found and (part := found[1].read(_READ_BYTES)):
                    size += len(part)
                    yield part
            if size != entry.size:
                raise StorageError(
                    f"{self.run.location}/{WORK_FOLDER}/{name} has changed or is gone: {_LIVE}"
                )

    def copy_to(self, root: Path, names: Iterable[str]) -> None:
        """With their times and modes. A name's parents must be among `names`, or be folders there."""
        chosen = {name: self.entries[name] for name in sorted(names)}
        with explained("write", root), ThreadPoolExecutor(TRANSFERS) as pool:
            for name, entry in chosen.items():
                make_entry(root, name, entry)
            list(pool.map(retry, self._transfers(root, chosen)))
            for name, entry in reversed(chosen.items()):
                set_mode_and_time(root, name, entry)

    def _transfers(self, root: Path, chosen: dict[str, Entry]) -> Iterator[Callable[[], None]]:
        def copy_files(names: list[str]) -> None:
            for name in names:
                with (root / name).open("wb") as file:
                    file.writelines(self.content(name))

        def copy_piece(name: str, number: int) -> None:
            entry = chosen[name]
            piece = read_piece(self.run, entry.pieces[number])
            with (root / name).open("r+b") as file:  # all pieces but the last are of one size
                file.seek(entry.size - len(piece) if number == len(entry.pieces) - 1 else number * len(piece))
                file.write(piece)

        for names in by_shared_piece({name: entry for name, entry in chosen.items() if entry.size}):
            if len(pieces := chosen[names[0]].pieces) > 1:
                yield from (functools.partial(copy_piece, names[0], number) for number in range(len(pieces)))
            else:
                yield functools.partial(copy_files, names)

    @functools.cached_property
    def _shared_piece(self) -> Callable[[str], bytes]:
        return functools.lru_cache(TRANSFERS)(functools.partial(read_piece, self.run))


def read_work(run: Folder) -> StoredWork:
    """The one way to what a run's work/ holds, on a volume or on S3, from any release."""
    if isinstance(run, VolumeFolder) and not (run.path / SERVED_MARKER).exists():
        return read_generation(run, None)
    matches = filter(None, map(STORED_NAME.fullmatch, run.names(GENERATIONS_FOLDER)))
    generations = [(Start.of(each), int(each[4]), each[0]) for each in matches if each[4]]
    return read_generation(run, max(generations)[2] if generations else None)


def read_generation(run: Folder, name: str | None) -> StoredWork:
    """Without a name, the plain files."""
    if name is None:
        return _plain_work(run)
    if (content := run.read(name)) is None:
        raise StorageError(f"{run.location}/{name} is gone: {_LIVE}")
    try:
        fields = json.loads(gzip.decompress(content))
        if fields["formatVersion"] > _FORMAT:
            raise refused(f"{run.location}/{name} has a newer format: use the trainer that wrote it")
        entries = {each: entry_of(row) for each, row in fields["entries"].items()}
        return StoredWork(run, as_tree(entries), name, frozenset(fields["outdated"]))
    except (ValueError, KeyError, TypeError, OSError, EOFError, zlib.error):
        raise refused(
            f"{run.location}/{name} is damaged: remove {GENERATIONS_FOLDER}/ to use the plain files in "
            f"{WORK_FOLDER}/"
        ) from None


def entry_of(row: list[object]) -> Entry:
    entry = Entry._make(row)
    return entry._replace(pieces=tuple(entry.pieces))


def digest_of(piece: bytes) -> str:
    return hashlib.sha256(piece).hexdigest()[:32]


def read_piece(run: Folder, piece: str) -> bytes:
    content = run.read(f"{GENERATIONS_FOLDER}/{piece}")
    if content is None or not piece.endswith(digest_of(content)):
        raise StorageError(f"{run.location}/{GENERATIONS_FOLDER}/{piece} has changed or is gone: {_LIVE}")
    return content


def by_shared_piece(entries: Mapping[str, Entry]) -> list[list[str]]:
    """The names of the small files in each piece, and every other name by itself."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, entry in entries.items():
        groups.setdefault(("", name) if entry.offset is None else entry.pieces, []).append(name)
    return list(groups.values())


def _plain_work(run: Folder) -> StoredWork:
    if isinstance(run, VolumeFolder):
        return StoredWork.on_volume(run, scan(run.path / WORK_FOLDER))
    if isinstance(run, ServedFolder):
        found = run.scan_work()
        entries = {name: entry_of(row) for name, row in found["entries"].items()}
        return StoredWork(run, as_tree(entries), sources=found["sources"])
    assert isinstance(run, RemoteFolder)
    entries = {
        name.removeprefix(f"{WORK_FOLDER}/"): Entry("file", 0o644, int(time.timestamp() * 1e9), size)
        for name, size, time in run.files(f"{WORK_FOLDER}/")
    }
    return StoredWork(run, as_tree(entries))
