"""What is about to be deleted, so that it can be looked at first."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Item:
    kind: str
    """run, claim, folder, upload or configmap."""
    name: str
    note: str = ""
    """What it holds, or where it is."""


@dataclass(frozen=True)
class Deletion:
    items: list[Item]
    _carry_out: Callable[[], None]

    def delete(self) -> None:
        """Only what is among the `items`."""
        if self.items:
            self._carry_out()

    def __repr__(self) -> str:
        return "\n".join(f"{each.kind} {each.name}  {each.note}".rstrip() for each in self.items) or "nothing"
