"""Starts the pod that reads a run's storage on a node that can, and removes it when it has been read."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_client.kube.connection import Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.pods import Pod
from mnist_client.messages import tell
from mnist_client.storage_pod.access import StorageAccess
from mnist_client.storage_pod.claim import Attachment, find_attachment
from mnist_client.storage_pod.manifest import reader_pod

_HOPELESS = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")
_DOWN_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
# The scheduler's words for a volume that is elsewhere, in newer and older releases.
_VOLUME_ELSEWHERE = ("PersistentVolume's node affinity", "volume node affinity conflict")
_USUAL_START_SECONDS = 2
_SILENT_SECONDS = 8


@contextmanager
def reader(
    cluster: Connection, source: StorageAccess, *, timeout: float, down: Sequence[NodeDownError] = ()
) -> Iterator[Pod]:
    """Yields the running pod, on none of the nodes that are `down`. Raises NodeDownError for another such."""
    name = f"mnist-fetch-{secrets.token_hex(3)}"
    attachment = find_attachment(cluster, source.claim) if source.claim else None
    holder = attachment.holder if attachment else None
    for each in down:
        if attachment and holder and each.node == holder.node:
            raise attachment.stranded(each)
    manifest = reader_pod(
        name,
        source,
        node=holder.node if holder else None,
        avoid={each.node for each in down},
        tolerations=_to_join(holder) if holder else (),
    )
    try:
        cluster.create(manifest)
        yield _once_running(cluster, name, timeout, attachment, down)
    finally:
        cluster.delete("pod", name)


def _to_join(holder: Pod) -> list[Json]:
    """It may be another run's, on a node with other taints or one that has been cordoned since."""
    own = [
        each for each in holder.resource["spec"].get("tolerations", []) if each.get("key") not in _DOWN_TAINTS
    ]
    return [*own, {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]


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
        if reason in _HOPELESS or pod.ended:
            raise MnistError(
                f"the pod that reads the storage cannot run ({obstacle}): check --image and the Secret"
            )
        waited = time.monotonic() - begun
        if waited > _USUAL_START_SECONDS and (outage := nodes.outage(pod)):
            raise outage
        if attachment and (outage := _keeps_unplaced(pod, attachment, nodes, down)):
            raise attachment.stranded(outage)
        if waited > timeout:
            raise MnistError(f"the pod that reads the storage has not started ({obstacle}): raise --timeout")
        if waited > _SILENT_SECONDS and obstacle != told:
            told = obstacle
            if attachment and attachment.node != pod.node and (outage := attachment.outage(nodes)):
                obstacle = f"{outage}, and claim {attachment.claim} must first be detached from it"
            where = f" on node {pod.node}" if pod.node else ""
            tell(f"Waiting up to --timeout for the pod that reads the storage{where}: {obstacle}")
        time.sleep(0.3 if waited < _SILENT_SECONDS else 1)
    raise MnistError("the pod that reads the storage was deleted: try again")


def _keeps_unplaced(
    pod: Pod, attachment: Attachment, nodes: Kubelets, down: Sequence[NodeDownError]
) -> NodeDownError | None:
    """The outage of the claim's node, if that is why the scheduler finds no node."""
    why = pod.unschedulable or ""
    if not why or not (
        attachment.holder or any(words in why for words in (*_VOLUME_ELSEWHERE, *_DOWN_TAINTS))
    ):
        return None
    if known := next((each for each in down if attachment.node in (each.node, None)), None):
        return known
    if outage := attachment.outage(nodes):
        return outage
    # With no pod there to ask, and no right to read Nodes, the scheduler's word is all there is.
    unknown = not attachment.pod and not nodes.may_read and "Insufficient" not in why
    if attachment.node and unknown and any(taint in why for taint in _DOWN_TAINTS):
        return NodeDownError(attachment.node, "seems to be down")
    return None
