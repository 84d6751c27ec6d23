"""What the ranks of one trial have noted, and where two trials first differ."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mnist_api.model import Json
from mnist_runtime.differences import Difference, find_difference, first_of, tolerance

MISSING = "the missing"


@dataclass
class Trace:
    notes: dict[tuple[int, int, int], Json] = field(default_factory=dict)
    """By the start, which counts the kills, by the step and by the rank."""
    setup: Json | None = None
    epoch_ends: list[int] = field(default_factory=list)
    kills: list[int] = field(default_factory=list)
    """The step after which each came."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        trace = cls()
        for file in folder.glob("*.jsonl"):
            for line in file.read_text().splitlines(keepends=True):
                if line.endswith("\n"):  # else a kill has cut it
                    trace._add(int(file.stem), json.loads(line))
        return trace

    def _add(self, rank: int, entry: Json) -> None:
        if "setup" in entry.get("note", ()):
            self.setup = entry["note"]["setup"]
        elif "note" in entry:
            self.notes.setdefault((entry["start"], entry["step"], rank), {}).update(entry["note"])
        elif rank == 0 and "epoch_end" in entry:
            self.epoch_ends.append(entry["epoch_end"])
        elif rank == 0 and "killed" in entry:
            self.kills.append(entry["killed"])

    @property
    def steps(self) -> int:
        return max((step for (_, step, _), note in self.notes.items() if "weights" in note), default=0)

    @property
    def has_weights(self) -> bool:
        return any(any(note.get("moved", {}).values()) for note in self.notes.values())


def first_difference(calm: Trace, other: Trace) -> tuple[int, Difference] | None:
    """With the number of kills that had come before it."""
    tolerated = tolerance(calm.setup, other.setup) if calm.setup and other.setup else 0
    steps: dict[tuple[int, int], list[Difference]] = {}
    for (start, step, rank), note in other.notes.items():
        if (first := calm.notes.get((0, step, rank))) is None:
            found: Difference | None = Difference(step, 0, rank, "the additional", False)
        else:
            found = find_difference(first, note, step=step, rank=rank, tolerated=tolerated)
        if found:
            steps.setdefault((start, step), []).append(found)
    if steps and (difference := first_of(steps[min(steps)])):
        return min(steps)[0], difference
    missing = Difference(other.steps + 1, 0, 0, MISSING, False)
    return (len(other.kills), missing) if other.steps < calm.steps else None
