"""The files below a folder, an s3:// prefix or a served claim, listed in one order and opened alike."""

import io
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

from mnist_store import open_folder
from mnist_store.folder import RemoteFolder, retry
from mnist_store.ordered_map import ordered_map
from mnist_trainer.data.dataset import Limit
from mnist_trainer.data.labels import natural_order, summarise
from mnist_trainer.data.progress import with_progress

log = logging.getLogger(__name__)
Sizes = dict[str, int]
"""By the files' names below the root. A folder's own files come before those of its subfolders."""

# What operating systems and tools leave lying about, which is not worth a line.
_LITTER = {".ds_store", ".git", ".gitattributes", ".gitignore", ".lock", "__macosx", "lost+found"}
_LITTER |= {"desktop.ini", "thumbs.db", "ehthumbs.db", "$recycle.bin", "system volume information", "icon\r"}
_REQUESTS, _REQUEST_BYTES = 8, 8 << 20


class LocalTree:
    remote = False

    def __init__(self, root: Path, location: str | None = None) -> None:
        """`location` is what the user knows it by, if that is not `root`."""
        self.root, self.location = root, location or str(root)

    @classmethod
    def temporary(cls, location: str, parent: Path | None) -> Self:
        """Its folder goes when nothing reads from it any more."""
        tree = cls(Path(tempfile.mkdtemp(prefix="mnist-data-", dir=parent)), location)
        weakref.finalize(tree, shutil.rmtree, tree.root, ignore_errors=True)
        return tree

    def sizes(self) -> Sizes:
        hidden: list[str] = []
        doing = f"listing the files of {self.location}"
        sizes = dict(with_progress(self._walk(self.root, "", hidden), doing))
        _say_hidden(hidden, self.location)
        return sizes

    def open(self, name: str, size: int, *, whole: bool = True) -> BinaryIO:
        return open(f"{self.root}/{name}", "rb")  # noqa: PTH123  # a Path costs as much as the opening

    def _walk(self, folder: Path, prefix: str, hidden: list[str]) -> Iterator[tuple[str, int]]:
        above = {each.resolve() for each in (folder, *folder.parents)}
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: (entry.is_dir(), natural_order(entry.name)))
        for entry in entries:
            if _is_litter(entry.name):
                continue
            if entry.name.startswith("."):
                hidden.append(prefix + entry.name)
            elif not entry.is_dir():
                yield prefix + entry.name, entry.stat().st_size if entry.is_file() else 0
            elif Path(entry).resolve() not in above:  # a link that leads in a circle
                yield from self._walk(Path(entry), f"{prefix}{entry.name}/", hidden)


class BucketTree:
    remote = True

    def __init__(self, url: str) -> None:
        self._folder = cast(RemoteFolder, open_folder(url))
        self.location = self._folder.location

    def sizes(self) -> Sizes:
        doing = f"listing the files of {self.location}"
        found = retry(lambda: dict(with_progress(self._folder.sizes(), doing)))
        names = [name for name in found if not any(map(_is_litter, name.split("/")))]
        _say_hidden([name for name in names if "/." in f"/{name}"], self.location)
        return {name: found[name] for name in sorted(names, key=_walking_order) if "/." not in f"/{name}"}

    def size_of(self, name: str) -> int | None:
        first = retry(lambda: next(self._folder.sizes(name), None))
        return first[1] if first and first[0] == name else None

    def open(self, name: str, size: int, *, whole: bool = True) -> BinaryIO:
        """Unless the `whole` of it is going to be read, each read is a request for no more than that."""
        ranges = _Ranges(self._folder, name, size)
        return io.BufferedReader(ranges, min(max(size, 1), _REQUEST_BYTES) if whole else 512)

    def copy(self, sizes: Sizes, limit: Limit, parent: Path | None) -> LocalTree:
        limit.check(sum(sizes.values()), self.location)
        copy = LocalTree.temporary(self.location, parent)

        def fetch(part: tuple[str, int]) -> None:
            name, start = part
            (target := copy.root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            target.touch()
            with _Ranges(self._folder, name, sizes[name]) as source, target.open("r+b") as stream:
                stream.seek(source.seek(start))
                stream.write(source.read(min(sizes[name], _REQUEST_BYTES)) or b"")

        parts = [
            (name, start) for name, size in sizes.items() for start in range(0, size or 1, _REQUEST_BYTES)
        ]
        fetched = ordered_map(fetch, parts, _REQUESTS)
        list(with_progress(fetched, f"fetching the parts of {self.location}", len(parts)))
        return copy


Tree = LocalTree | BucketTree


class _Ranges(io.RawIOBase):
    def __init__(self, folder: RemoteFolder, name: str, size: int) -> None:
        self._folder, self._name, self._size, self._position = folder, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._size, self._position + len(buffer))
        if start >= stop:
            return 0
        content = retry(lambda: self._folder.read_range(self._name, start, stop))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""


def _is_litter(name: str) -> bool:
    return name.casefold() in _LITTER or name.startswith("._")


def _walking_order(name: str) -> tuple[list[object], object]:
    *folders, file = name.split("/")
    return list(map(natural_order, folders)), natural_order(file)


def say_unused(names: Iterable[str], used: Container[str], why: str) -> None:
    say_left_out((name for name in names if name not in used), why)


def _say_hidden(names: list[str], location: str) -> None:
    say_left_out(names, f"hidden in {location} by a dot in front")


def say_left_out(names: Iterable[str], why: str) -> None:
    """The examples come from as many folders and extensions as possible."""
    if names := list(names):
        kinds = {(name.rpartition("/")[0], name.rpartition(".")[2]): name for name in reversed(names)}
        examples = dict.fromkeys([*reversed(kinds.values()), *names[:11]])
        files = "files" if names[1:] else "file"
        log.warning("left out %d %s, %s: %s", len(names), files, why, summarise(examples))
