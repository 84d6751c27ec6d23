"""Deletes runs, and with them the files that are theirs alone."""

import json
import time
from dataclasses import dataclass, field

from mnist_api.errors import MnistError
from mnist_api.names import UID_LABEL
from mnist_client.delete.deletion import Deletion, Item, others_than, require_unneeded
from mnist_client.kube.connection import Connection
from mnist_client.kube.pods import Pod
from mnist_client.kube.runs import RESOURCE, RunResource, deletes_claim
from mnist_client.messages import count, tell
from mnist_client.project.config_map import MANAGED_BY
from mnist_client.storage_pod.access import StorageAccess, source_of
from mnist_client.storage_pod.commands import ask_storage

_STOP_SECONDS = 300


@dataclass
class _Files:
    """In one storage."""

    source: StorageAccess
    folders: list[str] = field(default_factory=list)
    whole_claim: bool = False


def plan_removal(cluster: Connection, runs: list[RunResource], *, files: bool) -> Deletion:
    def others_now() -> list[RunResource]:
        others = others_than(runs, list(map(RunResource, cluster.items(RESOURCE))))
        require_unneeded(runs if files else [], others)
        return others

    def delete_runs() -> None:
        others_now()
        cluster.delete(RESOURCE, *(run.name for run in runs))

    items = [Item("run", run.name, _about(run)) for run in runs]
    if not files:
        return Deletion(items, delete_runs)
    others = others_now()
    storages = _files_of(cluster, runs, others)
    for each in storages:
        if each.whole_claim:
            items.append(
                Item("claim", str(each.source.claim), f"with the files of {count(len(each.folders), 'run')}")
            )
        else:
            items += [Item("folder", folder, each.source.where) for folder in each.folders]
    code = _code_only_of(cluster, runs, others)
    items += [Item("configmap", name, "their code") for name in code]

    def carry_out() -> None:
        # The runs go last, as they say where the files are: so this can be tried again.
        now = others_now()
        if partial := [each for each in storages if not each.whole_claim]:
            _stop(cluster, runs)
        for each in partial:
            ask_storage(cluster, each.source, "remove", *each.folders)
        delete_runs()
        for each in storages:
            if each.whole_claim and not is_used(str(each.source.claim), now):
                cluster.delete("persistentvolumeclaim", str(each.source.claim))
        for name in code:
            if not is_used(name, now):
                cluster.delete("configmap", name)

    return Deletion(items, carry_out)


def _about(run: RunResource) -> str:
    goes = deletes_claim(run.storage)
    return (run.status.phase or "New") + f"; its claim {run.claim} goes with the last run that owns it" * goes


def _files_of(cluster: Connection, runs: list[RunResource], others: list[RunResource]) -> list[_Files]:
    storages: dict[str, _Files] = {}
    for run in runs:
        if run.status.storage is None:
            continue
        source = source_of(run, writable=True)
        files = storages.setdefault(source.claim or repr(source.s3), _Files(source))
        files.folders += [run.status.storage.folder] if run.status.start_time else []
    found = []
    for files in storages.values():
        if name := files.source.claim:
            if (claim := cluster.get("persistentvolumeclaim", name)) is None:
                continue
            is_operators = UID_LABEL in (claim["metadata"].get("labels") or {})
            is_empty = claim.get("status", {}).get("phase") == "Pending"
            files.whole_claim = (
                is_operators and not is_used(name, others) and (is_empty or _holds_only(cluster, files))
            )
            files.folders = [] if is_empty else files.folders
        found += [files] if files.whole_claim or files.folders else []
    return found


def _holds_only(cluster: Connection, files: _Files) -> bool:
    """Runs that were deleted without their files may have shared the claim."""
    contents = ask_storage(cluster, files.source, "contents")
    return not contents["others"] and set(contents["runs"]) <= set(files.folders)


def _code_only_of(cluster: Connection, runs: list[RunResource], others: list[RunResource]) -> list[str]:
    names = {name for run in runs if (name := run.code.get("configMapName")) and not is_used(name, others)}
    ours = cluster.items("configmaps", selector="=".join(MANAGED_BY)) if names else []
    return [name for each in ours if (name := each["metadata"]["name"]) in names]


def is_used(name: str, runs: list[RunResource]) -> bool:
    """A claim or a ConfigMap, by any field: a podTemplate may mount either too."""
    return json.dumps(name) in json.dumps([[run.claim, run.spec] for run in runs])


def _stop(cluster: Connection, runs: list[RunResource]) -> None:
    """A worker that is stopped saves, and would bring the folder back."""
    for run in runs:
        if not run.status.finished:
            tell(f"Stopping {run.name}.")
            cluster.patch(RESOURCE, run.name, {"spec": {"suspend": True}})
    deadline = time.monotonic() + _STOP_SECONDS
    for run in runs:
        while not _is_at_rest(cluster, run):
            if time.monotonic() > deadline:
                raise MnistError(f"the workers of {run.name} have not stopped: see its status, and try again")
            time.sleep(0.5)


def _is_at_rest(cluster: Connection, run: RunResource) -> bool:
    status = RunResource(cluster.get(RESOURCE, run.name) or run.resource).status
    pods = map(Pod, cluster.items("pods", selector=run.pod_selector))
    return (status.finished or status.phase == "Suspended") and all(pod.ended for pod in pods)
