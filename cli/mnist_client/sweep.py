"""Runs that were submitted together, one for each combination of some values."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, Unpack

from mnist_api.errors import MnistError
from mnist_api.manifest import is_name
from mnist_api.names import SWEEP_LABEL
from mnist_client import comparison
from mnist_client.backends.base import Backend
from mnist_client.kube.runs import RunResource
from mnist_client.messages import count, warn
from mnist_client.run import Run, RunFailedError
from mnist_client.waiting import Waiting, wait_for


class Sweep:
    def __init__(self, backend: Backend, name: str, trainings: list[RunResource]) -> None:
        self.backend, self.name = backend, name
        self.runs = [Run(backend, each) for each in trainings]

    def __repr__(self) -> str:
        return f"<Sweep {self.name}: {count(len(self), 'run')}>"

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __getitem__(self, number: int) -> Run:
        return self.runs[number]

    def __len__(self) -> int:
        return len(self.runs)

    def wait(self, timeout: float | None = None, *, check: bool = True, **how: Unpack[Waiting]) -> Self:
        """Until all have ended or are deleted. With `check`, a failure warns, and raises if all fail."""
        seen = [run.last_seen for run in self]
        left = wait_for(self.backend, seen, timeout, **how) if seen else []
        if not self._update(left):
            raise MnistError(f"the sweep {self.name} was deleted before its end")
        failed = [run for run in self if check and run.status.phase == "Failed"]
        if len(failed) == len(self):
            status = failed[0].status
            message = f"every run of {self.name} failed, the first ({status.reason}): {status.message}"
            raise RunFailedError(message, status)
        for run in failed:
            warn(f"{run.name} failed ({run.status.reason}): {run.status.message}")
        return self

    def results(self) -> list[dict[str, Any]]:
        """A row for each run, with its values and its result, for `pandas.DataFrame`."""
        return [entry.row(list(entry.swept)) for entry in self._entries()]

    def best(self, by: str = "validation_accuracy", *, highest: bool | None = None) -> Run:
        """Of the runs that have succeeded so far. `highest` is needed where the name does not tell."""
        entries = [entry for entry in self._entries() if entry.phase == "Succeeded"]
        if not entries:
            raise MnistError(f"no run of {self.name} has succeeded: wait for it, or see its runs' status")
        if all(value is None for value in comparison.values_of(entries, by)):
            fix = "submit with validation_fraction=0.1, or " if by.startswith("validation") else ""
            raise MnistError(f"no run of {self.name} has a {by}: {fix}choose another figure")
        if highest is None and comparison.is_high_good(by) is None:
            raise MnistError(
                f"it is not known whether a high {by} is good: pass highest=True or highest=False"
            )
        first = comparison.ranked(entries, by, highest=highest)[0]
        return next(run for run in self if run.name == first.name)

    def history(self) -> list[dict[str, Any]]:
        """The rows of all runs, each with its run's name under `run`, and its values."""
        self._refresh()
        with ThreadPoolExecutor(4) as pool:
            histories = zip(self, pool.map(Run.history, self), strict=True)
            return [run.values | row | {"run": run.name} for run, rows in histories for row in rows]

    def delete(self, *, files: bool = False) -> None:
        self._refresh()
        self.backend.deletion([run.last_seen for run in self], files=files).delete()

    def _entries(self) -> list[comparison.Entry]:
        self._refresh()
        return [comparison.of_run(run.last_seen) for run in self]

    def _refresh(self) -> None:
        self._update(members(self.backend, self.name))

    def _update(self, trainings: list[RunResource]) -> bool:
        """Gives the runs their newest versions. Runs that are gone leave the sweep."""
        newest = {each.uid: each for each in trainings}
        self.runs = [run for run in self if run.last_seen.uid in newest]
        for run in self:
            run.last_seen = newest[run.last_seen.uid]
        return bool(self.runs)


def runs_of(found: Run | Sweep) -> list[Run]:
    return found.runs if isinstance(found, Sweep) else [found]


def members(backend: Backend, name: str) -> list[RunResource]:
    """In the order of their numbers."""
    if len(name) > 63 or not is_name(name):
        return []
    return sorted(backend.select(f"{SWEEP_LABEL}={name}"), key=lambda run: (len(run.name), run.name))
