"""The run's curves: each start appends to its own files, and the reader joins them."""

import json
import logging
import math
import re
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from pydantic.alias_generators import to_camel

from mnist_api.model import Json
from mnist_api.names import HISTORY_FOLDER
from mnist_store.folder import Folder, StorageError
from mnist_store.segments import Segments
from mnist_store.starts import START_PATTERN, Start
from mnist_store.tensorboard import EventWriter

log = logging.getLogger(__name__)
FORMAT = 1
HISTORY_NAME = re.compile(rf"{HISTORY_FOLDER}/{START_PATTERN}\.(\d+)\.jsonl")


@dataclass(frozen=True, kw_only=True)
class HistoryRow:
    step: int
    epoch: int | None = None
    """A script's rows have only what it made known."""
    samples_seen: int | None = None
    time: float
    """Seconds since 1970."""
    loss: float | None
    """Read back as None if it was not finite, which JSON cannot say."""
    learning_rate: float | None = None
    test_loss: float | None = None
    accuracy: float | None = None
    macro_f1: float | None = None
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    validation_macro_f1: float | None = None
    metrics: dict[str, float] | None = None
    """The other numbers that a script logged."""

    def flat(self) -> dict[str, float]:
        """What is known and finite, with each logged number under its own name."""
        own = {name: getattr(self, name) for name in _KEYS if name != "metrics"}
        logged = {
            f"metrics.{name}" if name in ("step", "time") else name: value
            for name, value in (self.metrics or {}).items()
        }
        return _finite(own | logged)


_KEYS = {field.name: to_camel(field.name) for field in fields(HistoryRow)}


class HistoryWriter:
    def __init__(self, folder: Folder, start: Start, *, first_segment: int = 0) -> None:
        self._folder = folder
        self._start = start
        self._first_segment = first_segment
        self._lines = Segments(
            folder,
            lambda number: f"{HISTORY_FOLDER}/{start.name}.{number:06d}.jsonl",
            header=json.dumps({"formatVersion": FORMAT}).encode() + b"\n",
            first=first_segment,
        )
        self._events: EventWriter | None = None
        self._waiting: deque[HistoryRow] = deque()
        self._flushing = threading.Lock()

    def append(self, rows: Iterable[HistoryRow]) -> None:
        """Takes no lock, so training never waits for a flush."""
        self._waiting.extend(rows)

    def waiting(self) -> list[HistoryRow]:
        return list(self._waiting.copy())

    def flush(self) -> None:
        with self._flushing:
            for _ in range(len(self._waiting)):
                row = self._waiting.popleft()
                if not self._events:
                    self._events = EventWriter(
                        self._folder,
                        self._start,
                        first_step=row.step,
                        time=row.time,
                        first_segment=self._first_segment,
                    )
                self._events.append(row.step, row.time, _scalars(row))
                self._lines.append(_encode(row))
            self._lines.flush()
            if self._events:
                self._events.flush()


def read_history(folder: Folder) -> list[HistoryRow]:
    """One row for each recorded step, in order. Of a step that was done twice, the later start's."""
    by_start: dict[Start, dict[int, HistoryRow]] = {}
    for match in filter(None, map(HISTORY_NAME.fullmatch, folder.names(HISTORY_FOLDER))):
        for row in _decode(folder.read(match[0]) or b"", f"{folder.location}/{match[0]}"):
            by_start.setdefault(Start.of(match), {})[row.step] = row
    joined: dict[int, HistoryRow] = {}
    last = -1
    for _, rows in sorted(by_start.items()):
        first, last = min(rows), max(rows)
        joined = {step: row for step, row in joined.items() if not first <= step <= last} | rows
    # Beyond the newest start's last row lie only steps that were lost, and are yet to be done again.
    return [joined[step] for step in sorted(joined) if step <= last]


def _scalars(row: HistoryRow) -> dict[str, float | None]:
    return {
        "train/loss": row.loss,
        "train/learning_rate": row.learning_rate,
        "train/epoch": row.epoch,
        "test/loss": row.test_loss,
        "test/accuracy": row.accuracy,
        "test/macro_f1": row.macro_f1,
        "validation/loss": row.validation_loss,
        "validation/accuracy": row.validation_accuracy,
        "validation/macro_f1": row.validation_macro_f1,
        **(row.metrics or {}),
    }


def _encode(row: HistoryRow) -> bytes:
    finite: Json = _finite({key: getattr(row, name) for name, key in _KEYS.items() if name != "metrics"})
    if metrics := _finite(row.metrics or {}):
        finite["metrics"] = metrics
    return json.dumps(finite, separators=(",", ":")).encode() + b"\n"


def _finite(values: Mapping[str, float | None]) -> Json:
    return {key: value for key, value in values.items() if value is not None and math.isfinite(value)}


def _decode(content: bytes, where: str) -> list[HistoryRow]:
    rows, damaged = [], 0
    # What follows the last newline is nothing, or a line that a crash has torn.
    for line in content.split(b"\n")[:-1]:
        try:
            record = json.loads(line)
            if record.get("formatVersion", FORMAT) > FORMAT:
                raise StorageError(f"{where} has a newer format: use the trainer that wrote it", lasting=True)
            if "formatVersion" not in record:
                record["step"] = int(record["step"])
                rows.append(HistoryRow(**{name: record.get(key) for name, key in _KEYS.items()}))
        except (ValueError, KeyError, TypeError, AttributeError):
            damaged += 1
    if damaged:
        log.warning("Skipping %d damaged lines of %s", damaged, where)
    return rows
