"""Runs on a cluster."""

import json
import shutil
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.tracking import TRACKING_MODULE
from mnist_client.backends.base import FetchRequest
from mnist_client.check.assessment import PoolReport
from mnist_client.check.request import Check
from mnist_client.delete.deletion import Deletion
from mnist_client.delete.runs import plan_removal
from mnist_client.delete.unused import find_unused
from mnist_client.fetch.copy import copy_run
from mnist_client.kube import runs as trainings
from mnist_client.kube.connection import Connection
from mnist_client.kube.kubectl import Kubectl
from mnist_client.kube.runs import RESOURCE, RunResource
from mnist_client.logs import LogLine, pod_lines
from mnist_client.storage_pod.access import locate, source_of
from mnist_client.storage_pod.commands import ask_about, python_at
from mnist_client.submit.data import local_dataset, local_weights
from mnist_client.submit.dataset import Dataset
from mnist_client.submit.draft import Draft
from mnist_client.submit.start import preview, start


def connect(flags: dict[str, str]) -> Connection:
    if not shutil.which("kubectl") and not {"kubeconfig", "context"} & flags.keys():
        from mnist_client.kube import service_account

        if service_account.is_available():
            return service_account.ServiceAccount(flags)
    return Kubectl(flags)


class ClusterBackend:
    needs_code = True

    def __init__(self, cluster: Connection) -> None:
        self._cluster = cluster

    def find(self, name: str) -> RunResource | None:
        return trainings.find_run(self._cluster, name)

    def get(self, name: str) -> RunResource:
        return trainings.get_run(self._cluster, name)

    def select(self, selector: str) -> list[RunResource]:
        return list(map(RunResource, self._cluster.items(RESOURCE, selector=selector)))

    def changes(
        self, runs: list[RunResource], outage: float, check: Callable[[], None]
    ) -> Generator[list[RunResource]]:
        return trainings.changes(self._cluster.checking(check), runs, outage)

    def locate_files(self, flags: Json) -> list[Dataset]:
        uploads = []
        for keyword, read in (("dataset", local_dataset), ("pretrained", local_weights)):
            if flags[keyword] is not None and (files := read(str(flags[keyword]))):
                flags[keyword] = files.path
                uploads.append(files)
        return uploads

    def of(self, draft: Draft) -> Self:
        flags, stated = self._cluster.flags, draft.resources[0]["metadata"].get("namespace")
        if stated and flags.get("namespace", stated) != stated:
            raise MnistError(
                f"the manifest's namespace is {stated}, but -n says {flags['namespace']}: remove one"
            )
        return type(self)(replace(self._cluster, flags=flags | {"namespace": stated})) if stated else self

    def start(self, draft: Draft) -> list[RunResource]:
        return start(self._cluster, draft)

    def preview(self, draft: Draft, *, on_server: bool) -> list[Json]:
        return preview(self._cluster, draft, on_server=on_server)

    def edit(self, run: RunResource, changes: Json) -> RunResource:
        return RunResource(self._cluster.patch(RESOURCE, run.name, {"spec": changes}))

    def ask_storage(self, run: RunResource, verb: str) -> Any:
        return ask_about(self._cluster, run, verb)

    def lines(self, run: RunResource, workers: tuple[int, ...], tail: int, follow: bool) -> Iterator[LogLine]:
        return pod_lines(self._cluster, run, workers, tail, follow)

    def fetch(self, request: FetchRequest, into: Path) -> None:
        cluster, name = self._cluster, request.name
        source = locate(cluster, name, storage=request.storage, folder=request.folder, image=request.image)
        copy_run(cluster, source, name, into, everything=request.everything, timeout=request.timeout)

    def track(self, run: RunResource, status: str) -> str:
        source, tracker = replace(source_of(run), tracks=True), json.dumps(run.spec["tracking"]["mlflow"])
        flags = (
            f"--mlflow={tracker}",
            f"--uid={run.uid}",
            f"--namespace={run.namespace}",
            f"--status={status}",
        )
        with python_at(self._cluster, source) as python:
            return python(TRACKING_MODULE, *flags, "--", source.folder).strip()

    def removal(self, runs: list[RunResource], *, files: bool) -> Deletion:
        return plan_removal(self._cluster, runs, files=files)

    def unused(self, storage: Json | None) -> Deletion:
        return find_unused(self._cluster, storage)

    def check(self, request: Check) -> PoolReport:
        return request.run(self._cluster)

    def hint(self, *arguments: str) -> str:
        return self._cluster.hint(*arguments)
