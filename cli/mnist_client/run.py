"""One run, as a user of the client holds it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.ownership import walk
from mnist_api.result import Result
from mnist_api.status import Status
from mnist_api.why import Why
from mnist_client.backends.base import Backend
from mnist_client.fetch.copy import FetchRequest
from mnist_client.fetch.destination import staged
from mnist_client.kube.runs import RunResource
from mnist_client.logs import LogLine, NoLogError, last_lines
from mnist_client.submit.options import PathArgument, plain
from mnist_client.waiting import Waiting, wait_for


class RunFailedError(MnistError):
    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        self.status = status


class Run:
    def __init__(self, backend: Backend, training: RunResource) -> None:
        self.backend, self.name = backend, training.name
        self.last_seen = training
        """As it was at the last request. `last_seen.resource` is the whole MnistTraining."""

    def __repr__(self) -> str:
        return f"<Run {self.name}: {self.last_seen.status.phase or 'Submitted'}>"

    @property
    def spec(self) -> Json:
        return self.last_seen.spec

    @property
    def labels(self) -> dict[str, str]:
        return self.last_seen.labels

    @property
    def values(self) -> dict[str, Any]:
        """In a sweep, what it has for each thing that is varied."""
        return self.last_seen.swept

    @property
    def status(self) -> Status:
        """Asked for anew, until the run has ended."""
        return (self.last_seen if self.last_seen.status.finished else self._refresh()).status

    @property
    def result(self) -> Result | None:
        """None until the run has stored one."""
        return self.status.result

    def wait(self, timeout: float | None = None, *, check: bool = True, **how: Unpack[Waiting]) -> Self:
        """Until the run ends. With `check`, a failure raises."""
        left = wait_for(self.backend, [self.last_seen], timeout, **how)
        if not left:
            raise MnistError(f"the run {self.name} was deleted before its end")
        (self.last_seen,) = left
        if check and (status := self.last_seen.status).phase == "Failed":
            raise RunFailedError(f"{self.name} failed ({status.reason}): {status.message}", status)
        return self

    def why(self) -> Why:
        """Its findings with their remedies, where each rank's time goes, and what holds it up. Print it."""
        return self.backend.why(self._refresh())

    def history(self) -> list[dict[str, float]]:
        """A row for each step, for `pandas.DataFrame`. While the run trains it is about 10 s behind."""
        if (status := self.status).start_time is None:
            return []
        if status.storage is None:
            raise MnistError(
                f"{self.name} has no storage, so it keeps no history: submit it with --claim NAME"
            )
        return list(self.backend.ask_storage(self.last_seen, "history"))

    def logs(self, *, worker: int | None = None, tail: int | None = None) -> str:
        """The workers' output so far. Once the pods are gone, what they have stored."""
        workers, run = () if worker is None else (worker,), self._refresh()
        try:
            lines = list(self._lines(run, workers, -1 if tail is None else tail, False, or_stored=True))
        except NoLogError:
            if workers and workers[0] >= run.spec.get("workers", 1):
                raise
            lines = []
        return "".join(f"{line}\n" for line in lines)

    def lines(
        self, *, workers: Sequence[int] = (), tail: int = -1, follow: bool = False
    ) -> Iterator[LogLine]:
        """The pods' output, merged by time. With `follow` it goes on through restarts, until the run ends.

        Once the pods are gone, the lines that each worker has stored, which have no time.
        """
        run = self._refresh()
        is_at_rest = run.status.finished or run.status.phase == "Suspended"
        return self._lines(run, tuple(workers), tail, follow, or_stored=is_at_rest)

    def fetch(
        self, to: PathArgument | None = None, *, overwrite: bool = False, everything: bool = False
    ) -> Path:
        """Copies its files to `to`, or ./NAME. `everything` adds checkpoints, and needs no result."""
        self._refresh()
        return fetch(self.backend, FetchRequest(self.name, everything), to, overwrite=overwrite)[0]

    def suspend(self) -> Self:
        """It saves a checkpoint and frees its nodes."""
        return self._edit({"suspend": True})

    def resume(self) -> Self:
        return self._edit({"suspend": False})

    def scale(self, workers: int) -> Self:
        """It saves, and goes on with this many."""
        return self._edit({"workers": plain(workers)})

    def track(self) -> str:
        """Sends MLflow what it lacks of a run that has ended. Returns the run's page there."""
        run = self._refresh()
        if not run.spec.get("tracking"):
            raise MnistError(f"{self.name} has no tracker: set its spec.tracking.mlflow.uri, and try again")
        if not run.status.finished:
            raise MnistError(f"{self.name} has not ended, so its worker sends the rows: see status.tracking")
        return self.backend.track(run, "FINISHED" if run.status.phase == "Succeeded" else "FAILED")

    def delete(self, *, files: bool = False) -> None:
        """With `files`, also its folder in the storage, and the claim and code that only it uses."""
        self.backend.deletion([self._refresh()], files=files).delete()

    def _lines(
        self, run: RunResource, workers: tuple[int, ...], tail: int, follow: bool, *, or_stored: bool
    ) -> Iterator[LogLine]:
        try:
            yield from self.backend.lines(run, workers, tail, follow)
        except NoLogError:
            is_stored = or_stored and run.status.start_time and run.folder
            stored = self.backend.ask_storage(run, "logs") if is_stored else {}
            logs = {
                int(number): log for number, log in stored.items() if not workers or int(number) in workers
            }
            if not logs:
                raise
            for worker, log in logs.items():
                yield from (LogLine("", 0, worker, text) for text in last_lines(log.splitlines(), tail))

    def _edit(self, changes: Json) -> Self:
        self.last_seen = self.backend.edit(self._refresh(), changes)
        return self

    def _refresh(self) -> RunResource:
        if (now := self.backend.get(self.name)).uid != self.last_seen.uid:
            raise MnistError(f"the run {self.name} was deleted, and another has its name: get that one")
        self.last_seen = now
        return now


def fetch(
    backend: Backend, request: FetchRequest, to: PathArgument | None, *, overwrite: bool
) -> tuple[Path, list[str]]:
    """Returns the folder, and the files that have come."""
    target = Path(request.name if to is None else to).expanduser()
    with staged(target, overwrite=overwrite) as aside:
        backend.fetch(request, aside)
        files = [name for name, entry in walk(aside) if not entry.is_dir(follow_symlinks=False)]
    return target, sorted(files)
