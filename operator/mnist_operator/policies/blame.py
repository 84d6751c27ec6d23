"""Which failures are a node's doing, and which nodes does the run keep away from?"""

import re
from collections import Counter

from mnist_api.findings import Kind
from mnist_api.reasons import CHARGED, Reason
from mnist_api.rounds import fault_in
from mnist_api.status import NodeFault, Status
from mnist_operator.observed import Observed
from mnist_operator.policies.cause import Cause

_BLAMES_TO_AVOID = 2
_MOST_REMEMBERED = 64
# Running out of memory would happen on any node, and only worker 0 has to store.
_THE_RUNS_OWN = {Reason.OUT_OF_MEMORY, Reason.GPU_OUT_OF_MEMORY, Reason.STORAGE_FAILED}
_BLAMED = (CHARGED - _THE_RUNS_OWN) | {Reason.NODE_REFUSED, Reason.START_TIMEOUT}
_HARDWARE = re.compile(
    r"CUDA(?! error: device-side assert|_LAUNCH_BLOCKING)|NCCL|CUBLAS|(?i:cudnn)|NVML|NVIDIA driver|\bECC\b|"
    r"Input/output error|No space left|Stale file handle|Transport endpoint"
)


def sounds_like_hardware(message: str) -> bool:
    return bool(_HARDWARE.search(message))


def record(status: Status, cause: Cause) -> Status:
    if cause.node is None or cause.is_witness or cause.reason not in _BLAMED:
        return status
    return against(status, cause.node, " ".join(filter(None, (cause.reason.value, fault_in(cause.message)))))


def slowness(rank: int | None) -> str:
    """The fault of a node on which that rank stays a straggler."""
    return f"{Kind.STRAGGLER} rank {rank}"


def for_slowness(status: Status, node: str, rank: int | None) -> Status:
    """It has been watched for minutes, so once is enough."""
    return against(status, node, slowness(rank), _BLAMES_TO_AVOID)


def against(status: Status, node: str, fault: str, times: int = 1) -> Status:
    same = [each for each in status.node_faults if (each.node, each.fault) == (node, fault)]
    new = NodeFault(node=node, fault=fault, count=times + sum(each.count for each in same))
    faults = [*(each for each in status.node_faults if each not in same), new][-_MOST_REMEMBERED:]
    avoided = sorted(node for node, count in blames(faults).items() if count >= _BLAMES_TO_AVOID)
    return status.replace(node_faults=faults, avoided_nodes=avoided)


def why_avoided(status: Status, node: str) -> str:
    """What follows the node's name."""
    last = next((each.fault for each in reversed(status.node_faults) if each.node == node), "")
    kind, _, rank = last.partition(" ")
    return f"kept {rank} slower than the others" if kind == Kind.STRAGGLER else "was blamed twice"


def move(before: Status, after: Status, observed: Observed) -> Cause | None:
    """Restarts in place would keep a worker on a node that has just been blamed for the second time.

    Only the scheduler knows who has room, so it is asked once, if any other node could take the worker.
    """
    for node in sorted(set(after.avoided_nodes) - set(before.avoided_nodes)):
        nodes = observed.nodes
        tolerated = set(nodes[node].taints) if nodes and node in nodes else set()
        others = (each for name, each in (nodes or {}).items() if name not in after.avoided_nodes)
        if nodes is None or any(each.ready and set(each.taints) <= tolerated for each in others):
            return Cause(Reason.MOVED, f"leaving node {node}, which was blamed twice")
    return None


def blames(faults: list[NodeFault]) -> Counter[str]:
    """Counts the failures of each node. A fault that also came on another node is the run's own."""
    nodes_with = Counter(each.fault for each in faults)
    counts: Counter[str] = Counter()
    for each in faults:
        counts[each.node] += each.count if nodes_with[each.fault] == 1 else 0
    return counts
