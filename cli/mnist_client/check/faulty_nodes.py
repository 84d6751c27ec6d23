"""A round cannot go on: which nodes must be left out, so that the others get their verdict? Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mnist_api.reasons import Reason
from mnist_api.status import Failure
from mnist_client.check.assessment import Finding
from mnist_client.kube.nodes import NodeDownError
from mnist_client.kube.objects import Pod

# These follow from a fault elsewhere, or are the cluster's own doing.
_NOBODYS_FAULT = (Reason.PEER_LOST, Reason.DEADLINE_EXCEEDED, Reason.YIELDED, Reason.SPEC_CHANGED)


def down(outages: Sequence[NodeDownError], pods: Sequence[Pod]) -> list[Finding]:
    unstarted = {pod.node for pod in pods} - {pod.node for pod in pods if pod.started}
    return [
        Finding(
            kind="NeverJoined" if each.node in unstarted else "Failed",
            node=each.node,
            message=f"the node {each.state}: check its power, network and kubelet",
        )
        for each in outages
    ]


def unplaced(nodes: Sequence[str], pods: Sequence[Pod]) -> list[Finding]:
    """Those with the fewest workers: as workers are spread evenly, they hold the others up."""
    placed = Counter(pod.node for pod in pods)
    fewest = min(placed[node] for node in nodes)
    why = next((pod.unschedulable for pod in pods if pod.unschedulable), "no reason given").rstrip(".")
    fix = "pass --toleration KEY" if "untolerated taint" in why else "free the node, or ask for less"
    message = f"no worker could be placed on it ({why}): {fix}"
    return _never_joined([node for node in nodes if placed[node] == fewest], message)


def unstarted(pods: Sequence[Pod], seconds: float) -> list[Finding]:
    findings = {}
    for pod in pods:
        if pod.node and not pod.started:
            why = ": ".join(filter(None, pod.waiting)) if pod.waiting else "its kubelet has not answered"
            message = (
                f"its worker did not start in {seconds:g} s ({why}): check the node, or raise --join-timeout"
            )
            findings[pod.node] = Finding(kind="NeverJoined", node=pod.node, message=message)
    return list(findings.values())


def unmet(node_of: Mapping[int, str], missing: Sequence[int]) -> list[Finding]:
    """All workers run, but `missing` have not reached worker 0."""
    host, others = node_of[0], set(node_of.values()) - {node_of[0]}
    absent = {node_of[worker] for worker in missing}
    fix = "check its network, cluster DNS and network policies"
    if 0 in missing or (len(others) > 1 and others <= absent):
        return _never_joined([host], f"no other worker could reach its worker: {fix}")
    return _never_joined(sorted(absent), f"its worker ran, but did not reach the one on {host}: {fix}")


def failed(node_of: Mapping[int, str], failure: Failure) -> list[Finding]:
    nobody = failure.worker is None or failure.reason in _NOBODYS_FAULT
    node = None if nobody else node_of.get(failure.worker or 0)
    return [Finding(kind="Failed", node=node, message=f"{failure.reason}: {failure.message}")]


def _never_joined(nodes: Sequence[str], message: str) -> list[Finding]:
    return [Finding(kind="NeverJoined", node=node, message=message) for node in nodes]
