"""Finds the claims, uploads and ConfigMaps that no run of the namespace uses."""

import json
import re
from dataclasses import replace

from mnist_api.errors import MnistError
from mnist_api.export import UPLOAD_PATTERN
from mnist_api.model import Json
from mnist_api.names import NAME_LABEL, UID_LABEL
from mnist_client.delete.deletion import Deletion, Item, claim_item
from mnist_client.delete.runs import OBJECT_KINDS, is_used
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.objects import KubeObject, list_pods
from mnist_client.kube.runs import RunResource, chart_defaults, is_shared, list_runs
from mnist_client.messages import count, tell, warn
from mnist_client.project.config_map import code_config_maps
from mnist_client.storage_pod.access import StorageAccess, access_to
from mnist_client.storage_pod.pod import ask_storage


def find_unused(cluster: Connection, storage: Json | None) -> Deletion:
    """`storage` is one to look into, beside those of the runs and the chart's default."""
    objects, runs, kept = _objects(cluster)
    going = {each.name for each in objects if each.kind == "claim"}
    uploads: list[tuple[StorageAccess, list[Item]]] = []
    for access in _shared_storages(cluster, runs, storage):
        try:
            if access.claim not in going and (found := _uploads(cluster, access, runs)):
                uploads.append((access, found))
        except MnistError as error:
            warn(f"the uploads in {access.claim or access.root} are left out: {error}")

    def carry_out() -> None:
        still, now, _ = _objects(cluster)  # a run may have come meanwhile
        for item in objects:
            if item in still:
                cluster.delete(OBJECT_KINDS[item.kind], item.name)
        for access, listed in uploads:
            unused = {item.name for item in _uploads(cluster, access, now)}
            if paths := [item.name for item in listed if item.name in unused]:
                ask_storage(cluster, replace(access, writable=True), "remove", *paths)

    return Deletion([*objects, *(item for _, listed in uploads for item in listed)], carry_out, kept)


def _objects(cluster: Connection) -> tuple[list[Item], list[RunResource], list[Item]]:
    """The unused ones, all runs, and the claims that only runs which have ended use."""
    # Before the runs, so that none is missed that was created with one of these.
    claims = list(map(KubeObject, cluster.items("persistentvolumeclaims", selector=UID_LABEL)))
    config_maps, runs = code_config_maps(cluster), list_runs(cluster)
    mounted = json.dumps([pod.spec for pod in list_pods(cluster) if not pod.ended and not pod.deleted])
    uids = {run.uid for run in runs}

    def is_unused(found: KubeObject) -> bool:
        is_owned = found.labels.get(UID_LABEL) in uids or found.deleted
        return not (is_owned or is_used(found.name, runs) or json.dumps(found.name) in mounted)

    items = [claim_item(each, _about(each)) for each in claims if is_unused(each)]
    items += [
        Item("configmap", each.name, "code", created=each.created) for each in config_maps if is_unused(each)
    ]
    kept = []
    for claim in claims:
        users = [run for run in runs if run.claim == claim.name]
        if users and all(run.status.finished for run in users):
            kept.append(claim_item(claim, " ".join(run.name for run in users)))
    return items, runs, kept


def _about(claim: KubeObject) -> str:
    return f"the model and files of the deleted run {claim.labels.get(NAME_LABEL)}, and of any that shared it"


def _shared_storages(
    cluster: Connection, runs: list[RunResource], stated: Json | None
) -> list[StorageAccess]:
    """A claim that only its own run has used holds only that run's uploads."""
    found = [access_to(run) for run in runs if run.status.storage and "claimTemplate" not in run.storage]
    try:
        defaults = chart_defaults(cluster)
    except MnistError as error:
        warn(f"the chart's default storage is left out: {error}")
    else:
        storages = filter(is_shared, [stated or {}, defaults.get("storage") or {}])
        found += [StorageAccess(storage=each, defaults=defaults) for each in storages]
    distinct = {each.claim or (each.root.rstrip("/"), each.s3.get("endpoint")): each for each in found[::-1]}
    return list(distinct.values())


def _uploads(cluster: Connection, access: StorageAccess, runs: list[RunResource]) -> list[Item]:
    """Other namespaces may share a bucket. Their runs that have not begun have no folder to show it.

    So may other clusters, whose runs look like deleted ones from here. So in a bucket every folder counts.
    """
    namespace, contents = cluster.namespace(), ask_storage(cluster, access, "contents")
    foreign = [paths for folder, paths in contents["runs"].items() if not folder.startswith(f"{namespace}/")]
    try:
        runs = list_runs(cluster, everywhere=True) if access.s3 else runs
    except ClusterError as error:
        if not error.forbidden:
            raise
        if foreign:
            raise MnistError("other namespaces use it too: ask someone who may list their runs") from None
    used = set(re.findall(UPLOAD_PATTERN, json.dumps([run.spec for run in runs]))).union(*foreign)
    for folder, paths in contents["runs"].items() if access.s3 else ():
        for path in sorted((contents["uploads"].keys() - used).intersection(paths)):
            tell(f"Keeping {path}, as {folder} {access.where} names it, and may be another cluster's run.")
            used.add(path)
    unused = {path: files for path, files in contents["uploads"].items() if path not in used}
    return [Item("upload", path, f"{count(files, 'file')} {access.where}") for path, files in unused.items()]
