"""What is about to be deleted, so that it can be looked at first."""

from collections.abc import Callable
from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_api.fields import flatten
from mnist_client.kube.runs import RunResource
from mnist_client.submit.origin import ORIGIN_FIELDS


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


def others_than(runs: list[RunResource], everyone: list[RunResource]) -> list[RunResource]:
    """Refuses a list that is out of date, as it would hit a namesake."""
    uids, present = {run.uid for run in runs}, {run.uid for run in everyone}
    if gone := [run.name for run in runs if run.uid not in present]:
        raise MnistError(f"the run {gone[0]} has been deleted meanwhile, so nothing was now: list them again")
    return [run for run in everyone if run.uid not in uids]


def require_unneeded(runs: list[RunResource], others: list[RunResource]) -> None:
    for other in (each for each in others if not each.status.finished):
        origins = [str(flatten(other.spec).get(each)).rstrip("/") for each in ORIGIN_FIELDS]
        for run in runs:
            if run.status.storage and any(each.endswith(run.status.storage.folder) for each in origins):
                raise MnistError(
                    f"{other.name} starts from the files of {run.name}: let it end, or delete it too"
                )
