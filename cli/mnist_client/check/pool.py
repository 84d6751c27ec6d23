"""Which of the matching nodes can be checked, and with how many GPUs each."""

from collections import Counter
from collections.abc import Iterator

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.quantity import quantity
from mnist_client.check.assessment import Finding
from mnist_client.check.request import Check
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.objects import KubeObject, Pod
from mnist_client.messages import count, warn


def find_pool(cluster: Connection, request: Check) -> tuple[dict[str, int], list[Finding]]:
    """The free GPUs of each node to check, 0 in a CPU check, and what is wrong with the nodes already."""
    gpu = None if request.cpu else request.gpu_resource_name
    nodes, used = _matching_nodes(cluster, request.node_selector, gpu), Counter[str | None]()
    for pod in _live_pods(cluster) if gpu else []:
        used[pod.node] += _gpus_of(pod, request.gpu_resource_name)
    free, findings = {}, []
    for node in nodes:
        if not node.ready:
            why = node.condition("Ready").get("message") or "its kubelet has never reported"
            message = f"the node is not ready ({why}): see `kubectl describe node {node.name}`"
            findings.append(Finding(kind="NeverJoined", node=node.name, message=message))
        elif node.spec.get("unschedulable") and not request.include_cordoned:
            message = "not checked: pass --include-cordoned, or leave it out with --node-selector"
            findings.append(Finding(kind="Cordoned", node=node.name, message=message))
        elif gpu is None:
            free[node.name] = 0
        else:
            findings += _unchecked_gpus(node, gpu, used[node.name])
            if (number := _offered(node, "allocatable", gpu) - used[node.name]) > 0:
                free[node.name] = number
    return free, findings


def _matching_nodes(cluster: Connection, selector: str | None, gpu: str | None) -> list[KubeObject]:
    nodes = [KubeObject(each) for each in cluster.items("nodes", selector=selector or "")]
    if gpu and not selector:  # with a selector, a node without GPUs is a broken one
        nodes = [node for node in nodes if gpu in node.raw_status.get("capacity", {})]
        if not nodes:
            raise MnistError(
                f"no node offers {gpu}: check the device plugin and --gpu-resource-name, or pass --cpu"
            )
    if not nodes:
        raise MnistError(f"no node matches {selector}: see `kubectl get nodes --show-labels`")
    return nodes


def _unchecked_gpus(node: KubeObject, gpu: str, used: int) -> Iterator[Finding]:
    present, healthy = _offered(node, "capacity", gpu), _offered(node, "allocatable", gpu)
    if healthy < max(present, 1):
        offer = f"only {healthy} of its {count(present, 'GPU')}" if present else f"no {gpu}"
        message = f"the node offers {offer}: check its driver and device plugin"
        yield Finding(kind="GpusMissing", node=node.name, message=message)
    if used:
        message = f"other pods hold {used} of its GPUs, which go unchecked: free them"
        yield Finding(kind="GpusBusy", node=node.name, message=message)


def _offered(node: KubeObject, part: str, gpu: str) -> int:
    return int(quantity(node.raw_status.get(part, {}).get(gpu, "0")))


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
        return int(quantity(container.get("resources", {}).get("limits", {}).get(gpu, "0")))

    first = pod.spec.get("initContainers", [])
    together = [*pod.spec["containers"], *(each for each in first if each.get("restartPolicy") == "Always")]
    return max([sum(map(asked, together)), *map(asked, first)])
