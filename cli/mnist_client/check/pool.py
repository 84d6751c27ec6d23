"""Which of the matching nodes can be checked, and with how many GPUs each."""

from collections import Counter
from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_client.check.finding import Finding
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.nodes import readiness
from mnist_client.kube.pods import Pod
from mnist_client.messages import count, warn


@dataclass(frozen=True)
class Pool:
    gpus: dict[str, int]
    """The free GPUs of each node to check. 0 in a CPU check."""
    findings: list[Finding]


def find_pool(cluster: Connection, selector: str | None, *, gpu: str | None, include_cordoned: bool) -> Pool:
    nodes = cluster.items("nodes", selector=selector or "")
    if gpu and not selector:  # with a selector, a node without GPUs is a broken one
        nodes = [node for node in nodes if gpu in node["status"].get("capacity", {})]
        if not nodes:
            raise MnistError(
                f"no node offers {gpu}: check the device plugin and --gpu-resource-name, or pass --cpu"
            )
    if not nodes:
        raise MnistError(f"no node matches {selector}: see `kubectl get nodes --show-labels`")
    return survey(nodes, _live_pods(cluster) if gpu else [], gpu=gpu, include_cordoned=include_cordoned)


def survey(nodes: list[Json], pods: list[Pod], *, gpu: str | None, include_cordoned: bool) -> Pool:
    used = Counter[str | None]()
    for pod in pods:
        used[pod.node] += _gpus_of(pod, gpu or "")
    gpus, findings = {}, []
    for node in nodes:
        name, status = node["metadata"]["name"], node.get("status", {})
        ready = readiness(node)
        if ready.get("status") != "True":
            why = ready.get("message") or "its kubelet has never reported"
            message = f"the node is not ready ({why}): see `kubectl describe node {name}`"
            findings.append(Finding(kind="NeverJoined", node=name, message=message))
        elif node.get("spec", {}).get("unschedulable") and not include_cordoned:
            message = "not checked: pass --include-cordoned, or leave it out with --node-selector"
            findings.append(Finding(kind="Cordoned", node=name, message=message))
        elif gpu is None:
            gpus[name] = 0
        else:
            present, healthy = (_whole(status.get(part, {}).get(gpu)) for part in ("capacity", "allocatable"))
            if healthy < max(present, 1):
                offer = f"only {healthy} of its {count(present, 'GPU')}" if present else f"no {gpu}"
                message = f"the node offers {offer}: check its driver and device plugin"
                findings.append(Finding(kind="GpusMissing", node=name, message=message))
            if used[name]:
                message = f"other pods hold {used[name]} of its GPUs, which go unchecked: free them"
                findings.append(Finding(kind="GpusBusy", node=name, message=message))
            if healthy > used[name]:
                gpus[name] = healthy - used[name]
    return Pool(gpus, findings)


def _live_pods(cluster: Connection) -> list[Pod]:
    live = "status.phase!=Succeeded,status.phase!=Failed"
    try:
        return [Pod(each) for each in cluster.items("pods", fields=live, everywhere=True)]
    except ClusterError as error:
        if not error.forbidden:
            raise
    warn("you may not list other namespaces' pods, so a node whose GPUs they hold will show as never joined")
    return [Pod(each) for each in cluster.items("pods", fields=live)]


def _gpus_of(pod: Pod, gpu: str) -> int:
    """As the scheduler counts: init containers run before the others, but sidecars run beside them."""

    def asked(container: Json) -> int:
        return _whole(container.get("resources", {}).get("limits", {}).get(gpu))

    spec = pod.resource["spec"]
    first = spec.get("initContainers", [])
    together = [*spec["containers"], *(each for each in first if each.get("restartPolicy") == "Always")]
    return max([sum(map(asked, together)), *map(asked, first)])


def _whole(quantity: str | None) -> int:
    # The API server writes 1000 as 1k.
    return int(str(quantity or 0).replace("k", "000").replace("M", "000000"))
