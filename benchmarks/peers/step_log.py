"""What recovering_script.py logs, and the figures that follow from it."""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

RANKS = 2


class Step(NamedTuple):
    rank: int
    pid: int
    number: int
    began: float
    ended: float
    ranks: int
    """How many gave it a batch."""
    checksum: int | None
    """Of the weights after it."""


def read_steps(log: Path, rank: int) -> list[Step]:
    whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [Step(*json.loads(line)) for line in whole_lines if line.startswith(f"[{rank},")]


def usual_seconds(steps: Sequence[Step]) -> float:
    return median(later.ended - earlier.ended for earlier, later in pairwise(steps))


def mean_seconds(steps: Sequence[Step]) -> float:
    return (steps[-1].ended - steps[0].ended) / (len(steps) - 1)


def goodput(steps: Sequence[Step], step_seconds: float) -> float:
    """The time that the steps it got further are worth, as a percentage of the time taken.

    A step that was repeated counts once, and one that had the batch of only one rank counts half.
    """
    first, last = steps[0], steps[-1]
    kept = {step.number: step.ranks / RANKS for step in steps if first.number < step.number <= last.number}
    return 100 * sum(kept.values()) * step_seconds / (last.ended - first.ended)


def seconds_to_next_step(steps: Sequence[Step], kill: float) -> float:
    """To the end of the first that began after it, as a rank may still finish the one that it was in."""
    return next(step.ended for step in steps if step.began > kill) - kill


def same_weights(steps: Sequence[Step], undisturbed: Sequence[Step]) -> dict[int, bool]:
    """By the number of each step that has a checksum."""
    expected = {step.number: step.checksum for step in undisturbed}
    return {
        step.number: step.checksum == expected[step.number] for step in steps if step.checksum is not None
    }
