"""Where a claim can be mounted."""

from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_client.kube.connection import Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.pods import Pod

_SELECTED_NODE = "volume.kubernetes.io/selected-node"


@dataclass(frozen=True, kw_only=True)
class Attachment:
    """Of a claim that only one node can mount at a time."""

    claim: str
    node: str | None
    """Where it is or last was, as far as can be told without the right to read volumes."""
    pod: Pod | None
    """The pod that has or had it there."""

    @property
    def holder(self) -> Pod | None:
        return self.pod if self.pod and not self.pod.ended else None

    def outage(self, nodes: Kubelets) -> NodeDownError | None:
        return (self.pod and nodes.outage(self.pod)) or (nodes.marked(self.node) if self.node else None)

    def stranded(self, down: NodeDownError) -> MnistError:
        return MnistError(
            f"{down}, and claim {self.claim} is tied to it: "
            "fetch again when the node is back, or when its volume has been detached"
        )


def find_attachment(cluster: Connection, name: str) -> Attachment | None:
    """None if any node can mount the claim."""
    if (claim := cluster.get("persistentvolumeclaim", name)) is None:
        raise MnistError(f"there is no claim {name} in this namespace: check -n and --claim")
    if "ReadWriteMany" in claim["spec"]["accessModes"]:
        return None
    users = [pod for pod in map(Pod, cluster.items("pods")) if pod.node and name in pod.claims]
    # A pod that waits on another node has not got the volume, and one on a lost node looks alive.
    pod = max(
        users,
        key=lambda pod: (pod.phase == "Running", not pod.ended, not pod.deleted, pod.created),
        default=None,
    )
    selected = claim.get("metadata", {}).get("annotations", {}).get(_SELECTED_NODE)
    return Attachment(claim=name, node=pod.node if pod else selected, pod=pod)
