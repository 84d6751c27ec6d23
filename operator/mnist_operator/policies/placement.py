"""Why has a worker no node? Reads the scheduler's count of the nodes that it turned down."""

import re
from datetime import datetime, timedelta

from mnist_api.pod import DOWN_TAINTS, VOLUME_ELSEWHERE, without_preemption
from mnist_api.reasons import Reason
from mnist_api.worker import one_line
from mnist_operator.observed import NO_DEVICES, Observed, WorkerPod
from mnist_operator.policies.cause import Cause, listed
from mnist_operator.policies.claims import SHARE, claim_missing, needs_one_node, serves_one_node
from mnist_operator.training import Training

CLAIM_PATIENCE = timedelta(seconds=8)

_FIXES = {
    r"device class \S+ does not exist": "set gpuDeviceClass to one that `kubectl get deviceclasses` lists",
    rf"Insufficient \S+/|{NO_DEVICES}": (
        "wait for other runs, lower workers or gpusPerWorker, or add GPU nodes"
    ),
    r"Insufficient [^/\s]+(\s|$)": "lower spec.resources, or add nodes",
    r"node affinity/selector": "correct spec.nodeSelector, or label the nodes",
    r"were unschedulable": "uncordon a node",
}
# Since 1.35 the scheduler does not name the taint.
_TAINTED = re.compile(r"untolerated taint(?: \{([^:]*))?")
_NO_POOLS_TAINTS = ("node.kubernetes.io/", "node-role.kubernetes.io/control-plane")


def obstacle(training: Training, workers: list[WorkerPod], observed: Observed, now: datetime) -> Cause | None:
    claim, name = observed.claim, training.claim_name
    nodes = {worker.node for worker in workers if worker.node}
    if needs_one_node(training, claim) and len(nodes) > 1 and not all(each.started_at for each in workers):
        message = f"the workers are on {len(nodes)} nodes, but only one can mount claim {name}: {SHARE}"
        return Cause(Reason.CLAIM_NOT_SHARED, message)

    unplaced = [worker for worker in workers if worker.node is None]
    if unplaced and (missing := claim_missing(training, claim)):
        return missing
    for worker in unplaced:
        if worker.unschedulable is not None and "PersistentVolumeClaims" not in worker.unschedulable:
            count = without_preemption(worker.unschedulable).rstrip(". ")
            return _unschedulable(training, worker, count, observed, peers_placed=bool(nodes))

    if unplaced and not training.is_served and (no_volume := unbound(training, observed, now)):
        return no_volume
    for worker in unplaced:  # a claim of the user's own podTemplate
        waited = now >= worker.created + 2 * CLAIM_PATIENCE
        if waited and "PersistentVolumeClaims" in (worker.unschedulable or ""):
            message = f"a claim of worker {worker.index} has no volume: see `kubectl get pvc`"
            return Cause(Reason.CLAIM_UNBOUND, message, worker.index)
    return None


def unbound(training: Training, observed: Observed, now: datetime) -> Cause | None:
    if (claim := observed.claim) is None or claim.bound or now < claim.created + CLAIM_PATIENCE:
        return None
    warning = observed.warnings.get(claim.uid)
    detail = f" ({warning.message})" if warning else ""
    fix = "check its storage class and access modes, or provide a volume"
    return Cause(Reason.CLAIM_UNBOUND, f"claim {training.claim_name} has no volume{detail}: {fix}")


def _unschedulable(
    training: Training, worker: WorkerPod, count: str, observed: Observed, *, peers_placed: bool
) -> Cause:
    claim, name, index = observed.claim, training.claim_name, worker.index
    elsewhere, one_node = VOLUME_ELSEWHERE.search(count), needs_one_node(training, claim)
    down = _down_nodes(worker, count, observed)

    if not peers_placed and (home := _down_node_of_claim(training, count, down, observed)):
        message = (
            f"claim {name} is tied to {home}, which is down ({one_line(count, 400)}): bring the node back; "
            f"so that a run can leave a dead node, {SHARE}"
        )
        return Cause(Reason.UNSCHEDULABLE, message, index)
    if one_node and ("pod affinity" in count or (elsewhere and peers_placed)):
        message = f"claim {name} keeps all workers on one node, which cannot take worker {index}"
        return Cause(Reason.CLAIM_NOT_SHARED, f"{message}: {SHARE}", index)

    # Each fix that applies: in a mixed cluster, only the user knows which nodes were meant.
    fact, fixes = f"no node fits worker {index}", []
    if down:
        fact += f", and {listed('node', down)} {'is' if len(down) == 1 else 'are'} down"
        fixes.append("bring back or replace what is down")
    elif observed.nodes is None and _names_down_taint(count):
        fact += ", and a node is down"
        fixes.append("find it with `kubectl get nodes`, and bring it back or replace it")
    fixes += [fix for sign, fix in _FIXES.items() if re.search(sign, count)]
    if taint_fix := _taint_fix(count, observed):
        fixes.append(taint_fix)
    fix = "; or ".join(fixes) or "change the spec, or add nodes"
    if one_node and peers_placed:
        fix += f"; claim {name} keeps all workers on one node, so to spread them {SHARE}"
    return Cause(Reason.UNSCHEDULABLE, f"{fact} ({one_line(count, 400)}): {fix}", index)


def _down_node_of_claim(training: Training, count: str, down: list[str], observed: Observed) -> str | None:
    """The node that the claim's volume cannot leave, if that is down."""
    if not serves_one_node(training, observed.claim):
        return None
    home = observed.claim.node if observed.claim else None
    if home in down:
        return f"node {home}"
    # Where nodes are merely full, this may be a disk that any node of its zone can attach.
    if not VOLUME_ELSEWHERE.search(count) or "Insufficient" in count:
        return None
    if home is None:
        return listed("node", down) if down else None
    is_down = _names_down_taint(count) if observed.nodes is None else observed.is_down(home)
    return f"node {home}" if is_down else None


def _down_nodes(worker: WorkerPod, count: str, observed: Observed) -> list[str]:
    """Those that the worker could use if they were up."""
    if not _TAINTED.search(count):
        return []
    down = {name: node for name, node in (observed.nodes or {}).items() if not node.ready}
    return sorted(name for name, node in down.items() if worker.node_selector.items() <= node.labels.items())


def _names_down_taint(count: str) -> bool:
    return any(key in DOWN_TAINTS for key in _TAINTED.findall(count))


def _taint_fix(count: str, observed: Observed) -> str | None:
    """A pool's taint is one to bear, unlike that of a node in trouble."""
    fix, keys = "add the pool's taint to spec.tolerations", _TAINTED.findall(count)
    if "" in keys and observed.nodes is None:
        return f"if `kubectl get nodes` shows none that is down, {fix}"
    if "" in keys:
        keys += [key for node in (observed.nodes or {}).values() if node.ready for key in node.taints]
    return fix if any(key and not key.startswith(_NO_POOLS_TAINTS) for key in keys) else None
