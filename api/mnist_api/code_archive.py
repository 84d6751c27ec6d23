"""Reads the archive of a project folder without trusting it, in a pod and in the client."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from mnist_api.code import ARCHIVE_ENTRIES, UNPACKED_BYTES
from mnist_api.failure import invalid_config

SMALLER = "leave data and results out of the project, or build them into an image"
_LONGEST_READ = 1 << 20


class _Bounded(gzip.GzipFile):
    """tarfile reads a long name or an extended header whole, however long it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LONGEST_READ or self.tell() > 2 * UNPACKED_BYTES:
            raise tarfile.ReadError("a header is too long")
        return super().read(size)


def members(archive: bytes) -> Iterator[tuple[PurePosixPath, int, IO[bytes] | None]]:
    """Yields each name with its mode and its content, which is None for a folder. Read that in pieces."""
    size = 0
    try:
        with _Bounded(fileobj=io.BytesIO(archive)) as plain, tarfile.TarFile(fileobj=plain) as tar:
            for count, member in enumerate(tar, 1):
                name, size = PurePosixPath(member.name), size + member.size
                if name.is_absolute() or ".." in name.parts or "\0" in member.name:
                    raise invalid_config(
                        f"the code archive has a path outside itself ({member.name[:200]!r}): "
                        "pack it from inside the project's folder"
                    )
                if not (member.isfile() or member.isdir()) or member.size < 0:
                    raise invalid_config(
                        f"the code archive holds a link or a device ({member.name[:200]!r}): "
                        "pack the file itself, as tar --dereference --hard-dereference does"
                    )
                if size > UNPACKED_BYTES or count > ARCHIVE_ENTRIES:
                    raise invalid_config(
                        f"the code archive holds more than {UNPACKED_BYTES >> 30} GiB or "
                        f"{ARCHIVE_ENTRIES:,} files: {SMALLER}"
                    )
                yield name, member.mode, tar.extractfile(member)
            while plain.read(_LONGEST_READ):  # to gzip's checksum
                pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, RecursionError) as error:
        raise invalid_config(f"the code is not a whole .tar.gz ({error}): pack it again") from None
