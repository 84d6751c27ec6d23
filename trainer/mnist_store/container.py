"""The bytes of one checkpoint file. docs/storage.md has the layout."""

import hashlib
import json
import struct
from dataclasses import dataclass, field
from datetime import UTC, datetime

from mnist_api.model import Json

FORMAT = 1
# Every format keeps the magic, the version and the closing digest where they are. That is how a newer
# format, which is refused, is told from a flipped bit, which is skipped.
_MAGIC = b"MNISTCKP"
_PREAMBLE = struct.Struct(">8sII")
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Checkpoint:
    step: int
    header: Json
    payload: bytes
    time: datetime | None = None
    """When it was saved."""
    name: str = field(default="", compare=False)
    """The file that it was read from."""

    @property
    def stem(self) -> str:
        """What the names of the files beside it begin with."""
        return self.name.removesuffix(".ckpt")


class DamagedError(Exception):
    pass


class NewerFormatError(Exception):
    pass


def pack(checkpoint: Checkpoint) -> bytes:
    time = (checkpoint.time or datetime.now(UTC)).isoformat()
    text = json.dumps({"step": checkpoint.step, "time": time, "header": checkpoint.header}).encode()
    front = _PREAMBLE.pack(_MAGIC, FORMAT, len(text)) + text
    digest = hashlib.sha256(front)
    digest.update(checkpoint.payload)
    return b"".join((front, checkpoint.payload, digest.digest()))


def unpack(content: bytes) -> Checkpoint:
    if len(content) < _PREAMBLE.size + _DIGEST_BYTES or not content.startswith(_MAGIC):
        raise DamagedError("it is truncated, or not a checkpoint")
    body = memoryview(content)[:-_DIGEST_BYTES]
    if hashlib.sha256(body).digest() != content[-_DIGEST_BYTES:]:
        raise DamagedError("its checksum is wrong")
    _, version, length = _PREAMBLE.unpack_from(body)
    if version > FORMAT:
        raise NewerFormatError(f"has format {version}, and this trainer reads up to {FORMAT}")
    end = _PREAMBLE.size + length
    try:
        fields = json.loads(bytes(body[_PREAMBLE.size : end]))
        time = datetime.fromisoformat(fields["time"])
        return Checkpoint(fields["step"], fields["header"], bytes(body[end:]), time)
    except (ValueError, KeyError, TypeError):
        raise DamagedError("its header is malformed") from None
