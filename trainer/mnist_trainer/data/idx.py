"""IDX files whose names, shapes and checksums are known, and MNIST's four."""

import gzip
import hashlib
import io
import math
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 0x08


class IdxError(Exception):
    """Says what is wrong with a file, as the rest of a sentence that begins with its name."""


@dataclass(frozen=True)
class IdxFile:
    name: str
    shape: tuple[int, ...]
    sha256: str
    """Of the decompressed bytes: gzip streams of the same data differ between copies."""

    @property
    def header(self) -> bytes:
        return struct.pack(f">HBB{len(self.shape)}I", 0, _UNSIGNED_BYTE, len(self.shape), *self.shape)

    @property
    def size(self) -> int:
        return len(self.header) + math.prod(self.shape)

    def decode(self, stream: io.BufferedReader | io.BytesIO) -> Bytes:
        """The verified, writable array in a plain or gzipped stream."""
        gzipped = stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        stream.seek(0)
        source = gzip.GzipFile(fileobj=stream) if gzipped else stream
        content = np.empty(self.size, np.uint8)
        try:
            count = source.readinto(content.data)
            surplus = source.read(1)
        except EOFError:
            raise IdxError("is truncated (its gzip stream ends early)") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise IdxError(f"has a wrong checksum or is not valid gzip ({error})") from None
        if count < self.size:
            raise IdxError(f"is truncated ({count} of {self.size} bytes)")
        if surplus or hashlib.sha256(content.data).hexdigest() != self.sha256:
            raise IdxError(f"has a wrong checksum (the original's SHA-256 is {self.sha256[:12]}…)")
        return content[len(self.header) :].reshape(self.shape)

    def encode(self, array: Bytes) -> bytes:
        return self.header + array.tobytes()


def four_files(*checksums: str) -> tuple[IdxFile, ...]:
    """Of a data set that is laid out as MNIST is, given their SHA-256 in this order."""
    shapes = {
        "train-images-idx3-ubyte": (60_000, 28, 28),
        "train-labels-idx1-ubyte": (60_000,),
        "t10k-images-idx3-ubyte": (10_000, 28, 28),
        "t10k-labels-idx1-ubyte": (10_000,),
    }
    return tuple(map(IdxFile, shapes, shapes.values(), checksums))


FILES = four_files(
    "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
)
