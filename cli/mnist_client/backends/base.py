"""What the client needs from the place where runs train: a cluster, or this machine."""

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Protocol, Self

from mnist_api.model import Json
from mnist_api.why import Why
from mnist_client.check.assessment import PoolReport
from mnist_client.check.request import Check
from mnist_client.delete.deletion import Deletion
from mnist_client.fetch.copy import FetchRequest
from mnist_client.kube.runs import RunResource
from mnist_client.logs import LogLine
from mnist_client.submit.draft import Draft, Target


class Backend(Target, Protocol):
    def select(self, selector: str) -> list[RunResource]: ...

    def changes(
        self, runs: list[RunResource], outage: float, check: Callable[[], None]
    ) -> Generator[list[RunResource]]:
        """Those that are left, now and after every change. `check` is called about once a second."""

    def for_draft(self, draft: Draft) -> Self:
        """The one for the namespace that the draft's manifest names."""

    def start(self, draft: Draft) -> list[RunResource]: ...

    def preview(self, draft: Draft, *, on_server: bool) -> list[Json]: ...

    def edit(self, run: RunResource, changes: Json) -> RunResource: ...

    def ask_storage(self, run: RunResource, verb: str) -> Any:
        """A command of mnist_store, about the run's folder."""

    def lines(
        self, run: RunResource, workers: tuple[int, ...], tail: int, follow: bool
    ) -> Iterator[LogLine]: ...

    def why(self, run: RunResource) -> Why: ...

    def fetch(self, request: FetchRequest, into: Path) -> None: ...

    def track(self, run: RunResource, status: str) -> str: ...

    def deletion(self, runs: list[RunResource], *, files: bool) -> Deletion: ...

    def unused(self, storage: Json | None) -> Deletion: ...

    def check(self, request: Check) -> PoolReport: ...

    def hint(self, *arguments: str) -> str: ...
