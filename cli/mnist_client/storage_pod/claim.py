"""Where a claim can be mounted, and which claims the operator has made for a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_api.names import NAME_LABEL, name_label
from mnist_api.pod import DOWN_TAINTS, SELECTED_NODE_ANNOTATION, VOLUME_ELSEWHERE
from mnist_client.kube.connection import Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.objects import KubeObject, Pod, list_pods

_UNNAMED_TAINT = "untolerated taint(s)"  # all that newer schedulers say
_OTHER_OBSTACLES = ("Insufficient", "Too many pods", "were unschedulable")


@dataclass(frozen=True, kw_only=True)
class Attachment:
    """Of a claim that only one node can mount at a time."""

    claim: str
    node: str | None
    """Where it is or last was, as far as can be told without the right to read volumes."""
    pod: Pod | None
    """The pod that has or had it there."""
    known_outage: NodeDownError | None

    @property
    def holder(self) -> Pod | None:
        return self.pod if self.pod and not self.pod.ended else None

    def require_reachable(self, waiting: Pod, kubelets: Kubelets) -> None:
        """Raises if the scheduler finds no node for the pod because the claim's node is down."""
        why = waiting.unschedulable or ""
        is_tainted = any(taint in why for taint in (*DOWN_TAINTS, _UNNAMED_TAINT))
        if not why or not (self.holder or is_tainted or VOLUME_ELSEWHERE.search(why)):
            return
        if outage := self.known_outage or self._outage(kubelets):
            raise _unreachable(self.claim, outage)
        # With no pod there to ask, and no right to read Nodes, the scheduler's word is all there is.
        may_be_other = any(each in why for each in _OTHER_OBSTACLES)
        if self.node and is_tainted and not (self.pod or kubelets.may_read or may_be_other):
            raise _unreachable(self.claim, NodeDownError(self.node, "seems to be down"))

    def why_detaching(self, waiting: Pod, kubelets: Kubelets) -> str | None:
        outage = self.node != waiting.node and self._outage(kubelets)
        return f"{outage}, and claim {self.claim} must first be detached from it" if outage else None

    def _outage(self, kubelets: Kubelets) -> NodeDownError | None:
        return (self.pod and kubelets.outage(self.pod)) or (kubelets.marked(self.node) if self.node else None)


def find_attachment(cluster: Connection, name: str, down: Sequence[NodeDownError]) -> Attachment | None:
    """None if any node can mount the claim. Raises if a pod holds it on a node that is `down`."""
    if (claim := cluster.get("persistentvolumeclaim", name)) is None:
        raise MnistError(f"there is no claim {name} in this namespace: check its name, and -n")
    if "ReadWriteMany" in claim["spec"]["accessModes"]:
        return None
    users = [pod for pod in list_pods(cluster) if pod.node and name in pod.claims]
    # A pod that waits on another node has not got the volume, and one on a lost node looks alive.
    pod = max(
        users,
        key=lambda pod: (pod.phase == "Running", not pod.ended, not pod.deleted, pod.created),
        default=None,
    )
    node = pod.node if pod else KubeObject(claim).annotations.get(SELECTED_NODE_ANNOTATION)
    outage = next((each for each in down if node in (each.node, None)), None)
    if outage and pod and not pod.ended:
        raise _unreachable(name, outage)
    return Attachment(claim=name, node=node, pod=pod, known_outage=outage)


def _unreachable(claim: str, outage: NodeDownError) -> MnistError:
    fix = "try again when the node is back, or when its volume has been detached"
    return MnistError(f"{outage}, and claim {claim} is tied to it: {fix}")


def own_claims(cluster: Connection, name: str) -> list[KubeObject]:
    """Those that the operator has made for runs of this name."""
    claims = map(KubeObject, cluster.items("persistentvolumeclaims", selector=NAME_LABEL))
    return [claim for claim in claims if claim.labels[NAME_LABEL] == name_label(name)]


def only_claim(claims: list[KubeObject], name: str) -> KubeObject | None:
    if len(claims) > 1:
        choices = " or ".join(claim.name for claim in claims)
        raise MnistError(f"{len(claims)} deleted runs were named {name}: pass --claim {choices}")
    return claims[0] if claims else None
