"""Where a claim can be mounted, and which claims the operator has made for a run."""

from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_api.names import NAME_LABEL
from mnist_client.kube.connection import Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.objects import KubeObject
from mnist_client.kube.pods import Pod, list_pods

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

    def unreachable(self, down: NodeDownError) -> MnistError:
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
    users = [pod for pod in list_pods(cluster) if pod.node and name in pod.claims]
    # A pod that waits on another node has not got the volume, and one on a lost node looks alive.
    pod = max(
        users,
        key=lambda pod: (pod.phase == "Running", not pod.ended, not pod.deleted, pod.created),
        default=None,
    )
    selected = claim.get("metadata", {}).get("annotations", {}).get(_SELECTED_NODE)
    return Attachment(claim=name, node=pod.node if pod else selected, pod=pod)


def own_claims(cluster: Connection, name: str) -> list[KubeObject]:
    """Those that the operator has made for runs of this name."""
    # Compared here: the label of a long name is its start and a hash.
    return [
        claim
        for claim in map(KubeObject, cluster.items("persistentvolumeclaims", selector=NAME_LABEL))
        if (label := claim.labels[NAME_LABEL]) == name or (len(name) > 63 and label[:54] == name[:54])
    ]


def only_claim(claims: list[KubeObject], name: str) -> KubeObject | None:
    if len(claims) > 1:
        choices = " or ".join(claim.name for claim in claims)
        raise MnistError(f"{len(claims)} deleted runs were named {name}: pass --claim {choices}")
    return claims[0] if claims else None
