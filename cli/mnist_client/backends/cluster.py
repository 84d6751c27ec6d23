"""Runs on a cluster."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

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
from mnist_client.why import explain_run

_P = ParamSpec("_P")
_R = TypeVar("_R")


def connect(flags: dict[str, str]) -> Connection:
    """Through kubectl, except in a pod that has none and has a service account."""
    is_in_pod = {"KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"} <= os.environ.keys()
    if is_in_pod and not shutil.which("kubectl") and not {"kubeconfig", "context"} & flags.keys():
        from mnist_client.kube.in_cluster import TOKEN, InCluster

        if TOKEN.exists():
            return InCluster(flags)
    return Kubectl(flags)


def _method(function: Callable[Concatenate[Connection, _P], _R]) -> Callable[Concatenate[Any, _P], _R]:
    """Passes the backend's connection first. Unlike `partial`, it keeps the signature for mypy."""
    return lambda self, /, *arguments, **keywords: function(self.cluster, *arguments, **keywords)


@dataclass
class ClusterBackend:
    """A `Backend`, most of whose methods are the functions that take a connection."""

    cluster: Connection

    needs_code = True
    find = _method(find_run)
    get = _method(get_run)
    select = _method(list_runs)
    changes = _method(changes)
    start = _method(start)
    preview = _method(preview)
    edit = _method(edit_run)
    ask_storage = _method(ask_about)
    lines = _method(pod_lines)
    why = _method(explain_run)
    fetch = _method(fetch_from_cluster)
    deletion = _method(plan_deletion)
    unused = _method(find_unused)
    check = _method(check_pool)
    hint = _method(Connection.hint)

    def locate_files(self, flags: Json) -> list[Dataset]:
        uploads = []
        for keyword, read in (("dataset", local_dataset), ("pretrained", local_weights)):
            if flags[keyword] is not None and (files := read(str(flags[keyword]))):
                flags[keyword] = files.path
                uploads.append(files)
        return uploads

    def for_draft(self, draft: Draft) -> Self:
        flags, stated = self.cluster.flags, draft.resources[0]["metadata"].get("namespace")
        if stated and flags.get("namespace", stated) != stated:
            raise MnistError(
                f"the manifest's namespace is {stated}, but -n says {flags['namespace']}: remove one"
            )
        return type(self)(replace(self.cluster, flags=flags | {"namespace": stated})) if stated else self

    def track(self, run: RunResource, status: str) -> str:
        tracker = json.dumps(run.spec["tracking"]["mlflow"])
        flags = f"--mlflow={tracker}", f"--uid={run.uid}", f"--namespace={run.namespace}"
        with storage_pod(self.cluster, access_to(run, tracks=True)) as store:
            return store.run(TRACKING_MODULE, *flags, f"--status={status}", "--", run.folder)
