"""Pictures that lie in files, as JPEG, PNG and the like."""

import contextlib
import io
import itertools
import math
import os
import unicodedata
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from mnist_api.recipe import Data
from mnist_trainer.data.idx import Bytes
from mnist_trainer.data.picture import flatten, open_picture, refusing_unreadable, unreadable, upright_size
from mnist_trainer.data.streaming.cache import PictureCache
from mnist_trainer.data.streaming.crops import Box, Framing
from mnist_trainer.data.streaming.pictures import ChooseBox, Rows, Source
from mnist_trainer.data.trees import Sizes, Tree


class EncodedSource(Source):
    def __init__(self, tree: Tree, options: Data) -> None:
        self.tree, self.options, self.remote = tree, options, tree.remote

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """Below the tree's root."""

    @abstractmethod
    def _open(self, row: int) -> BinaryIO: ...

    @abstractmethod
    def _identity(self, row: int) -> str: ...

    def cache_in(self, scratch: Path) -> None:
        """For pictures that are going to be read again and again. Call it before any process is forked."""

    @contextlib.contextmanager
    def open(self, row: int) -> Iterator[Image.Image]:
        name = f"{self.tree.location}/{self.name(row)}"
        with refusing_unreadable(name), self._open(row) as stream, open_picture(stream, name) as image:
            yield image

    def crop(self, row: int, choose: ChooseBox, framing: Framing, seed: int | None) -> Bytes:
        with self.open(row) as image:
            return crop_picture(image, choose, framing, self.options.pixel_max)

    def identity(self, rows: Rows) -> Iterator[Any]:
        """Not the content, which would all have to be read before the first step."""
        yield f"{self.options.image_size} {self.options.pixel_max}".encode()
        for row in rows.tolist():
            yield os.fsencode(unicodedata.normalize("NFC", self._identity(row))) + b"\0"


class FileSource(EncodedSource):
    """Without a Python object for each file, whose pages every forked process would come to copy."""

    def __init__(self, tree: Tree, sizes: Sizes, options: Data) -> None:
        super().__init__(tree, options)
        names = list(map(os.fsencode, sizes))
        self._names = b"".join(names)
        self._starts = np.fromiter(itertools.accumulate(map(len, names), initial=0), np.int64)
        self._sizes = np.fromiter(sizes.values(), np.int64)
        self._cache: PictureCache | None = None

    def cache_in(self, scratch: Path) -> None:
        if self.remote:
            self._cache = PictureCache(self._sizes, self.tree.location, scratch)

    def __len__(self) -> int:
        return len(self._sizes)

    def name(self, row: int) -> str:
        return os.fsdecode(self._names[self._starts[row] : self._starts[row + 1]])

    def _open(self, row: int) -> BinaryIO:
        if not self._sizes[row]:
            raise unreadable(f"{self.tree.location}/{self.name(row)} is empty: replace it, or leave it out")
        if not self._cache:
            return self.tree.open(self.name(row), int(self._sizes[row]))
        if (content := self._cache.get(row)) is None:
            with self.tree.open(self.name(row), int(self._sizes[row])) as stream:
                self._cache.put(row, content := stream.read())
        return io.BytesIO(content)

    def _identity(self, row: int) -> str:
        return f"{self.name(row)} {self._sizes[row]}"


def crop_picture(image: Image.Image, choose: ChooseBox, framing: Framing, white: float | None) -> Bytes:
    """A JPEG is decoded at a half, a quarter or an eighth of its size, if that leaves enough pixels."""
    if image.format in ("JPEG", "MPO"):
        height, width = upright_size(image)
        box = choose(height, width)
        need = max(framing.height / (box.bottom - box.top), framing.width / (box.right - box.left))
        if need <= 0.5:
            image.draft(None, (math.ceil(image.width * need), math.ceil(image.height * need)))
        flat = flatten(image, white)
        if (kept := flat.width / width) < 1:
            box = Box(*(min(round(edge * kept), end) for edge, end in zip(box, flat.size * 2, strict=True)))
    else:
        flat = flatten(image, white)
        box = choose(flat.height, flat.width)
    part, mode = flat.crop(box), "L" if framing.channels == 1 else "RGB"
    return np.atleast_3d(np.array(part if part.mode == mode else part.convert(mode)))
