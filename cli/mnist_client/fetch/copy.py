"""Finds a run's storage, even if the run is gone, and copies the run into an empty folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from mnist_api.errors import MnistError
from mnist_api.export import EXPORT_MODULE
from mnist_api.model import Json
from mnist_client.fetch.archive import unpack
from mnist_client.fetch.code import add_code
from mnist_client.kube.connection import Connection
from mnist_client.kube.nodes import NodeDownError
from mnist_client.kube.runs import RunResource, chart_defaults, find_run, is_shared
from mnist_client.messages import warn
from mnist_client.storage_pod.access import StorageAccess, require_started, storage_of
from mnist_client.storage_pod.claim import only_claim, own_claims
from mnist_client.storage_pod.pod import START_SECONDS, storage_pod
from mnist_client.storage_pod.store import StoreCommands

_MOST_NODES = 5


@dataclass(frozen=True)
class FetchRequest:
    name: str
    everything: bool
    storage: Json | None = None
    """With `folder`, the user's word, which holds even if a namesake of the run exists."""
    folder: str | None = None
    image: str | None = None
    timeout: float = START_SECONDS


def fetch_from_cluster(cluster: Connection, request: FetchRequest, into: Path) -> None:
    """Begins again on another node if that of the reading pod is down."""
    access, folder = _locate(cluster, request)
    down: list[NodeDownError] = []
    while len(down) < _MOST_NODES:
        try:
            with storage_pod(cluster, access, timeout=request.timeout, down=down) as store:
                which = f"--folder={folder}" if folder else f"--run={store.namespace}/{request.name}"
                return copy_run(store, which, into, everything=request.everything, cluster=cluster)
        except NodeDownError as outage:
            warn(f"{outage}: looking for another node that can read the storage")
            down.append(outage)
            shutil.rmtree(into)
            into.mkdir()
    names = ", ".join(each.node for each in down)
    raise MnistError(f"nodes {names} do not answer: check that the API server can reach its kubelets")


def copy_run(
    store: StoreCommands, which: str, into: Path, *, everything: bool, cluster: Connection | None
) -> None:
    with store.stream(EXPORT_MODULE, which, *(["--all"] if everything else [])) as stream:
        unpack(stream, into)
    add_code(cluster, store, into)


def _locate(cluster: Connection, request: FetchRequest) -> tuple[StorageAccess, str | None]:
    """The storage, and the folder unless the pod has to look for it by the run's name."""
    run, storage, folder = find_run(cluster, request.name), request.storage, request.folder
    defaults = _defaults(cluster, run, request.image)
    if storage is None and run:
        require_started(run)
        storage, folder = storage_of(run), folder or run.folder
    storage, spec = storage or _left_behind(cluster, request.name, defaults), run.spec if run else {}
    return StorageAccess(storage=storage, defaults=defaults, spec=spec, stated_image=request.image), folder


def _defaults(cluster: Connection, run: RunResource | None, image: str | None) -> Json:
    if run and run.status.defaults:
        return run.status.defaults
    if not image:
        return chart_defaults(cluster)
    try:  # fetch then needs no operator, but only the operator knows which user a pod may run as
        return chart_defaults(cluster, seconds=5)
    except MnistError:
        return {}


def _left_behind(cluster: Connection, name: str, defaults: Json) -> Json:
    """The claim that the operator made for the run, else the storage that the chart gives all runs."""
    if claim := only_claim(own_claims(cluster, name), name):
        return {"claimName": claim.name}
    if is_shared(storage := defaults.get("storage") or {}):
        return storage
    raise MnistError(
        f"there is no run {name} in this namespace, and no claim of its own: "
        "if it was deleted, say where its files are with --claim or --s3"
    )
