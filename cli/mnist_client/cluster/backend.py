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
from mnist_client import trainings
from mnist_client.backend import Fetch
from mnist_client.check.request import Check
from mnist_client.check.verdict import Verdict
from mnist_client.cluster.connection import Cluster
from mnist_client.cluster.kubectl import Kubectl
from mnist_client.cluster.removal import plan_removal
from mnist_client.cluster.run_log import Line, pod_lines
from mnist_client.cluster.storage import ask_about, python_at
from mnist_client.cluster.unused import find_unused
from mnist_client.deletion import Deletion
from mnist_client.fetch.copy import copy_run
from mnist_client.fetch.source import locate, source_of
from mnist_client.submit.data import local_dataset, local_weights
from mnist_client.submit.dataset import Dataset
from mnist_client.submit.draft import Draft
from mnist_client.submit.start import preview, start
from mnist_client.trainings import RESOURCE, Training


def connect(flags: dict[str, str]) -> Cluster:
    if not shutil.which("kubectl") and not {"kubeconfig", "context"} & flags.keys():
        from mnist_client.cluster import service_account

        if service_account.is_available():
            return service_account.ServiceAccount(flags)
    return Kubectl(flags)


class ClusterBackend:
    needs_code = True

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def find(self, name: str) -> Training | None:
        return trainings.find_run(self._cluster, name)

    def get(self, name: str) -> Training:
        return trainings.get_run(self._cluster, name)

    def select(self, selector: str) -> list[Training]:
        return list(map(Training, self._cluster.items(RESOURCE, selector=selector)))

    def changes(
        self, runs: list[Training], outage: float, check: Callable[[], None]
    ) -> Generator[list[Training]]:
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

    def start(self, draft: Draft) -> list[Training]:
        return start(self._cluster, draft)

    def preview(self, draft: Draft, *, on_server: bool) -> list[Json]:
        return preview(self._cluster, draft, on_server=on_server)

    def edit(self, run: Training, changes: Json) -> Training:
        return Training(self._cluster.patch(RESOURCE, run.name, {"spec": changes}))

    def ask_storage(self, run: Training, verb: str) -> Any:
        return ask_about(self._cluster, run, verb)

    def lines(self, run: Training, workers: tuple[int, ...], tail: int, follow: bool) -> Iterator[Line]:
        return pod_lines(self._cluster, run, workers, tail, follow)

    def fetch(self, request: Fetch, into: Path) -> None:
        cluster, name = self._cluster, request.name
        source = locate(cluster, name, storage=request.storage, folder=request.folder, image=request.image)
        copy_run(cluster, source, name, into, everything=request.everything, timeout=request.timeout)

    def track(self, run: Training, status: str) -> str:
        source, tracker = replace(source_of(run), tracks=True), json.dumps(run.spec["tracking"]["mlflow"])
        flags = (
            f"--mlflow={tracker}",
            f"--uid={run.uid}",
            f"--namespace={run.namespace}",
            f"--status={status}",
        )
        with python_at(self._cluster, source) as python:
            return python(TRACKING_MODULE, *flags, "--", source.folder).strip()

    def removal(self, runs: list[Training], *, files: bool) -> Deletion:
        return plan_removal(self._cluster, runs, files=files)

    def unused(self, storage: Json | None) -> Deletion:
        return find_unused(self._cluster, storage)

    def check(self, request: Check) -> Verdict:
        return request.run(self._cluster)

    def hint(self, *arguments: str) -> str:
        return self._cluster.hint(*arguments)
