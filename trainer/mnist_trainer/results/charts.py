"""The geometry of a line chart. The template draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 56, 344, 10, 190
_MOST_POINTS, _MOST_DOTS = 200, 40
_LARGEST = 1e300  # beyond it, sums overflow


@dataclass(frozen=True, kw_only=True)
class Line:
    name: str
    points: list[Point]
    dotted: bool


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def make_chart(
    title: str, series: dict[str, list[Point]], *, steps: int, shares: bool = False
) -> Chart | None:
    """`shares` lie between 0 and 1, and their axis fits the values. Any other includes 0."""
    drawable = {name: [each for each in points if abs(each[1]) < _LARGEST] for name, points in series.items()}
    series = {name: _averaged(points) for name, points in drawable.items() if points}
    if not (values := [y for points in series.values() for _, y in points]):
        return None
    low, high = min(0, *values), max(0, *values)
    if shares:
        low, high = max(0, min(values) - 0.002), min(1, max(values) + 0.002)
    gap = _round_gap((high - low) / 5 or 1)
    lowest = math.floor(low / gap)
    highest = max(lowest + 1, math.ceil(high / gap - 1e-9))
    y_ticks = [count * gap for count in range(lowest, highest + 1)]
    x_ticks = range(0, steps + 1, max(1, int(_round_gap(steps / 5))))
    to_x, to_y = _axis(0, steps, LEFT, RIGHT), _axis(y_ticks[0], y_ticks[-1], BOTTOM, TOP)
    return Chart(
        title=title,
        lines=[
            Line(name=name, points=[(to_x(x), to_y(y)) for x, y in points], dotted=len(points) <= _MOST_DOTS)
            for name, points in series.items()
        ],
        x_ticks=[(to_x(tick), f"{tick:,}") for tick in x_ticks],
        y_ticks=[(to_y(tick), f"{100 * tick:.4g}%" if shares else f"{tick:.4g}") for tick in y_ticks],
    )


def _averaged(points: Sequence[Point]) -> list[Point]:
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _axis(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)
