"""The client: all that `kubectl mnist` does."""

import builtins
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, Unpack

from mnist_api.errors import MnistError
from mnist_api.manifest import parse_spec
from mnist_api.model import Json
from mnist_api.names import SWEEP_LABEL
from mnist_client import comparison
from mnist_client.backends.base import Backend
from mnist_client.backends.cluster import ClusterBackend, connect
from mnist_client.check.assessment import PoolReport
from mnist_client.check.request import Check
from mnist_client.delete.deletion import Deletion
from mnist_client.fetch.copy import FetchRequest
from mnist_client.kube.runs import RunResource, name_taken
from mnist_client.run import Run, fetch
from mnist_client.storage_pod.pod import START_SECONDS
from mnist_client.submit.draft import Draft, draft
from mnist_client.submit.options import Options, PathArgument
from mnist_client.sweep import Sweep, members, runs_of

Grid = Mapping[str, Iterable[Any]]
Named = str | Run | Sweep


class Client:
    backend: Backend

    def __init__(
        self,
        namespace: str | None = None,
        *,
        context: str | None = None,
        kubeconfig: PathArgument | None = None,
        as_user: str | None = None,
    ) -> None:
        """For the cluster that kubectl would use. In a pod without kubectl, for that pod's cluster."""
        flags = {"context": context, "namespace": namespace, "kubeconfig": kubeconfig, "as": as_user}
        self.backend = ClusterBackend(connect({name: str(value) for name, value in flags.items() if value}))

    @classmethod
    def local(cls, folder: PathArgument = "runs") -> Self:
        """Trains on this machine, and keeps each run in `folder`/NAME."""
        from mnist_client.backends.local import LocalBackend  # it needs Linux or macOS

        client = cls.__new__(cls)
        client.backend = LocalBackend(Path(folder).expanduser().absolute())
        return client

    def submit(self, name: str | None = None, **options: Unpack[Options]) -> Run:
        """Starts a run. Without a name here or in the file, it gets a fresh one."""
        backend = self.backend.for_draft(drafted := draft(self.backend, name, options, None))
        return Run(backend, backend.start(drafted)[0])

    def sweep(self, name: str | None, grid: Grid, **options: Unpack[Options]) -> Sweep:
        """Starts a run for each combination of the values in `grid`, named NAME-0, NAME-1 and so on.

        Its keys are fields, flags such as "lr", or a script's arguments such as "--lr".
        """
        backend = self.backend.for_draft(drafted := draft(self.backend, name, options, grid))
        return Sweep(backend, _free_name(backend, drafted), backend.start(drafted))

    def manifests(
        self,
        name: str | None = None,
        grid: Grid | None = None,
        *,
        on_server: bool = False,
        **options: Unpack[Options],
    ) -> builtins.list[Json]:
        """What `submit` or `sweep` would create. With `on_server`, the cluster checks it."""
        drafted = draft(self.backend, name, options, grid)
        return self.backend.for_draft(drafted).preview(drafted, on_server=on_server)

    def get(self, name: str) -> Run:
        return Run(self.backend, self.backend.get(name))

    def get_sweep(self, name: str) -> Sweep:
        if not (found := members(self.backend, name)):
            raise MnistError(f"there is no sweep {name}: the label {SWEEP_LABEL} of a run names its sweep")
        return Sweep(self.backend, name, found)

    def find(self, name: str) -> Run | Sweep:
        """The run of that name, or else the sweep."""
        if training := self.backend.find(name):
            return Run(self.backend, training)
        return Sweep(self.backend, name, found) if (found := members(self.backend, name)) else self.get(name)

    def list(self, selector: str = "") -> builtins.list[Run]:
        """The oldest first. `selector` is of labels, such as "team=vision"."""
        found = self.backend.select(selector)
        found.sort(key=lambda run: (run.created, len(run.name)))
        return [Run(self.backend, each) for each in found]

    def compare(self, *names: Named, selector: str = "", sort_by: str | None = None) -> builtins.list[Json]:
        """A row for each run, with the fields that differ and the result, for `pandas.DataFrame`."""
        entries = self.entries(*names, selector=selector, sort_by=sort_by)
        paths = comparison.differing_paths(entries)
        return [entry.row(paths) for entry in entries]

    def entries(
        self, *names: Named, selector: str = "", sort_by: str | None = None, highest: bool | None = None
    ) -> builtins.list[comparison.Entry]:
        """Of runs, sweeps and saved folders, whose names have a /. With none and no selector, of all runs."""
        found = []
        for name in names:
            if isinstance(name, str) and "/" in name:
                found.append(comparison.of_folder(name))
            else:
                found += map(comparison.of_run, self._trainings(name))
        if selector or not names:
            found += [comparison.of_run(run.last_seen) for run in self.list(selector)]
        if not (entries := [*{entry.name: entry for entry in found}.values()]):
            raise MnistError("there are no runs to compare: check the namespace and the selector")
        return comparison.ranked(entries, sort_by, highest=highest) if sort_by else entries

    def fetch(
        self,
        name: str,
        to: PathArgument | None = None,
        *,
        overwrite: bool = False,
        everything: bool = False,
        storage: Json | None = None,
        folder: str | None = None,
        image: str | None = None,
        timeout: float = START_SECONDS,
    ) -> builtins.list[str]:
        """As `Run.fetch`, also for a deleted run, whose `storage` may have to be given. Returns the files."""
        request = FetchRequest(name, everything, _checked(storage), folder, image, timeout)
        return fetch(self.backend, request, to, overwrite=overwrite)[1]

    def deletion(self, *names: Named, selector: str = "", files: bool = False) -> Deletion:
        """What deleting these runs and sweeps would delete. Its `delete()` does it."""
        runs = [each for name in names for each in self._trainings(name)]
        runs += self.backend.select(selector) if selector.strip() else []
        return self.backend.deletion([*{run.uid: run for run in runs}.values()], files=files)

    def unused(self, storage: Json | None = None) -> Deletion:
        """The claims, uploads and ConfigMaps that no run uses. Its `delete()` removes them."""
        return self.backend.unused(_checked(storage))

    def check(self, request: Check) -> PoolReport:
        """Trains on every GPU of a node pool, and names what is wrong."""
        return self.backend.check(request)

    def _trainings(self, name: Named) -> builtins.list[RunResource]:
        found = self.find(name) if isinstance(name, str) else name
        return [run.last_seen for run in runs_of(found)]


def _free_name(backend: Backend, drafted: Draft) -> str:
    """The drafted sweep's name. Refuses one that a run or another sweep has."""
    names = [each["metadata"]["name"] for each in drafted.resources]
    sweep = str(drafted.resources[0]["metadata"]["labels"][SWEEP_LABEL])
    for run in backend.select(""):
        if run.name in (sweep, *names) or run.labels.get(SWEEP_LABEL) == sweep:
            raise name_taken(run.name)
    return sweep


def _checked(storage: Json | None) -> Json | None:
    return storage and dict(parse_spec({"storage": storage}).to_json()["storage"])
