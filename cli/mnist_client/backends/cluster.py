"""Runs on a cluster."""

import json
import os
import shutil
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Self

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.tracking import TRACKING_MODULE
from mnist_client.check.rounds import check_pool
from mnist_client.delete.runs import plan_deletion
from mnist_client.delete.unused import find_unused
from mnist_client.fetch.copy import fetch_from_cluster
from mnist_client.kube.connection import Connection
from mnist_client.kube.kubectl import Kubectl
from mnist_client.kube.runs import RunResource, changes, edit_run, find_run, get_run, list_runs
from mnist_client.logs import pod_lines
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
    """A `Backend`, most of whose methods are the functions that take a connection."""

    needs_code = True

    def __init__(self, cluster: Connection) -> None:
        self._cluster = cluster
        self.find = partial(find_run, cluster)
        self.get = partial(get_run, cluster)
        self.select = partial(list_runs, cluster)
        self.start = partial(start, cluster)
        self.preview = partial(preview, cluster)
        self.edit = partial(edit_run, cluster)
        self.ask_storage = partial(ask_about, cluster)
        self.lines = partial(pod_lines, cluster)
        self.fetch = partial(fetch_from_cluster, cluster)
        self.deletion = partial(plan_deletion, cluster)
        self.unused = partial(find_unused, cluster)
        self.check = partial(check_pool, cluster)
        self.hint = cluster.hint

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

    def track(self, run: RunResource, status: str) -> str:
        tracker = json.dumps(run.spec["tracking"]["mlflow"])
        flags = f"--mlflow={tracker}", f"--uid={run.uid}", f"--namespace={run.namespace}"
        with storage_pod(self._cluster, access_to(run, tracks=True)) as store:
            return store.run(TRACKING_MODULE, *flags, f"--status={status}", "--", run.folder)
