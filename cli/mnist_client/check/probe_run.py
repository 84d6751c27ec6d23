"""One round of a check: creates its run, waits for its readings or a fault, and leaves nothing behind."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from mnist_api.check import Message, Reading
from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.names import CONTAINER
from mnist_api.reasons import Reason
from mnist_api.status import Status
from mnist_client.check import faulty_nodes
from mnist_client.check.assessment import Finding
from mnist_client.check.manifest import CHECK_LABEL, deadline_seconds, round_manifest
from mnist_client.check.request import Check
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.objects import Pod, list_pods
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
_QUIET_SECONDS = 15
_USUAL_START_SECONDS = 3


class ProbeRun:
    def __init__(self, cluster: Connection, request: Check, spec: Json, gpus: int, nodes: list[str]) -> None:
        self._cluster, self._kubelets = cluster, Kubelets(cluster)
        self._request, self._gpus, self._nodes = request, gpus, nodes
        self._name = f"check-{secrets.token_hex(3)}"
        self._manifest = round_manifest(self._name, nodes, gpus, request, spec)
        self._node_of: dict[int, str] = {}  # by worker, and it outlives the pods
        # In seconds since the run was created.
        self._placeable_at = 0.0
        self._all_started_at: float | None = None
        self._have_met = False
        self._told: object = None

    def measure(self) -> tuple[list[Reading], list[Finding]]:
        """Each device's reading, or else what went wrong."""
        duration, nodes, workers = self._request.duration, len(self._nodes), self._request.workers_per_node
        each = count(self._gpus, "GPU") if self._gpus else count(workers, "CPU worker")
        tell(f"Training for {duration:g} s on {count(nodes, 'node')} with {each} each, as run {self._name}")
        with self._temporary_run() as run:
            try:
                if findings := self._wait(run):
                    return [], findings
                readings = [message.reading for message in self._messages(run) if message.reading]
            except NodeDownError as outage:
                return [], faulty_nodes.down([outage], [])
        if len(readings) != nodes * (self._gpus or workers):
            raise MnistError(
                "worker 0's log lacks some readings: use a trainer image of this plugin's version"
            )
        return readings, []

    @contextmanager
    def _temporary_run(self) -> Iterator[RunResource]:
        """A failed create may have made the run, even with AlreadyExists, as kubectl retries by itself."""
        refused = False
        try:
            try:
                created = self._cluster.create(self._manifest)
            except ClusterError as error:
                refused = error.unknown_kind or error.forbidden
                raise
            yield RunResource(created)
        finally:
            if not refused:
                self._remove()

    def _wait(self, run: RunResource) -> list[Finding]:
        """Empty once the run has succeeded."""
        begun = time.monotonic()
        while (status := get_run(self._cluster, run.name).status).phase != "Succeeded":
            pods, waited = self._pods(run), time.monotonic() - begun
            self._node_of |= {pod.worker: pod.node for pod in pods if pod.node}
            if self._all_started_at is None and sum(pod.started for pod in pods) == run.spec["workers"]:
                self._all_started_at = waited
            if findings := (
                self._failures(status, pods, waited)
                or self._late_to_start(run, status, pods, waited)
                or self._late_to_meet(run, waited)
            ):
                return findings
            time.sleep(1)
        return []

    def _failures(self, status: Status, pods: list[Pod], waited: float) -> list[Finding]:
        if status.phase is None and not pods and waited > OPERATOR_PATIENCE_SECONDS:
            raise MnistError(NO_OPERATOR)
        if status.reason in _UNUSABLE:
            raise MnistError(f"the check cannot run: {status.message}")
        if status.last_failure:  # a dead node comes first, as it is the cause of what the survivors report
            down = faulty_nodes.down(self._kubelets.outages(pods), pods)
            return down or faulty_nodes.failed(self._node_of, status.last_failure)
        doubtful = [pod for pod in pods if waited > _USUAL_START_SECONDS and not (pod.ready or pod.ended)]
        return faulty_nodes.down(self._kubelets.outages(doubtful), pods)

    def _late_to_start(
        self, run: RunResource, status: Status, pods: list[Pod], waited: float
    ) -> list[Finding]:
        if self._all_started_at is not None:
            return []
        if not any(pod.unschedulable for pod in pods):
            self._placeable_at = waited
        slow = sorted({pod.node for pod in pods if pod.node and not pod.started})
        if slow and waited > _QUIET_SECONDS and (slow, status.reason) != self._told:
            self._told = slow, status.reason
            tell(f"Waiting up to --join-timeout for {', '.join(slow)}: {status.message}")
        late = waited > self._request.join_timeout
        if late and slow:
            return faulty_nodes.unstarted(pods, self._request.join_timeout)
        if late and len(pods) < run.spec["workers"]:
            raise MnistError(
                f"the workers were not created ({status.message}): mend that, or raise --join-timeout"
            )
        if late or waited > self._placeable_at + _UNSCHEDULABLE_SECONDS:
            return faulty_nodes.unplaced(self._nodes, pods)
        return []

    def _late_to_meet(self, run: RunResource, waited: float) -> list[Finding]:
        if (started := self._all_started_at) is None:
            return []
        if not self._have_met and waited > max(self._request.join_timeout, started + _LEAST_MEETING_SECONDS):
            calls = [each.missing_workers for each in self._messages(run) if each.missing_workers is not None]
            if missing := calls[-1] if calls else [0]:
                return faulty_nodes.unmet(self._node_of, missing)
            self._have_met = True
        elif waited > started + deadline_seconds(self._request) + _CLEANUP_SECONDS:
            raise MnistError("the run has outlived its deadline: check that the operator is running")
        return []

    def _pods(self, run: RunResource) -> list[Pod]:
        return [pod for pod in list_pods(self._cluster, run.pod_selector) if pod.attempt == 0]

    def _messages(self, run: RunResource) -> list[Message]:
        """Those in worker 0's log."""
        if (first := next((pod for pod in self._pods(run) if pod.worker == 0), None)) is None:
            return []
        try:
            with self._kubelets.reaching(first) as there:
                return Message.all_in(there.log(first.name, container=CONTAINER))
        except ValidationError:
            raise MnistError(
                "the readings make no sense: use a trainer image of this plugin's version"
            ) from None

    def _remove(self) -> None:
        """Deletes the run and waits for its pods to go, as the next run needs their GPUs."""
        begun = time.monotonic()
        try:
            self._cluster.delete(RESOURCE, self._name)
            while pods := list_pods(self._cluster, f"{CHECK_LABEL}={self._name}"):
                # A dead node would never confirm the end of a pod, and one that never started holds nothing.
                slow = time.monotonic() > begun + _USUAL_START_SECONDS
                down = {outage.node for outage in self._kubelets.outages(pods)} if slow else set()
                if idle := [pod.name for pod in pods if not pod.started or pod.node in down]:
                    self._cluster.delete("pods", *idle, force=True)
                if time.monotonic() > begun + _CLEANUP_SECONDS:
                    warn(f"pod {pods[0].name} is deleted, but node {pods[0].node} has not ended it: check it")
                    return
                time.sleep(0.5)
        except ClusterError as error:
            warn(f"could not clean up ({error}): run `kubectl delete mnist {self._name}`")
