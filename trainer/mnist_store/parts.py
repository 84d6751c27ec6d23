"""A checkpoint of many files, which each worker stores for itself in pieces named by their digests.

Pieces count for nothing until a checkpoint file lists them, and that is written behind the fence.
"""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from mnist_api.model import Json
from mnist_api.names import CHECKPOINTS_FOLDER
from mnist_store.container import Checkpoint, DamagedError
from mnist_store.folder import Folder
from mnist_store.starts import START_PATTERN, Start

PART_NAME = re.compile(rf"{CHECKPOINTS_FOLDER}/{START_PATTERN}/step-(\d+)\.(?:part-[0-9a-f]+|notes)")
"""Of all that lies beside a checkpoint's file."""
FILES = "files"
"""In a checkpoint's header: for each file, its size and the digests of its pieces. A file that an earlier
checkpoint has stored has a third entry, which is what that one's names begin with."""
_PIECE_BYTES = 64 << 20

Listing = dict[str, tuple[int, list[str]]]


def write_parts(folder: Folder, start: Start, step: int, source: Path) -> Listing:
    listing: Listing = {}
    for path in sorted(source.iterdir()):
        digests = []
        with path.open("rb") as file:
            while piece := file.read(_PIECE_BYTES):
                digests.append(_digest(piece))
                folder.write(f"{start.stem(step)}.part-{digests[-1]}", piece)
        listing[path.name] = (path.stat().st_size, digests)
    return listing


def read_pieces(folder: Folder, checkpoint: Checkpoint, file: str) -> Iterator[bytes]:
    _, digests, *elsewhere = checkpoint.header[FILES][file]
    for digest in digests:
        piece = folder.read(f"{elsewhere[0] if elsewhere else checkpoint.stem}.part-{digest}")
        if piece is None or _digest(piece) != digest:
            raise DamagedError(f"a part of its file {file} is missing or has changed")
        yield piece


def stems_in(header: Json) -> set[str]:
    """Of the earlier checkpoints whose pieces this one needs."""
    return {stem for _, _, *elsewhere in header.get(FILES, {}).values() for stem in elsewhere}


def check_parts(folder: Folder, checkpoint: Checkpoint) -> None:
    for file in checkpoint.header.get(FILES, ()):
        for _ in read_pieces(folder, checkpoint, file):
            pass


def _digest(piece: bytes) -> str:
    return hashlib.sha256(piece).hexdigest()[:32]
