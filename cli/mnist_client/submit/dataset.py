"""Files of this machine that a run is to find in its storage: a data set, or pretrained weights."""

import hashlib
import json
import os
import tarfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Self

from mnist_api.errors import MnistError
from mnist_api.export import CHECKSUM_HEADER, UPLOADS_FOLDER
from mnist_client.messages import count, tell, warn

_PROGRESS_SECONDS = 5
_USUAL_HIDDEN = (".DS_Store", ".git", "._")


class File(NamedTuple):
    path: Path
    size: int
    sha256: str


@dataclass(frozen=True)
class Dataset:
    origin: Path
    files: dict[str, File]
    """By their names in the upload."""
    digest: str

    @classmethod
    def read(cls, origin: Path) -> Self:
        try:
            hidden: list[str] = []
            paths = dict(_walk(origin, hidden)) if origin.is_dir() else {origin.name: origin}
            if hidden:
                warn(f"leaving out {len(hidden)} hidden in {origin}, such as {', '.join(hidden[:10])}")
            total = sum(path.stat().st_size for path in paths.values())
            progress = TransferProgress(f"Reading {origin}", total)
            files = {}
            with ThreadPoolExecutor(4) as pool:
                for name, file in zip(paths, pool.map(_describe, paths.values()), strict=True):
                    files[name] = file
                    progress.add(file.size)
        except OSError as error:
            raise MnistError(
                f"{error.filename} cannot be read ({error.strerror}): mend or remove it"
            ) from None
        if not files:
            raise MnistError(f"{origin} holds no files: name the folder with the data")
        listing = json.dumps(sorted((name, file.sha256) for name, file in files.items()))
        return cls(origin, files, hashlib.sha256(listing.encode()).hexdigest()[:32])

    @property
    def path(self) -> str:
        """In the storage."""
        return f"{UPLOADS_FOLDER}/{self.digest}" + ("" if self.origin.is_dir() else f"/{self.origin.name}")

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def describe(self, names: Iterable[str]) -> str:
        sizes = [self.files[name].size for name in names]
        return f"{count(len(sizes), 'file')} ({sum(sizes) / 1e6:,.1f} MB) of {self.origin}"

    def pack(self, stream: IO[bytes], names: list[str]) -> None:
        progress = TransferProgress(f"Sending {self.origin}", sum(self.files[name].size for name in names))
        with tarfile.open(fileobj=stream, mode="w|", format=tarfile.PAX_FORMAT, bufsize=1 << 16) as archive:
            for name in names:
                file, member = self.files[name], tarfile.TarInfo(name)
                member.size, member.pax_headers = file.size, {CHECKSUM_HEADER: file.sha256}
                try:
                    with file.path.open("rb") as content:
                        archive.addfile(member, _Counted(content, progress))
                except BrokenPipeError:
                    raise
                except OSError as error:
                    raise MnistError(
                        f"{file.path} changed while it was sent ({error}): submit again"
                    ) from None


class TransferProgress:
    def __init__(self, doing: str, total: int) -> None:
        self._doing, self._total, self._done = doing, total, 0
        self._due = time.monotonic() + _PROGRESS_SECONDS

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            tell(f"{self._doing}: {self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB")


class _Counted(NamedTuple):
    content: IO[bytes]
    progress: TransferProgress

    def read(self, most: int = -1, /) -> bytes:
        self.progress.add(len(piece := self.content.read(most)))
        return piece


def _walk(root: Path, hidden: list[str]) -> Iterator[tuple[str, Path]]:
    """What the trainer would read there: it follows links too, and passes over what is hidden."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        above = {each.resolve() for each in (Path(parent), *Path(parent).absolute().parents)}
        dotted = sorted(name for name in (*folders, *names) if name.startswith("."))
        unusual = [name for name in dotted if not name.startswith(_USUAL_HIDDEN)]
        hidden += [Path(parent, name).relative_to(root).as_posix() for name in unusual]
        visible = sorted(name for name in folders if name[0] != ".")
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in above]
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
            yield path.relative_to(root).as_posix(), path


def _describe(path: Path) -> File:
    if not path.is_file():
        raise MnistError(f"{path} is no plain file: remove it")
    with path.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
        return File(path, content.tell(), digest)
