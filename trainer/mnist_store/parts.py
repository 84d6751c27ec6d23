"""A checkpoint of many files, which each worker stores for itself in pieces named by their digests.

Pieces count for nothing until a checkpoint file lists them, and that is written behind the fence. All of a
checkpoint's pieces lie beside it. One that the storage has already is copied there, and not sent again.
"""

import functools
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

from mnist_api.model import Json
from mnist_api.names import CHECKPOINTS_FOLDER
from mnist_store.container import Checkpoint, DamagedError
from mnist_store.folder import Folder, StorageError
from mnist_store.ordered_map import ordered_map
from mnist_store.starts import START_PATTERN

PART_NAME = re.compile(rf"{CHECKPOINTS_FOLDER}/{START_PATTERN}/step-(\d+)\.(?:part-[0-9a-f]+|notes)")
"""Of all that lies beside a checkpoint's file."""
FILES = "files"
"""In a checkpoint's header: for each file, its size and the digests of its pieces."""
_PIECE_BYTES, _WORTH_A_COPY = 16 << 20, 256 << 10
_AT_ONCE = 4

Listed = tuple[int, list[str]]


class AbandonedError(Exception):
    """The file is no longer wanted."""


class PartWriter:
    """Remembers where it has stored the pieces of each file."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._stored: dict[str, dict[str, str]] = {}
        """By file and by digest, the piece's name."""

    def learn(self, checkpoint: Checkpoint) -> None:
        """One of this folder."""
        for file, (_, digests) in checkpoint.header.get(FILES, {}).items():
            self._stored[file] = {digest: _name(checkpoint.stem, digest) for digest in digests}

    def write(
        self,
        stem: str,
        file: str,
        content: IO[bytes],
        sizes: list[int] | None = None,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Listed:
        """Stores a file for the checkpoint whose names begin with `stem`, in pieces of these `sizes`."""
        known = self._stored.setdefault(file, {})

        def store(piece: bytes) -> tuple[int, str]:
            if not is_wanted():
                raise AbandonedError
            name = _name(stem, digest := _digest(piece))
            earlier = known.get(digest) if len(piece) >= _WORTH_A_COPY else None
            if not (earlier and self._folder.copy(earlier, name)):
                self._folder.write(name, piece)
            known[digest] = name
            return len(piece), digest

        whole = iter(functools.partial(content.read, _PIECE_BYTES), b"")
        threads = min(_AT_ONCE, 1 + sum(sizes or ()) // (2 * _PIECE_BYTES))  # each takes a core from training
        stored = list(ordered_map(store, whole if sizes is None else map(content.read, sizes), threads))
        if sizes is not None and [size for size, _ in stored] != sizes:
            raise AbandonedError  # the rank has died while it wrote to a pipe
        self._stored[file] = {digest: known[digest] for _, digest in stored}
        return sum(size for size, _ in stored), [digest for _, digest in stored]


def read_pieces(folder: Folder, stem: str, file: str, digests: list[str]) -> Iterator[bytes]:
    def read(digest: str) -> bytes:
        piece = folder.read(_name(stem, digest))
        if piece is None or _digest(piece) != digest:
            raise DamagedError(f"a part of its file {file} is missing or has changed")
        return piece

    return ordered_map(read, digests, _AT_ONCE)


def check_parts(folder: Folder, checkpoint: Checkpoint) -> None:
    for file, (_, digests) in checkpoint.header.get(FILES, {}).items():
        deque(read_pieces(folder, checkpoint.stem, file, digests), maxlen=0)


def copy_files(files: Json, source: tuple[Folder, str], target: tuple[Folder, str]) -> None:
    """From beside one checkpoint to beside another. Each is a folder and a stem."""
    (origin, old), (folder, new) = source, target

    def copy(file: str, digest: str) -> None:
        if origin.location != folder.location or not folder.copy(_name(old, digest), _name(new, digest)):
            folder.write(_name(new, digest), *read_pieces(origin, old, file, [digest]))

    pieces = ((file, digest) for file, (_, digests) in files.items() for digest in digests)
    try:
        deque(ordered_map(lambda each: copy(*each), pieces, _AT_ONCE), maxlen=0)
    except DamagedError as error:
        raise unreadable(origin, old, error) from None


def unreadable(folder: Folder, stem: str, error: DamagedError) -> StorageError:
    where = f"{folder.location}/{stem}.ckpt"
    return StorageError(f"cannot read {where} ({error}): check the storage, or restore it")


def _name(stem: str, digest: str) -> str:
    return f"{stem}.part-{digest}"


def _digest(piece: bytes) -> str:
    return hashlib.sha256(piece).hexdigest()[:32]
