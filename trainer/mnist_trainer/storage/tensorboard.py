"""The history once more, as TensorBoard event files.

The few protobuf fields are encoded here, and the tests read them back with TensorBoard itself.
tensorboardX would import torch and boto3, and TensorBoard's own writer would bring gRPC into the image.
"""

import re
import struct

from mnist_api.names import EVENTS_FOLDER
from mnist_trainer.storage.folder import Folder
from mnist_trainer.storage.segments import Segments
from mnist_trainer.storage.starts import START_PATTERN, Start

EVENTS_NAME = re.compile(rf"{EVENTS_FOLDER}/events\.out\.tfevents\.{START_PATTERN}\.\d+")
# Field numbers of Event, in TensorBoard's compat/proto/event.proto.
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_SESSION_START = b"\x08\x01"  # SessionLog(status=START)


class EventWriter:
    def __init__(self, folder: Folder, start: Start, *, first_step: int, time: float) -> None:
        self._records = Segments(
            folder,
            # TensorBoard reads the files in the order of their names, which must be that of the starts.
            lambda number: f"{EVENTS_FOLDER}/events.out.tfevents.{start.name}.{number:06d}",
            header=_event(time, 0, _field(_FILE_VERSION, b"brain.Event:2")),
        )
        # Makes TensorBoard forget what earlier starts wrote from this step on.
        self._records.append(_event(time, first_step, _field(_SESSION_LOG, _SESSION_START)))
        self._step = first_step
        self._tags_of_step: set[str] = set()

    def append(self, step: int, time: float, scalars: dict[str, float | None]) -> None:
        if step != self._step:
            self._step, self._tags_of_step = step, set()
        summary = b""
        for tag, value in scalars.items():
            # An evaluation may repeat the row of its step.
            if value is not None and tag not in self._tags_of_step:
                self._tags_of_step.add(tag)
                summary += _field(1, _field(1, tag.encode()) + b"\x15" + _float32(value))
        self._records.append(_event(time, step, _field(_SUMMARY, summary)))

    def flush(self) -> None:
        self._records.flush()


def _event(time: float, step: int, what: bytes) -> bytes:
    """An Event in a TFRecord frame."""
    content = b"\x09" + struct.pack("<d", time) + b"\x10" + _varint(step) + what
    length = struct.pack("<Q", len(content))
    return b"".join(part + struct.pack("<I", _masked_crc32c(part)) for part in (length, content))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", value * float("inf"))


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc32c(content: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
