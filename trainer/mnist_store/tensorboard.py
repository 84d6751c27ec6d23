"""The history once more, as TensorBoard event files.

The messages are TensorBoard's own. Its writers are not used: they own a file, and import numpy.
"""

import struct
from typing import Any

import google_crc32c

from mnist_api.names import EVENTS_FOLDER
from mnist_store.folder import Folder
from mnist_store.segments import Segments
from mnist_store.starts import Start


def load_messages() -> Any:
    """Only when needed, as it takes a tenth of a second."""
    from tensorboard.compat.proto.event_pb2 import Event

    return Event


class EventWriter:
    def __init__(
        self, folder: Folder, start: Start, *, first_step: int, time: float, first_segment: int = 0
    ) -> None:
        self._event = event = load_messages()
        self._records = Segments(
            folder,
            # TensorBoard reads the files in the order of their names, which must be that of the starts.
            lambda number: f"{EVENTS_FOLDER}/events.out.tfevents.{start.name}.{number:06d}",
            header=_record(event(wall_time=time, file_version="brain.Event:2")),
            first=first_segment,
        )
        # Makes TensorBoard forget what earlier starts wrote from this step on.
        self._records.append(_record(event(wall_time=time, step=first_step, session_log={"status": "START"})))
        self._step = first_step
        self._tags_of_step: set[str] = set()

    def append(self, step: int, time: float, scalars: dict[str, float | None]) -> None:
        if step != self._step:
            self._step, self._tags_of_step = step, set()
        event = self._event(wall_time=time, step=step)
        for tag, value in scalars.items():
            # An evaluation may repeat the row of its step.
            if value is not None and tag not in self._tags_of_step:
                self._tags_of_step.add(tag)
                event.summary.value.add(tag=tag, simple_value=value)
        self._records.append(_record(event))

    def flush(self) -> None:
        self._records.flush()


def _record(event: Any) -> bytes:
    """A TFRecord: the length and the content, each with its checksum."""
    content = event.SerializeToString()
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(content)), content))


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
