"""IDX files of any size and number type: one of images and one of labels for each split."""

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_api.recipe import Data
from mnist_trainer.data.dataset import Labelled, Limit, Parts, invalid_data
from mnist_trainer.data.formats.roles import role_of_name, words
from mnist_trainer.data.formats.streams import open_plain
from mnist_trainer.data.labels import array_labels, summarise
from mnist_trainer.data.pixels import Pixels

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class _File:
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def chunks(self) -> Iterator[NDArray[Any]]:
        row = self.size // self.shape[0]
        step = max(1, _CHUNK_BYTES // row) * row
        with open_plain(self.path) as stream:
            stream.read(4 + 4 * len(self.shape))
            for start in range(0, self.size, step):
                content = stream.read(wanted := min(step, self.size - start))
                if len(content) < wanted:
                    raise invalid_data(
                        f"{self.path} is truncated ({start + len(content)} of {self.size} bytes of values): "
                        "copy or fetch it again"
                    )
                yield np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])
            if stream.read(1):
                raise invalid_data(
                    f"{self.path} holds more than the {list(self.shape)} values of its header: correct that"
                )


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES and 1 <= start[3] <= 4


def read_idx(paths: list[Path], root: Path, options: Data) -> Parts:
    limit = Limit(options)
    found: dict[str, dict[str, list[_File]]] = {}
    for file in map(_read_header, paths):
        limit.check(file.size, file.path)
        role = role_of_name(file.path.relative_to(root).as_posix()) or "train"
        kind = "labels" if len(file.shape) == 1 or "labels" in words(file.path.name) else "images"
        found.setdefault(role, {"images": [], "labels": []})[kind].append(file)
    if "train" not in found and len(found) > 1:
        raise invalid_data(f"{root} holds no IDX files with train in their name: add or rename them")
    pairs = {}
    for role, kinds in found.items():
        pair = [_only(files, f"{role} {kind}", root) for kind, files in kinds.items()]
        pairs[role if len(found) > 1 else "train"] = pair
    limit.spend(sum(file.size for pair in pairs.values() for file in pair), root)
    return {role: _read_pair(images, labels, options) for role, (images, labels) in pairs.items()}


def _read_header(path: Path) -> _File:
    with open_plain(path) as stream:
        start = stream.read(4)
        sizes = stream.read(4 * start[3]) if is_idx(start) else b""
    if not sizes or len(sizes) < 4 * start[3]:
        raise invalid_data(f"{path} does not begin as an IDX file does: copy or fetch it again")
    shape = struct.unpack(f">{start[3]}I", sizes)
    if 0 in shape:
        raise invalid_data(f"{path} is empty (its shape is {list(shape)}): fill it, or remove it")
    return _File(path, np.dtype(_TYPES[start[2]]), shape)


def _only(files: list[_File], what: str, root: Path) -> _File:
    """torchvision and Kaggle leave each file twice, which is no ambiguity."""
    if not files:
        raise invalid_data(f"{root} holds no IDX file of {what}: add it")
    if len(files) > 1 and len(set(map(_digest, files))) > 1:
        names = summarise(file.path.relative_to(root) for file in files)
        raise invalid_data(f"{root} holds different {what} ({names}): give a folder with one data set")
    return max(files, key=lambda file: file.path.stat().st_size)  # the one that is not compressed


def _digest(file: _File) -> bytes:
    digest = hashlib.sha256(repr(file.shape).encode())
    for chunk in file.chunks():
        digest.update(chunk.data)
    return digest.digest()


def _read_pair(images: _File, labels: _File, options: Data) -> Labelled:
    texts = array_labels(np.concatenate(list(labels.chunks())), images.shape[0], labels.path)
    pixels = Pixels(images.shape[0], options, images.path)
    for chunk in images.chunks():
        pixels.add(chunk)
    return Labelled(pixels.finish(), texts)
