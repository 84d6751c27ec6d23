"""Runs the probe on the pool, again without the nodes that break it, and leaves nothing behind."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydantic import ValidationError

from mnist_api.check import Message, Reading
from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.names import CONTAINER
from mnist_api.reasons import Reason
from mnist_client.check import faulty_nodes
from mnist_client.check.finding import Finding
from mnist_client.check.manifest import CHECK_LABEL, Orders, round_manifest
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.pods import Pod
from mnist_client.kube.runs import NO_OPERATOR, OPERATOR_PATIENCE_SECONDS, RESOURCE, RunResource, get_run
from mnist_client.messages import count, tell, warn

# The fault of the request or of the cluster, and of no node.
_UNUSABLE = (
    Reason.INVALID_SPEC,
    Reason.CREATE_REFUSED,
    Reason.PODS_REFUSED,
    Reason.SECRET_MISSING,
    Reason.INVALID_CONFIG,
    Reason.INVALID_DATA,
)
# The nodes are named, so no autoscaler will help.
_UNSCHEDULABLE_SECONDS = 15
# From the last container's start: time to import torch, and for DNS to forget a miss.
_LEAST_MEETING_SECONDS = 90
_CLEANUP_SECONDS = 60
_SILENT_SECONDS = 15
_USUAL_START_SECONDS = 3


@dataclass
class Outcome:
    rounds: list[list[Reading]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def check_pool(cluster: Connection, gpus: Mapping[str, int], orders: Orders) -> Outcome:
    """A run has as many GPUs on each node. So all nodes first train together with the fewest that one has,
    and then those that have more train with their equals.
    """
    outcome = Outcome()
    for number in sorted(set(gpus.values())):
        if number == min(gpus.values()):
            nodes = set(gpus)
        else:
            nodes = {reading.node for readings in outcome.rounds for reading in readings}
            nodes = {node for node in nodes if gpus[node] == number}
        _measure(cluster, sorted(nodes), number, orders, outcome)
    return outcome


def _measure(cluster: Connection, nodes: list[str], gpus: int, orders: Orders, outcome: Outcome) -> None:
    if not nodes:
        return
    readings, findings = _round(cluster, nodes, gpus, orders)
    if readings:
        outcome.rounds.append(readings)
        return
    if len(nodes) == 1:
        findings = [finding.replace(node=nodes[0]) for finding in findings]
    for finding in findings:
        tell(f"{f'Leaving out {finding.node}' if finding.node else 'Splitting the nodes'}: {finding.message}")
    if blamed := {finding.node for finding in findings} & set(nodes):
        outcome.findings += findings
        _measure(cluster, [node for node in nodes if node not in blamed], gpus, orders, outcome)
        return
    # All ranks wait when an all-reduce hangs, and none can say for whom.
    known = len(outcome.findings)
    for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
        _measure(cluster, half, gpus, orders, outcome)
    if len(outcome.findings) == known:
        together = f"{', '.join(nodes)} fail together, though each half of them works"
        outcome.findings += [each.replace(message=f"{together}: {each.message}") for each in findings]


def _round(
    cluster: Connection, nodes: Sequence[str], gpus: int, orders: Orders
) -> tuple[list[Reading], list[Finding]]:
    name = f"check-{secrets.token_hex(3)}"
    each = count(gpus, "GPU") if gpus else count(orders.workers_per_node, "CPU worker")
    tell(f"Training for {orders.duration:g} s on {count(len(nodes), 'node')} with {each} each, as run {name}")
    kubelets = Kubelets(cluster)
    with _passing_run(cluster, kubelets, name, round_manifest(name, nodes, gpus, orders)) as run:
        try:
            if findings := _wait(cluster, kubelets, run, nodes, orders):
                return [], findings
            readings = [message.reading for message in _messages(cluster, kubelets, run) if message.reading]
        except NodeDownError as outage:
            return [], faulty_nodes.down([outage], [])
        if len(readings) != len(nodes) * (gpus or orders.workers_per_node):
            raise MnistError(
                "worker 0's log lacks some readings: use a trainer image of this plugin's version"
            )
        return readings, []


@contextmanager
def _passing_run(cluster: Connection, kubelets: Kubelets, name: str, manifest: Json) -> Iterator[RunResource]:
    """A create that failed may have made the run, even with AlreadyExists, as kubectl tries again itself."""
    refused = False
    try:
        try:
            created = cluster.create(manifest)
        except ClusterError as error:
            refused = error.unknown_kind or error.forbidden
            raise
        yield RunResource(created)
    finally:
        if not refused:
            _remove(cluster, kubelets, name)


def _wait(
    cluster: Connection, kubelets: Kubelets, run: RunResource, nodes: Sequence[str], orders: Orders
) -> list[Finding]:
    """Empty once the run has succeeded."""
    begun, size = time.monotonic(), run.spec["workers"]
    node_of: dict[int, str] = {}  # outlives the pods
    placeable, all_started, met, told = begun, None, False, None
    while (status := get_run(cluster, run.name).status).phase != "Succeeded":
        pods = [pod for pod in map(Pod, cluster.items("pods", selector=run.pod_selector)) if pod.attempt == 0]
        node_of |= {pod.worker: pod.node for pod in pods if pod.node}
        now = time.monotonic()
        placeable = placeable if any(pod.unschedulable for pod in pods) else now
        if status.phase is None and not pods and now > begun + OPERATOR_PATIENCE_SECONDS:
            raise MnistError(NO_OPERATOR)
        if status.reason in _UNUSABLE:
            raise MnistError(f"the check cannot run: {status.message}")
        # Whatever a survivor reports of a dead node is only an echo.
        doubtful = [pod for pod in pods if status.last_failure or not (pod.ready or pod.ended)]
        if (status.last_failure or now > begun + _USUAL_START_SECONDS) and (
            outages := kubelets.outages(doubtful)
        ):
            return faulty_nodes.down(outages, pods)
        if status.last_failure:
            return faulty_nodes.failed(node_of, status.last_failure)
        if all_started is None and sum(pod.started for pod in pods) == size:
            all_started = now
        if all_started is None:
            slow = sorted({pod.node for pod in pods if pod.node and not pod.started})
            if slow and now > begun + _SILENT_SECONDS and (news := (slow, status.reason)) != told:
                tell(f"Waiting up to --join-timeout for {', '.join(slow)}: {status.message}")
                told = news
            late = now > begun + orders.join_timeout
            if late and (findings := faulty_nodes.unstarted(pods, orders.join_timeout)):
                return findings
            if late and len(pods) < size:
                raise MnistError(
                    f"the workers were not created ({status.message}): mend that, or raise --join-timeout"
                )
            if late or now > placeable + _UNSCHEDULABLE_SECONDS:
                return faulty_nodes.unplaced(nodes, pods)
        elif not met and now > max(begun + orders.join_timeout, all_started + _LEAST_MEETING_SECONDS):
            calls = [
                each.missing_workers
                for each in _messages(cluster, kubelets, run)
                if each.missing_workers is not None
            ]
            if missing := calls[-1] if calls else [0]:
                return faulty_nodes.unmet(node_of, missing)
            met = True
        elif now > all_started + orders.longest_seconds + _CLEANUP_SECONDS:
            raise MnistError("the run has outlived its deadline: check that the operator is running")
        time.sleep(1)
    return []


def _messages(cluster: Connection, kubelets: Kubelets, run: RunResource) -> list[Message]:
    first = [
        pod
        for pod in map(Pod, cluster.items("pods", selector=run.pod_selector))
        if pod.worker == pod.attempt == 0
    ]
    if not first:
        return []
    try:
        with kubelets.reaching(first[0]) as there:
            return Message.all_in(there.log(first[0].name, container=CONTAINER))
    except ValidationError:
        raise MnistError("the readings make no sense: use a trainer image of this plugin's version") from None


def _remove(cluster: Connection, kubelets: Kubelets, name: str) -> None:
    """Waits for the pods to go, because the next round or the user's run needs their GPUs."""
    begun = time.monotonic()
    try:
        cluster.delete(RESOURCE, name)
        while pods := [Pod(each) for each in cluster.items("pods", selector=f"{CHECK_LABEL}={name}")]:
            # A dead node would never confirm the end of a pod, and one that never started holds nothing.
            slow = time.monotonic() > begun + _USUAL_START_SECONDS
            down = {outage.node for outage in kubelets.outages(pods)} if slow else set()
            if idle := [pod.name for pod in pods if not pod.started or pod.node in down]:
                cluster.delete("pods", *idle, force=True)
            if time.monotonic() > begun + _CLEANUP_SECONDS:
                warn(f"pod {pods[0].name} is deleted, but node {pods[0].node} has not ended it: check it")
                return
            time.sleep(0.5)
    except ClusterError as error:
        warn(f"could not clean up ({error}): run `kubectl delete mnist {name}`")
