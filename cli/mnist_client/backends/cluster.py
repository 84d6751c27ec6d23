"""Runs on a cluster."""

import json
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.tracking import TRACKING_MODULE
from mnist_client.check.assessment import PoolReport
from mnist_client.check.request import Check
from mnist_client.check.rounds import check_pool
from mnist_client.delete.deletion import Deletion
from mnist_client.delete.runs import plan_deletion
from mnist_client.delete.unused import find_unused
from mnist_client.fetch.copy import FetchRequest, fetch_from_cluster
from mnist_client.kube.connection import Connection
from mnist_client.kube.kubectl import Kubectl
from mnist_client.kube.runs import RunResource, changes, edit_run, find_run, get_run, list_runs
from mnist_client.logs import LogLine, pod_lines
from mnist_client.storage_pod.access import access_to
from mnist_client.storage_pod.pod import ask_about, storage_pod
from mnist_client.submit.data import local_dataset, local_weights
from mnist_client.submit.dataset import Dataset
from mnist_client.submit.draft import Draft
from mnist_client.submit.start import preview, start


def connect(flags: dict[str, str]) -> Connection:
    """Through kubectl, except in a pod that has none and has a service account."""
    is_in_pod = {"KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"} <= os.environ.keys()
    if is_in_pod and not shutil.which("kubectl") and not {"kubeconfig", "context"} & flags.keys():
        from mnist_client.kube.in_cluster import TOKEN, InCluster

        if TOKEN.exists():
            return InCluster(flags)
    return Kubectl(flags)


class ClusterBackend:
    needs_code = True

    def __init__(self, cluster: Connection) -> None:
        self._cluster = cluster

    def find(self, name: str) -> RunResource | None:
        return find_run(self._cluster, name)

    def get(self, name: str) -> RunResource:
        return get_run(self._cluster, name)

    def select(self, selector: str) -> list[RunResource]:
        return list_runs(self._cluster, selector)

    def changes(
        self, runs: list[RunResource], outage: float, check: Callable[[], None]
    ) -> Generator[list[RunResource]]:
        return changes(self._cluster.checking(check), runs, outage)

    def locate_files(self, flags: Json) -> list[Dataset]:
        uploads = []
        for keyword, read in (("dataset", local_dataset), ("pretrained", local_weights)):
            if flags[keyword] is not None and (files := read(str(flags[keyword]))):
                flags[keyword] = files.path
                uploads.append(files)
        return uploads

    def for_draft(self, draft: Draft) -> Self:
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
        return edit_run(self._cluster, run, changes)

    def ask_storage(self, run: RunResource, verb: str) -> Any:
        return ask_about(self._cluster, run, verb)

    def lines(self, run: RunResource, workers: tuple[int, ...], tail: int, follow: bool) -> Iterator[LogLine]:
        return pod_lines(self._cluster, run, workers, tail, follow)

    def fetch(self, request: FetchRequest, into: Path) -> None:
        fetch_from_cluster(self._cluster, request, into)

    def track(self, run: RunResource, status: str) -> str:
        tracker = json.dumps(run.spec["tracking"]["mlflow"])
        flags = f"--mlflow={tracker}", f"--uid={run.uid}", f"--namespace={run.namespace}"
        with storage_pod(self._cluster, access_to(run, tracks=True)) as store:
            return store.run(TRACKING_MODULE, *flags, f"--status={status}", "--", run.folder)

    def deletion(self, runs: list[RunResource], *, files: bool) -> Deletion:
        return plan_deletion(self._cluster, runs, files=files)

    def unused(self, storage: Json | None) -> Deletion:
        return find_unused(self._cluster, storage)

    def check(self, request: Check) -> PoolReport:
        return check_pool(self._cluster, request)

    def hint(self, *arguments: str) -> str:
        return self._cluster.hint(*arguments)
