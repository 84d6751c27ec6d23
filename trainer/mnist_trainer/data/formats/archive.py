"""Unpacks the plain files of a zip or tar archive, once its list of contents is within the limit."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import IO

from mnist_trainer.data.dataset import Limit, invalid_data
from mnist_trainer.data.formats.streams import refusing_damage

_ENTRY_BYTES = 512  # so that the limit also bounds the number of files


def unpack_zip(path: Path, target: Path, limit: Limit) -> None:
    with refusing_damage(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        _spend((member.file_size for member in members), path, limit)  # zipfile reads no more than this
        for member in members:
            try:
                source = archive.open(member)
            except (RuntimeError, NotImplementedError) as error:
                raise invalid_data(f"{path} cannot be unpacked ({error}): unpack it yourself") from None
            with source:
                _write(source, member.filename, target, path)


def unpack_tar(path: Path, target: Path, limit: Limit) -> None:
    with refusing_damage(path), tarfile.open(path) as archive:
        _spend((member.size for member in archive), path, limit)
        for member in archive:
            if member.issym() or member.islnk():
                raise invalid_data(
                    f"{path} holds the link {member.name}: pack it with tar -h --hard-dereference"
                )
            if member.isfile() and (source := archive.extractfile(member)):
                _write(source, member.name, target, path)


def _spend(sizes: Iterable[int], path: Path, limit: Limit) -> None:
    for size in sizes:
        limit.spend(max(size, _ENTRY_BYTES), path)


def _write(source: IO[bytes], name: str, target: Path, archive: Path) -> None:
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts  # Windows tools write backslashes
    if ".." in parts or not parts:
        raise invalid_data(f"{archive} holds {name}, which leads out of it: pack it from inside its folder")
    file = target.joinpath(*parts)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        shutil.copyfileobj(source, stream)
