"""What the client needs from the place where runs train: a cluster, or this machine."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from mnist_api.model import Json
from mnist_client.check.request import Check
from mnist_client.check.verdict import Verdict
from mnist_client.cluster.run_log import Line
from mnist_client.deletion import Deletion
from mnist_client.submit.dataset import Dataset
from mnist_client.submit.draft import Draft
from mnist_client.trainings import Training


@dataclass(frozen=True, kw_only=True)
class Fetch:
    name: str
    everything: bool
    storage: Json | None
    folder: str | None
    image: str | None
    timeout: float


class Backend(Protocol):
    needs_code: bool
    """Whether a script finds only the files that are sent with it."""

    def find(self, name: str) -> Training | None: ...

    def get(self, name: str) -> Training: ...

    def select(self, selector: str) -> list[Training]: ...

    def changes(
        self, runs: list[Training], outage: float, check: Callable[[], None]
    ) -> Generator[list[Training]]:
        """Those that are left, now and after every change. `check` is called about once a second."""

    def locate_files(self, flags: Json) -> list[Dataset]:
        """Rewrites the flags that name files to where the run will find them. Returns what to upload."""

    def of(self, draft: Draft) -> Self:
        """The one for the namespace that the draft's manifest names."""

    def start(self, draft: Draft) -> list[Training]: ...

    def preview(self, draft: Draft, *, on_server: bool) -> list[Json]: ...

    def edit(self, run: Training, changes: Json) -> Training: ...

    def ask_storage(self, run: Training, verb: str) -> Any:
        """A command of mnist_store, about the run's folder."""

    def lines(self, run: Training, workers: tuple[int, ...], tail: int, follow: bool) -> Iterator[Line]: ...

    def fetch(self, request: Fetch, into: Path) -> None: ...

    def track(self, run: Training, status: str) -> str: ...

    def removal(self, runs: list[Training], *, files: bool) -> Deletion: ...

    def unused(self, storage: Json | None) -> Deletion: ...

    def check(self, request: Check) -> Verdict: ...

    def hint(self, *arguments: str) -> str: ...
