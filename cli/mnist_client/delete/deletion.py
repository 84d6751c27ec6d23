"""What is about to be deleted, so that it can be looked at first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_client.kube.objects import KubeObject
from mnist_client.kube.runs import RunResource, origins
from mnist_client.messages import count, tell


@dataclass(frozen=True)
class Item:
    kind: str
    """run, claim, folder, upload or configmap."""
    name: str
    note: str = ""
    """What it holds, or where it is."""
    size: str = ""
    """A claim's."""
    created: str = ""
    """The time of a claim's or a ConfigMap's creation."""


def claim_item(claim: KubeObject, note: str) -> Item:
    return Item("claim", claim.name, note, claim.spec["resources"]["requests"]["storage"], claim.created)


@dataclass(frozen=True)
class Deletion:
    items: list[Item]
    _carry_out: Callable[[], None]
    kept: Sequence[Item] = ()
    """The claims of runs that have ended, which go only with those runs."""

    def delete(self) -> None:
        """Only what is among the `items`."""
        if self.items:
            self._carry_out()

    def __repr__(self) -> str:
        return "\n".join(f"{each.kind} {each.name}  {each.note}".rstrip() for each in self.items) or "nothing"


def tell_of_kept(files: list[str] | None) -> None:
    if files:
        tell(f"Keeping {count(len(files), 'file')} that no run wrote: {', '.join(files[:5])}")


def remaining_runs(runs: list[RunResource], everyone: list[RunResource], *, files: bool) -> list[RunResource]:
    """Those that stay when `runs` are deleted.

    Refuses a list that is out of date, as it would hit a namesake, and `files` that another run needs.
    """
    uids, present = {run.uid for run in runs}, {run.uid for run in everyone}
    if gone := [run.name for run in runs if run.uid not in present]:
        raise MnistError(f"the run {gone[0]} has been deleted meanwhile, so nothing was now: list them again")
    others = [run for run in everyone if run.uid not in uids]
    for other in (each for each in others if files and not each.status.finished):
        needed = [origin.rstrip("/") for origin in origins(other.spec).values()]
        for run in runs:
            if run.folder and any(origin.endswith(run.folder) for origin in needed):
                raise MnistError(
                    f"{other.name} starts from the files of {run.name}: let it end, or delete it too"
                )
    return others
