"""Finds the claims, uploads and ConfigMaps that no run of the namespace uses."""

import json
import re
from dataclasses import replace

from mnist_api.errors import MnistError
from mnist_api.export import UPLOAD_PATTERN
from mnist_api.model import Json
from mnist_api.names import NAME_LABEL, UID_LABEL
from mnist_client.delete.deletion import Deletion, Item
from mnist_client.delete.runs import is_used
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.pods import Pod
from mnist_client.kube.runs import RESOURCE, RunResource, chart_defaults
from mnist_client.messages import count, warn
from mnist_client.project.config_map import MANAGED_BY
from mnist_client.storage_pod.access import StorageAccess, source_of, storage_image
from mnist_client.storage_pod.commands import ask_storage

_KINDS = {"claim": "persistentvolumeclaim", "configmap": "configmap"}


def find_unused(cluster: Connection, storage: Json | None) -> Deletion:
    """`storage` is one to look into, beside those of the runs and the chart's default."""
    objects, runs = _objects(cluster)
    going = {each.name for each in objects if each.kind == "claim"}
    uploads: dict[Item, StorageAccess] = {}
    for source in _shared_storages(cluster, runs, storage):
        try:
            uploads |= {} if source.claim in going else dict.fromkeys(_uploads(cluster, source, runs), source)
        except MnistError as error:
            warn(f"the uploads in {source.claim or source.root} are left out: {error}")

    def carry_out() -> None:
        still, now = _objects(cluster)  # a run may have come meanwhile
        for item in objects:
            if item in still:
                cluster.delete(_KINDS[item.kind], item.name)
        for source in {id(each): each for each in uploads.values()}.values():
            unused = {item.name for item in _uploads(cluster, source, now)}
            if paths := [
                item.name for item, where in uploads.items() if where is source and item.name in unused
            ]:
                ask_storage(cluster, replace(source, writable=True), "remove", *paths)

    return Deletion([*objects, *uploads], carry_out)


def _objects(cluster: Connection) -> tuple[list[Item], list[RunResource]]:
    # Before the runs, so that none is missed that was created with one of these.
    claims = cluster.items("persistentvolumeclaims", selector=UID_LABEL)
    config_maps = cluster.items("configmaps", selector="=".join(MANAGED_BY))
    runs = list(map(RunResource, cluster.items(RESOURCE)))
    pods = [pod for pod in map(Pod, cluster.items("pods")) if not pod.ended and not pod.deleted]
    mounted = json.dumps([pod.resource["spec"] for pod in pods])
    uids = {run.uid for run in runs}

    def is_unused(resource: Json) -> bool:
        metadata = resource["metadata"]
        is_owned = metadata["labels"].get(UID_LABEL) in uids or "deletionTimestamp" in metadata
        return not (is_owned or is_used(metadata["name"], runs) or json.dumps(metadata["name"]) in mounted)

    items = [Item("claim", each["metadata"]["name"], _about(each)) for each in claims if is_unused(each)]
    items += [Item("configmap", each["metadata"]["name"], "code") for each in config_maps if is_unused(each)]
    return items, runs


def _about(claim: Json) -> str:
    size, run = claim["spec"]["resources"]["requests"]["storage"], claim["metadata"]["labels"].get(NAME_LABEL)
    return f"{size}, with the model and files of the deleted run {run}, and of any that shared it"


def _shared_storages(
    cluster: Connection, runs: list[RunResource], stated: Json | None
) -> list[StorageAccess]:
    """A claim that only its own run has used holds only that run's uploads."""
    sources = [source_of(run) for run in runs if run.status.storage and "claimTemplate" not in run.storage]
    try:
        defaults = chart_defaults(cluster)
    except MnistError as error:
        warn(f"the chart's default storage is left out: {error}")
    else:
        image = storage_image({}, defaults)
        sources += [
            StorageAccess(
                claim=each.get("claimName"),
                s3=each.get("s3"),
                folder=None,
                image=image,
                defaults=defaults,
                spec={},
            )
            for each in (stated or {}, defaults.get("storage") or {})
            if {"claimName", "s3"} & each.keys()
        ]
    distinct = {
        each.claim or (each.root.rstrip("/"), (each.s3 or {}).get("endpoint")): each for each in sources[::-1]
    }
    return list(distinct.values())


def _uploads(cluster: Connection, source: StorageAccess, runs: list[RunResource]) -> list[Item]:
    """Other namespaces may share a bucket. Their runs that have not begun have no folder to show it."""
    namespace, contents = cluster.namespace(), ask_storage(cluster, source, "contents")
    foreign = [paths for folder, paths in contents["runs"].items() if not folder.startswith(f"{namespace}/")]
    try:
        runs = list(map(RunResource, cluster.items(RESOURCE, everywhere=True))) if source.s3 else runs
    except ClusterError as error:
        if not error.forbidden:
            raise
        if foreign:
            raise MnistError("other namespaces use it too: ask someone who may list their runs") from None
    used = _named_uploads(runs).union(*foreign)
    unused = {path: files for path, files in contents["uploads"].items() if path not in used}
    return [Item("upload", path, f"{count(files, 'file')} {source.where}") for path, files in unused.items()]


def _named_uploads(runs: list[RunResource]) -> set[str]:
    return set(re.findall(UPLOAD_PATTERN, json.dumps([run.spec for run in runs])))
