"""Starts the pod that reaches a run's storage, on a node that can, and removes it afterwards."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from mnist_api.errors import MnistError
from mnist_api.names import SUPERVISOR_MODULE
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.pods import Pod, list_pods
from mnist_client.kube.runs import RunResource
from mnist_client.messages import tell
from mnist_client.storage_pod.access import StorageAccess, access_to
from mnist_client.storage_pod.claim import Attachment, find_attachment
from mnist_client.storage_pod.manifest import DOWN_TAINTS, pod_manifest
from mnist_client.storage_pod.store import StoreCommands

_PERMANENT_REASONS = (
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
)
# The scheduler's words for a volume that is elsewhere, in newer and older releases.
_VOLUME_ELSEWHERE = ("PersistentVolume's node affinity", "volume node affinity conflict")
START_SECONDS = 300
_USUAL_START_SECONDS = 2
_QUIET_SECONDS = 8


@contextmanager
def storage_pod(
    cluster: Connection,
    access: StorageAccess,
    *,
    timeout: float = START_SECONDS,
    down: Sequence[NodeDownError] = (),
) -> Iterator[StoreCommands]:
    """Starts the pod on none of the nodes that are `down`. Raises NodeDownError if its own goes down."""
    name = f"mnist-fetch-{secrets.token_hex(3)}"
    attachment = find_attachment(cluster, access.claim) if access.claim else None
    holder = attachment.holder if attachment else None
    for each in down:
        if attachment and holder and each.node == holder.node:
            raise attachment.unreachable(each)
    try:
        cluster.create(pod_manifest(name, access, holder, avoid={each.node for each in down}))
        with _commands_in(cluster, _once_running(cluster, name, timeout, attachment, down), access) as store:
            yield store
    finally:
        cluster.delete("pod", name)


def ask_storage(cluster: Connection, access: StorageAccess, verb: str, *paths: str) -> Any:
    with storage_pod(cluster, access) as store:
        return store.ask(verb, *paths)


def ask_about(cluster: Connection, run: RunResource, verb: str) -> Any:
    """Asks about the run's own folder. While it trains, worker 0 answers, which saves starting a pod."""
    access = access_to(run)
    for pod in [] if run.status.finished else list_pods(cluster, run.pod_selector):
        if pod.running and pod.worker == 0 and not pod.deleted:
            with (
                suppress(ClusterError, NodeDownError, ValueError),
                _commands_in(cluster, pod, access) as store,
            ):
                return store.ask(verb, run.folder)
    return ask_storage(cluster, access, verb, run.folder)


@contextmanager
def _commands_in(cluster: Connection, pod: Pod, access: StorageAccess) -> Iterator[StoreCommands]:
    # A worker's image may have another Python than its supervisor's.
    python = pod.command[:-1] if pod.command[-1:] == [SUPERVISOR_MODULE] else ["python", "-m"]
    with Kubelets(cluster).reaching(pod) as there:
        yield StoreCommands(partial(there.execute, pod.name, *python), access.root, pod.namespace)


def _once_running(
    cluster: Connection,
    name: str,
    timeout: float,
    attachment: Attachment | None,
    down: Sequence[NodeDownError],
) -> Pod:
    nodes, begun, told = Kubelets(cluster), time.monotonic(), None
    while resource := cluster.get("pod", name):
        if (pod := Pod(resource)).running:
            return pod
        reason, message = pod.waiting or ("", "")
        obstacle = pod.unschedulable or message or reason or "no reason given"
        if reason in _PERMANENT_REASONS or pod.ended:
            raise MnistError(
                f"the pod that reads the storage cannot run ({obstacle}): check --image and the Secret"
            )
        waited = time.monotonic() - begun
        if waited > _USUAL_START_SECONDS and (outage := nodes.outage(pod)):
            raise outage
        if attachment and (outage := _blocking_outage(pod, attachment, nodes, down)):
            raise attachment.unreachable(outage)
        if waited > timeout:
            raise MnistError(f"the pod that reads the storage has not started ({obstacle}): raise --timeout")
        if waited > _QUIET_SECONDS and obstacle != told:
            told = obstacle
            if attachment and attachment.node != pod.node and (outage := attachment.outage(nodes)):
                obstacle = f"{outage}, and claim {attachment.claim} must first be detached from it"
            where = f" on node {pod.node}" if pod.node else ""
            tell(f"Waiting up to --timeout for the pod that reads the storage{where}: {obstacle}")
        time.sleep(0.3 if waited < _QUIET_SECONDS else 1)
    raise MnistError("the pod that reads the storage was deleted: try again")


def _blocking_outage(
    pod: Pod, attachment: Attachment, nodes: Kubelets, down: Sequence[NodeDownError]
) -> NodeDownError | None:
    """The outage of the claim's node, if that is why the scheduler finds no node."""
    why = pod.unschedulable or ""
    if not why or not (
        attachment.holder or any(words in why for words in (*_VOLUME_ELSEWHERE, *DOWN_TAINTS))
    ):
        return None
    if known := next((each for each in down if attachment.node in (each.node, None)), None):
        return known
    if outage := attachment.outage(nodes):
        return outage
    # With no pod there to ask, and no right to read Nodes, the scheduler's word is all there is.
    unknown = not attachment.pod and not nodes.may_read and "Insufficient" not in why
    if attachment.node and unknown and any(taint in why for taint in DOWN_TAINTS):
        return NodeDownError(attachment.node, "seems to be down")
    return None
