"""Turns what ranks log into the last values and the history. A name's lowest rank speaks for it."""

import functools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace

from mnist_api.model import Json
from mnist_api.worker import one_line
from mnist_runtime.logged import COLUMNS, MOST_NAMES, Entry
from mnist_store import HistoryRow

_NAME_BYTES = 64
_OPEN_SECONDS = 2.0  # for the other ranks' values of the same step
_ROWS_AT_FULL_RATE = 20_000


@functools.lru_cache
def _plain_name(name: str) -> str:
    return one_line(name).encode()[:_NAME_BYTES].decode(errors="ignore") or "unnamed"


@dataclass
class _Row:
    step: int
    epoch: int
    when: float
    learning_rate: float | None
    opened: float = field(default_factory=time.monotonic)
    values: dict[str, float] = field(default_factory=dict)


class LoggedValues:
    def __init__(self, append: Callable[[list[HistoryRow]], None]) -> None:
        self._append = append
        self._lock = threading.Lock()
        self._speakers: dict[str, int] = {}
        self._last: dict[str, float] = {}
        self._open: dict[int, _Row] = {}
        self._written: _Row | None = None
        self.by_rank: dict[int, dict[str, float]] = {}
        """The last values of each rank."""

    @property
    def last(self) -> dict[str, float]:
        with self._lock:
            return dict(self._last)

    def state(self) -> Json:
        """For a checkpoint. With the newest row, to which the next start may add an evaluation."""
        with self._lock:
            row = self._open[max(self._open)] if self._open else self._written
            return {"last": dict(self._last), "row": row and asdict(row)}

    def resume(self, state: Json) -> None:
        self._last, self._written = state["last"], state["row"] and _Row(**state["row"])

    def add(self, rank: int, entries: Iterable[Entry]) -> list[Entry]:
        """Returns the last entry of each name, which is all that worker 0 needs of another worker."""
        with self._lock:
            of_rank, newest = dict(self.by_rank.get(rank, {})), dict[str, Entry]()
            for step, epoch, when, learning_rate, stated in entries:
                values = {_plain_name(name): value for name, value in stated.items()}
                for name, value in values.items():
                    if name in of_rank or len(of_rank) < MOST_NAMES + len(COLUMNS):
                        of_rank[name], newest[name] = value, (step, epoch, when, learning_rate, {name: value})
                if own := {name: value for name, value in values.items() if self._speaks(rank, name)}:
                    self._last |= own
                    self._row(_Row(step, epoch, when, learning_rate)).values.update(own)
            self.by_rank[rank] = of_rank
        return list(newest.values())

    def write(self, *, everything: bool = False) -> None:
        with self._lock:
            for key, row in sorted(self._open.items()):
                if not everything and time.monotonic() - row.opened < _OPEN_SECONDS:
                    return
                self._written = self._open.pop(key)
                self._append([_as_history(row)])

    def _speaks(self, rank: int, name: str) -> bool:
        if name not in self._last and name not in COLUMNS and len(self._last.keys() - COLUMNS) >= MOST_NAMES:
            return False
        self._last.setdefault(name, float("nan"))
        self._speakers[name] = min(rank, self._speakers.get(name, rank))
        return self._speakers[name] == rank

    def _row(self, new: _Row) -> _Row:
        """Steps must not go back, so a late value joins the last row written, which is written again."""
        if (last := self._written) and _slot(new.step) <= _slot(last.step):
            new = _Row(last.step, last.epoch, last.when, last.learning_rate, values=dict(last.values))
        row = self._open.setdefault(_slot(new.step), new)
        if new.step > row.step:
            row = self._open[_slot(new.step)] = replace(new, opened=row.opened, values=row.values)
        return row


def _slot(step: int) -> int:
    """Steps that share a row. Each doubling of a long run adds the same number of rows."""
    stride = 1 << (step // _ROWS_AT_FULL_RATE).bit_length()
    return -(-step // stride) * stride


def _as_history(row: _Row) -> HistoryRow:
    return HistoryRow(
        step=row.step,
        epoch=row.epoch or None,
        time=row.when,
        learning_rate=row.learning_rate,
        loss=row.values.get("loss"),
        accuracy=row.values.get("accuracy"),
        metrics={name: value for name, value in row.values.items() if name not in COLUMNS} or None,
    )
