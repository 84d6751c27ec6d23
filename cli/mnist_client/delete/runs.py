"""Deletes runs, and with them the files that are theirs alone."""

import json
import time
from dataclasses import dataclass, field

from mnist_api.errors import MnistError
from mnist_api.names import UID_LABEL
from mnist_client.delete.deletion import Deletion, Item, claim_item, remaining_runs, tell_of_kept
from mnist_client.kube.connection import Connection
from mnist_client.kube.objects import KubeObject, list_pods
from mnist_client.kube.runs import (
    RESOURCE,
    RunResource,
    code_of,
    deletes_claim,
    edit_run,
    find_run,
    list_runs,
)
from mnist_client.messages import count, tell
from mnist_client.project.config_map import code_config_maps
from mnist_client.storage_pod.access import StorageAccess, access_to
from mnist_client.storage_pod.pod import ask_storage

OBJECT_KINDS = {"claim": "persistentvolumeclaim", "configmap": "configmap"}
_STOP_SECONDS = 300


@dataclass
class _StoredFiles:
    """What is to go from one storage."""

    access: StorageAccess
    folders: list[str] = field(default_factory=list)
    whole_claim: KubeObject | None = None

    def items(self) -> list[Item]:
        if self.whole_claim:
            return [claim_item(self.whole_claim, f"with the files of {count(len(self.folders), 'run')}")]
        return [Item("folder", folder, self.access.where) for folder in self.folders]


def plan_deletion(cluster: Connection, runs: list[RunResource], *, files: bool) -> Deletion:
    def others_now() -> list[RunResource]:
        return remaining_runs(runs, list_runs(cluster), files=files)

    def carry_out() -> None:
        # The runs go after their folders, as they say where those are: so this can be tried again.
        now = others_now()
        if shared := [each for each in storages if not each.whole_claim]:
            _stop(cluster, runs)
            for each in shared:
                tell_of_kept(ask_storage(cluster, each.access, "remove", *each.folders))
            others_now()  # that took a while
        cluster.delete(RESOURCE, *(run.name for run in runs))
        for item in items:
            if item.kind in OBJECT_KINDS and not is_used(item.name, now):
                cluster.delete(OBJECT_KINDS[item.kind], item.name)

    items, storages = [Item("run", run.name, _about(run)) for run in runs], []
    if files:
        storages = _files_of(cluster, runs, others := others_now())
        items += [item for each in storages for item in each.items()]
        items += [Item("configmap", name, "their code") for name in _code_only_of(cluster, runs, others)]
    return Deletion(items, carry_out)


def _about(run: RunResource) -> str:
    note = f"; its claim {run.claim} goes with the last run that owns it"
    return (run.status.phase or "New") + (note if deletes_claim(run.storage) else "")


def _files_of(cluster: Connection, runs: list[RunResource], others: list[RunResource]) -> list[_StoredFiles]:
    storages: dict[str, _StoredFiles] = {}
    for run in (each for each in runs if each.status.storage):
        access = access_to(run, writable=True)
        files = storages.setdefault(repr(access.storage), _StoredFiles(access))
        files.folders += [run.folder] if run.status.start_time else []
    for files in storages.values():
        if name := files.access.claim:
            _look_at_claim(cluster, name, files, others)
    return [files for files in storages.values() if files.whole_claim or files.folders]


def _look_at_claim(cluster: Connection, name: str, files: _StoredFiles, others: list[RunResource]) -> None:
    """One that is gone or has no volume yet holds no folder. One of the operator's may go whole."""
    claim = cluster.get("persistentvolumeclaim", name)
    is_empty = claim is None or claim.get("status", {}).get("phase") == "Pending"
    is_theirs = claim and UID_LABEL in KubeObject(claim).labels and not is_used(name, others)
    if claim and is_theirs and (is_empty or _holds_only(cluster, files)):
        files.whole_claim = KubeObject(claim)
    if is_empty:
        files.folders = []


def _holds_only(cluster: Connection, files: _StoredFiles) -> bool:
    """Runs that were deleted without their files may have shared the claim, and so may the user."""
    contents = ask_storage(cluster, files.access, "contents")
    return not contents["others"] and set(contents["runs"]) <= set(files.folders)


def _code_only_of(cluster: Connection, runs: list[RunResource], others: list[RunResource]) -> list[str]:
    names = {name for run in runs if (name := code_of(run.spec).get("configMapName"))}
    names = {name for name in names if not is_used(name, others)}
    return [each.name for each in code_config_maps(cluster) if each.name in names] if names else []


def is_used(name: str, runs: list[RunResource]) -> bool:
    """A claim or a ConfigMap, by any field: a podTemplate may mount either too."""
    return json.dumps(name) in json.dumps([[run.claim, run.spec] for run in runs])


def _stop(cluster: Connection, runs: list[RunResource]) -> None:
    """A worker that is stopped saves, and would bring the folder back."""
    for run in runs:
        if not run.status.finished:
            tell(f"Stopping {run.name}.")
            edit_run(cluster, run, {"suspend": True})
    deadline = time.monotonic() + _STOP_SECONDS
    for run in runs:
        while not _has_stopped(cluster, run):
            if time.monotonic() > deadline:
                raise MnistError(f"the workers of {run.name} have not stopped: see its status, and try again")
            time.sleep(0.5)


def _has_stopped(cluster: Connection, run: RunResource) -> bool:
    status = (find_run(cluster, run.name) or run).status
    pods = list_pods(cluster, run.pod_selector)
    return (status.finished or status.phase == "Suspended") and all(pod.ended for pod in pods)
