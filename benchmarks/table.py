"""One row for each target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Self

REPEATS = 3  # of what takes minutes


@dataclass(frozen=True, kw_only=True)
class Row:
    what: str
    value: float
    unit: str = "×"  # noqa: RUF001
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""
    """The figures behind the value."""
    repeats: Sequence[float] = ()

    @classmethod
    def of_repeats(cls, values: Iterable[float], **fields: Any) -> Self:
        return cls(value=median(repeats := list(values)), repeats=repeats, **fields)

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g} {self.unit}"
        return "" if self.at_most is None else f"≤ {self.at_most:g} {self.unit}"

    def meets_target(self, value: float) -> bool:
        return (self.at_least is None or value >= self.at_least) and (
            self.at_most is None or value <= self.at_most
        )

    def __str__(self) -> str:
        value = f"{self.value:.4g} {self.unit}"
        measured = value if self.meets_target(self.value) else f"**{value}, missed**"
        if len(set(map(self.meets_target, self.repeats))) > 1:
            measured += " (close)"
        spread = (
            f"{len(self.repeats)} repeats: {min(self.repeats):.4g} to {max(self.repeats):.4g}"
            if self.repeats
            else ""
        )
        return (
            f"| {self.what} | {self.target} | {measured} | {'; '.join(filter(None, [spread, self.detail]))} |"
        )


def print_table(title: str, rows: Iterable[Row]) -> None:
    print(f"\n### {title}\n| what | target | measured | from |\n| --- | --- | --- | --- |", flush=True)
    for row in rows:
        print(row, flush=True)
