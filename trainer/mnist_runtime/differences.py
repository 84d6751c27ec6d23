"""Compares what a rank noted of a step with what it noted of the same step before."""

import math
from typing import NamedTuple

from mnist_runtime.link import Json

_ON_ANOTHER_MACHINE = 0.05  # of what the step changed
_OF_A_BATCH = 1e-5


class Difference(NamedTuple):
    """The least is the first."""

    step: int
    order: int
    """Within the step."""
    rank: int
    what: str
    is_rounding: bool

    def __str__(self) -> str:
        return f"{self.what} step {self.step} on rank {self.rank}"


def tolerance(first: Json, again: Json) -> float:
    """The share of a step's change that rounding explains, given the two setups."""
    if first["machine"] != again["machine"]:
        return _ON_ANOTHER_MACHINE
    return float(max(first["rounding"], again["rounding"]))


def find_difference(first: Json, again: Json, *, step: int, rank: int, tolerated: float) -> Difference | None:
    """The first real one, else the first that is rounding. What only one of the notes has is not compared."""
    found: list[Difference] = []
    if "batch" in first and "batch" in again and first["batch"] != again["batch"]:
        one, other = first["batch_sums"], again["batch_sums"]
        is_close = 0 < math.dist(one, other) <= min(tolerated, _OF_A_BATCH) * math.hypot(*one)
        found.append(Difference(step, 0, rank, "the batch of", is_close))
    for name in sorted(first.get("logged", {}).keys() & again.get("logged", {}).keys(), reverse=True):
        one, other = first["logged"][name], again["logged"][name]
        if repr(one) != repr(other):  # which takes NaN for itself
            is_close = math.isclose(one, other, rel_tol=tolerated)
            found.append(Difference(step, 1, rank, f"the {name} of", is_close))
    for name in sorted(first.get("weights", {}).keys() & again.get("weights", {}).keys()):
        if distance := math.dist(first["weights"][name], again["weights"][name]):
            is_close = distance <= tolerated * first["moved"][name]
            found.append(Difference(step, 2, rank, f"the weights of {name[:100]} after", is_close))
    return first_of(found)


def first_of(differences: list[Difference]) -> Difference | None:
    """Of one step. One that is real goes before one that is rounding."""
    return min(differences, key=lambda each: (each.is_rounding, each), default=None)
