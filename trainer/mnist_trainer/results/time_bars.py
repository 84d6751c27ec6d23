"""The geometry of the picture of where each rank's time goes. The template draws it."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mnist_api.findings import RankTime, who

WIDTH = 1000
_MOST_ROWS, _MOST_TICKS = 16, 16
_ROW, _ROWS_LEFT, _ROOM_FOR_A_SHARE, _NAME_LETTERS = 26, 190, 36, 26
_COLUMNS_LEFT, _COLUMNS_TOP, _COLUMN = 48, 20, 240


class Box(NamedTuple):
    part: str
    tip: str
    x: float
    y: float
    width: float
    height: float


class Label(NamedTuple):
    text: str
    x: float
    y: float
    anchor: str = "middle"
    style: str = ""


@dataclass(frozen=True)
class Bars:
    height: int
    boxes: list[Box]
    labels: list[Label]


def make_bars(times: Sequence[RankTime], named: Collection[int | None]) -> Bars:
    """A row for each of a few ranks, or a column for each of many. Those that are `named` are marked."""
    return _rows(times, named) if len(times) <= _MOST_ROWS else _columns(times, named)


def _stacked(times: RankTime) -> Iterator[tuple[str, str, float, float]]:
    """Each part that took time, with its tooltip, the share before it and its own."""
    total, before = sum(times.parts.values()), 0.0
    for part, seconds in times.parts.items():
        if seconds:
            share = seconds / total
            yield part, f"{who(times.rank, times.node)}: {part} {share:.0%}", before, share
            before += share


def _rows(times: Sequence[RankTime], named: Collection[int | None]) -> Bars:
    boxes, labels, length = [], [], WIDTH - _ROWS_LEFT
    for index, each in enumerate(times):
        top, name = index * _ROW, who(each.rank, each.node)
        name = name if len(name) <= _NAME_LETTERS else f"{name[:14]}…{name[15 - _NAME_LETTERS :]}"
        labels.append(Label(name, _ROWS_LEFT - 8, top + 15, "end", "named" if each.rank in named else ""))
        for part, tip, before, share in _stacked(each):
            left, width = _ROWS_LEFT + before * length, share * length
            boxes.append(Box(part, tip, left, top, width, _ROW - 4))
            if width >= _ROOM_FOR_A_SHARE:
                labels.append(Label(f"{share:.0%}", left + width / 2, top + 15, style="share"))
    return Bars(len(times) * _ROW, boxes, labels)


def _columns(times: Sequence[RankTime], named: Collection[int | None]) -> Bars:
    pitch, bottom = (WIDTH - 10 - _COLUMNS_LEFT) / len(times), _COLUMNS_TOP + _COLUMN
    width, tick_gap = pitch - 1 if pitch >= 6 else pitch, 2 ** math.ceil(math.log2(len(times) / _MOST_TICKS))
    boxes, labels = [], [Label("rank", (_COLUMNS_LEFT + WIDTH) / 2, bottom + 32)]
    for share in (0, 0.25, 0.5, 0.75, 1):
        labels.append(Label(f"{share:.0%}", _COLUMNS_LEFT - 8, bottom - share * _COLUMN + 4, "end"))
    for index, each in enumerate(times):
        left = _COLUMNS_LEFT + index * pitch
        for part, tip, before, share in _stacked(each):
            boxes.append(Box(part, tip, left, bottom - (before + share) * _COLUMN, width, share * _COLUMN))
        if index % tick_gap == 0:
            labels.append(Label(str(each.rank), left + width / 2, bottom + 16))
        if each.rank in named:
            labels.append(Label("▼", left + width / 2, _COLUMNS_TOP - 5, style="named"))
    return Bars(bottom + 38, boxes, labels)
