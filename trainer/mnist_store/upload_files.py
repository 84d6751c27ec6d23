"""Stores the files of an upload, from the client's tar or from earlier uploads that have the same bytes."""

import collections
import contextlib
import functools
import hashlib
import os
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import IO

from mnist_api.export import CHECKSUM_HEADER, UPLOADS_FOLDER
from mnist_store.folder import Folder, RemoteFolder, StorageError, retry
from mnist_store.location import open_folder
from mnist_store.ordered_map import ordered_map
from mnist_store.volume import VolumeFolder

WRITERS = 16  # a write mostly waits, for a disk or for a server
_SMALL_BYTES, _PIECE_BYTES = 8 << 20, 16 << 20
_MOST_PIECES = 10_000  # as many parts as S3 joins
_CANDIDATES = 3
Wanted = Mapping[str, tuple[int, str]]
"""The size and the SHA-256 of each file, by its name in the upload."""


def stored_names(root: str, digest: str) -> list[str]:
    """The files of an upload that have arrived."""
    folder = f"{UPLOADS_FOLDER}/{digest}"
    return [name.removeprefix(f"{folder}/") for name in open_folder(root).names(folder)]


def put_upload(root: str, digest: str, stream: IO[bytes]) -> None:
    """Stores the files of a tar. Each appears only whole and checked, so a cut upload can go on."""
    folder = open_folder(root)

    def small_writes() -> Iterator[Callable[[], None]]:
        """It stores the large files itself, as they come."""
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                name = _stored_name(digest, member.name, is_file=member.isreg())
                content = archive.extractfile(member)
                assert content
                pieces = _checked(member.name, content, member.size, member.pax_headers.get(CHECKSUM_HEADER))
                if member.size > _SMALL_BYTES:
                    folder.write_pieces(name, pieces)
                else:
                    yield functools.partial(folder.write, name, b"".join(pieces))

    try:
        collections.deque(ordered_map(retry, small_writes(), WRITERS), maxlen=0)
    except tarfile.TarError as error:
        raise StorageError(
            f"the data was cut short on its way ({error}): submit again to send the rest"
        ) from None


def reuse_files(root: str, digest: str, wanted: Wanted) -> None:
    """Stores those that an earlier upload has. The client sends whatever is missing afterwards.

    Names and sizes only say where to look. Each file is read whole and must have the wanted checksum, so
    there is no index to keep true, and a file that was edited in the storage is never taken.
    """
    folder = open_folder(root)
    targets = {name: _stored_name(digest, name) for name in wanted}
    candidates = _candidates(folder, wanted)

    def reuse(name: str) -> None:
        for source in candidates(name):
            with contextlib.suppress(StorageError):
                _copy(folder, source, targets[name], *wanted[name])
                return

    small = {name for name, (size, _) in wanted.items() if size <= _SMALL_BYTES}
    list(ordered_map(reuse, small, WRITERS))
    for name in wanted.keys() - small:  # one at a time, as each has several pieces in memory
        reuse(name)


def _candidates(folder: Folder, wanted: Wanted) -> Callable[[str], list[str]]:
    """For each wanted file, a few of its size: first those with its path, and then the newest."""

    def likeness(name: str, size: int) -> tuple[int, str]:
        """Small files share their sizes by chance, so they must also share the last part of the name."""
        return size, name.rpartition("/")[2] if size <= _SMALL_BYTES else ""

    by_path: dict[str, list[str]] = {name: [] for name in wanted}
    alike: dict[tuple[int, str], list[str]] = {likeness(name, size): [] for name, (size, _) in wanted.items()}
    stored = (each for each in _stored_files(folder) if likeness(*each[1:]) in alike)
    for _, source, size in sorted(stored, reverse=True):
        alike[likeness(source, size)].append(source)
        if (name := source.split("/", 2)[-1]) in wanted and wanted[name][0] == size:
            by_path[name].append(source)

    def candidates(name: str) -> list[str]:
        sources = by_path[name] + alike[likeness(name, wanted[name][0])][:_CANDIDATES]
        return list(dict.fromkeys(sources))[:_CANDIDATES]

    return candidates


def _stored_files(folder: Folder) -> Iterator[tuple[float, str, int]]:
    """The time, the name and the size of each file of every upload."""
    assert isinstance(folder, VolumeFolder | RemoteFolder)
    yield from ((time.timestamp(), name, size) for name, size, time in folder.files(f"{UPLOADS_FOLDER}/"))


def _copy(folder: Folder, source: str, target: str, size: int, sha256: str) -> None:
    """Raises StorageError unless `source` has these bytes."""
    if isinstance(folder, VolumeFolder) and _link(folder, source, target, sha256):
        return
    with folder.stream(source) as found:
        if not found:
            raise StorageError(f"{source} was removed meanwhile: submit again")
        pieces = _checked(source, found[1], size, sha256)
        if size > _SMALL_BYTES:
            folder.write_pieces(target, pieces)
        else:
            folder.write(target, b"".join(pieces))


def _link(folder: VolumeFolder, source: str, target: str, sha256: str) -> bool:
    """A hard link takes no room, and outlives the other upload. Not every volume has them."""
    try:
        with (path := (folder.path / source).resolve()).open("rb") as content:
            collections.deque(_checked(source, content, 0, sha256), maxlen=0)
        (folder.path / target).parent.mkdir(parents=True, exist_ok=True)
        os.link(path, folder.path / target)
    except OSError:
        return False
    return True


def _stored_name(digest: str, name: str, *, is_file: bool = True) -> str:
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or not is_file:
        raise StorageError(f"{name!r} is no plain file within the data: leave it out")
    return f"{UPLOADS_FOLDER}/{digest}/{path}"


def _checked(name: str, content: IO[bytes], size: int, sha256: str | None) -> Iterator[bytes]:
    digest = hashlib.sha256()
    while piece := content.read(max(_PIECE_BYTES, size // _MOST_PIECES + 1)):
        digest.update(piece)
        yield piece
    if digest.hexdigest() != sha256:
        raise StorageError(f"{name} changed while it was sent: submit again")
