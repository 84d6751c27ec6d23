"""What a pass knows about a run's children: the few facts that matter, read once from the raw objects."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Self, TypeVar

from mnist_api.model import Json, Record
from mnist_api.names import ATTEMPT_LABEL, GROUP, INDEX_ANNOTATION, KIND, SERVED_LABEL, SPARE_LABEL, UID_LABEL
from mnist_api.pod import SELECTED_NODE_ANNOTATION, trainer_among
from mnist_api.reasons import Reason
from mnist_api.worker import Heartbeat, Report, one_line
from mnist_operator.training import QUEUE_LABEL, Training

SHAPE_ANNOTATION = f"{GROUP}/shape"
DEFAULTS_ANNOTATION = f"{GROUP}/defaults"
AWAY_FROM_ANNOTATION = f"{GROUP}/away-from"
HALTED_ANNOTATION = f"{GROUP}/halted-at"
REQUEST_ANNOTATION = f"{GROUP}/queue-request"
RESERVATION_LABEL = f"{GROUP}/reservation"
NO_DEVICES = "cannot allocate all claims"
# How long after its grace period a working kubelet may take to say that a pod has ended.
_KUBELET_LAG = timedelta(seconds=10)
_LONGEST_GRACE = 10**9  # a date cannot hold every int64
# Time for a pod whose trainer has exited to end by itself. After that a sidecar is keeping it.
LINGER = timedelta(seconds=5)

_CONTAINER_STATUSES = ("containerStatuses", "initContainerStatuses")
_JOB_NAME_LABEL = "batch.kubernetes.io/job-name"

_Message = TypeVar("_Message", bound=Record)


def read_untrusted(kind: type[_Message], text: str | bytes) -> _Message | None:
    """A message from a pod, which runs the user's code; None if status could not hold it."""

    def small(digits: str) -> int:
        if len(digits) > 15:
            raise ValueError(digits)
        return int(digits)

    try:
        message = kind.model_validate(json.loads(text, parse_int=small))
        json.loads(message.model_dump_json(), parse_int=small)  # 1e30 passes for an integer too
    except (ValueError, RecursionError):
        return None
    return message


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _created(resource: Json) -> datetime:
    return datetime.fromisoformat(resource["metadata"]["creationTimestamp"])


def _at(resource: Json, *path: str) -> Json:
    """The object at `path`, or an empty one."""
    for key in path:
        resource = resource.get(key) or {}
    return resource


def _controller(resource: Json) -> Json:
    owners = resource["metadata"].get("ownerReferences") or []
    return next((owner for owner in owners if owner.get("controller")), {})


def _run_uid(job: Json) -> str:
    """The run is the Job's controller, or under a reservation its other owner."""
    if _controller(job) and _controller(job).get("kind") != "Job":
        return str(_controller(job).get("uid", ""))
    owners = job["metadata"].get("ownerReferences") or []
    return next((owner["uid"] for owner in owners if owner.get("kind") == KIND), "")


def _conditions(resource: Json) -> dict[str, Json]:
    return {each["type"]: each for each in _at(resource, "status").get("conditions") or []}


def _true(conditions: dict[str, Json], kind: str) -> Json:
    condition = conditions.get(kind, {})
    return condition if condition.get("status") == "True" else {}


@dataclass(frozen=True, kw_only=True, slots=True)
class Note:
    """A reason and a message, as Kubernetes gives them."""

    reason: str
    message: str = ""

    @classmethod
    def of(cls, source: Json | None) -> Self | None:
        if not source or not source.get("reason"):
            return None
        return cls(reason=source["reason"], message=one_line(source.get("message") or "", 400))


@dataclass(frozen=True, kw_only=True, slots=True)
class Exit:
    code: int
    time: datetime
    out_of_memory: bool = False
    report: Report | None = None
    text: str = ""
    """The last line of a termination message that is no report."""

    @classmethod
    def of(cls, terminated: Json, fallback_time: datetime) -> Self:
        message = terminated.get("message") or ""
        report = read_untrusted(Report, message)
        return cls(
            code=terminated["exitCode"],
            time=max(_time(terminated.get("finishedAt")) or fallback_time, fallback_time),
            out_of_memory=terminated.get("reason") == "OOMKilled",
            report=report,
            text="" if report else one_line(message.strip().rpartition("\n")[2], 400),
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class InitContainer:
    """One that the trainer waits for."""

    name: str
    started_at: datetime


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerPod:
    """A trainer pod."""

    name: str
    uid: str
    job_name: str
    attempt: int
    index: int
    created: datetime
    grace: timedelta = timedelta(seconds=30)
    memory_limit: str | None = None
    claims: tuple[str, ...] = ()
    """The names of those that it mounts."""
    node: str | None = None
    placed_at: datetime | None = None
    acknowledged: bool = True
    """The kubelet of its node has reported on it."""
    unschedulable: str | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    """While it has no node."""
    initializing: InitContainer | None = None
    address: str | None = None
    waiting: Note | None = None
    started_at: datetime | None = None
    ready: bool = False
    exit: Exit | None = None
    sidecar_runs: bool = False
    """An ordinary container beside the trainer. Those among the init containers are the kubelet's to end."""
    ended: bool = False
    """The whole pod has ended, sidecars too, and holds nothing."""
    end_reason: Note | None = None
    """Why the kubelet refused or ended the pod."""
    disruption: Note | None = None
    deleted_by: datetime | None = None
    """The end of the grace period of a pod that is being deleted."""
    halted_at: datetime | None = None
    orphaned: bool = False
    """Its Job was deleted without it, so nothing else will remove it."""
    marked_down: bool = False
    """The node controller has marked it not ready, although its kubelet last said it was."""
    rebooted: bool = False
    """Its node has come back without the trainer that ran on it."""
    lost_with_node: bool = False
    """Its node is down, and nothing shows that it still trains. See policies/liveness.py."""
    spare: bool = False
    """It only holds room. See policies/size.py and policies/straggler.py."""

    @property
    def report(self) -> Report | None:
        return self.exit.report if self.exit else None

    @property
    def lacks_room(self) -> bool:
        """It waits for resources that other pods may be holding, not for a label or a volume."""
        count = self.unschedulable or ""
        return ("Insufficient" in count or NO_DEVICES in count) and not self.deleted_by

    @property
    def done(self) -> bool:
        return self.ended or self.exit is not None or self.rebooted

    @property
    def lost_at(self) -> datetime | None:
        """When a pod that was told to stop and has not done so must be on a dead node."""
        limits = [self.deleted_by, self.halted_at + self.grace if self.halted_at else None]
        return min((limit + _KUBELET_LAG for limit in limits if limit), default=None)

    def lost(self, now: datetime) -> bool:
        return not self.done and (self.lost_with_node or (self.lost_at is not None and now >= self.lost_at))

    def unacknowledged_for(self, patience: timedelta, now: datetime) -> bool:
        return not self.acknowledged and self.placed_at is not None and now >= self.placed_at + patience

    def alive(self, now: datetime) -> bool:
        return not self.done and not self.lost(now)

    def unexplained(self, now: datetime) -> bool:
        """It was killed or told to stop, and the kubelet says why only when the pod has ended."""
        if self.exit is None or self.ended or self.halted_at or now >= self.exit.time + LINGER:
            return False
        return self.report is None or self.report.reason == Reason.INTERRUPTED

    @classmethod
    def parse(cls, pod: Json) -> Self:
        metadata, spec, conditions = pod["metadata"], pod["spec"], _conditions(pod)
        annotations, created, end = _at(metadata, "annotations"), _created(pod), _end_fields(pod, conditions)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            job_name=_controller(pod).get("name") or metadata["labels"].get(_JOB_NAME_LABEL, ""),
            attempt=int(metadata["labels"][ATTEMPT_LABEL]),
            index=int(annotations[INDEX_ANNOTATION]),
            created=created,
            grace=timedelta(seconds=min(spec.get("terminationGracePeriodSeconds", 30), _LONGEST_GRACE)),
            memory_limit=_at(trainer_among(spec["containers"]), "resources", "limits").get("memory"),
            claims=tuple(
                each["persistentVolumeClaim"]["claimName"]
                for each in spec.get("volumes") or []
                if "persistentVolumeClaim" in each
            ),
            halted_at=_time(annotations.get(HALTED_ANNOTATION)),
            orphaned=not _controller(pod),
            spare=SPARE_LABEL in metadata["labels"],
            **_node_fields(pod, conditions, created),
            **_container_fields(pod, conditions, created, leaving=bool(end["ended"] or end["deleted_by"])),
            **end,
        )


def _node_fields(pod: Json, conditions: dict[str, Json], created: datetime) -> Json:
    node, status, scheduled = pod["spec"].get("nodeName"), _at(pod, "status"), _at(conditions, "PodScheduled")
    gated = _at(conditions, "Ready").get("reason") == "ReadinessGatesNotReady"
    return {
        "node": node,
        "placed_at": (_time(scheduled.get("lastTransitionTime")) or created) if node else None,
        "acknowledged": "startTime" in status or bool(status.get("containerStatuses")),
        "node_selector": {} if node else _at(pod, "spec", "nodeSelector"),
        "unschedulable": scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else None,
        "address": status.get("podIP"),
        "marked_down": bool(_true(conditions, "ContainersReady"))
        and not (_true(conditions, "Ready") or gated),
    }


def _container_fields(pod: Json, conditions: dict[str, Json], created: datetime, *, leaving: bool) -> Json:
    containers, init = (_at(pod, "status").get(key) or [] for key in _CONTAINER_STATUSES)
    trainer = trainer_among(containers)
    terminated = _at(trainer, "state", "terminated")
    rebooted = terminated.get("reason") == "Unknown"
    if terminated.get("reason") in ("ContainerStatusUnknown", "Unknown"):  # made up, as after a reboot
        terminated = {}
    return {
        "initializing": None if _true(conditions, "Initialized") else _initializing(init),
        "waiting": _waiting([*init, *containers]),
        "started_at": _time((_at(trainer, "state", "running") or terminated).get("startedAt")),
        "ready": bool(trainer.get("ready")) and not leaving,
        "exit": Exit.of(terminated, created) if terminated else None,
        "sidecar_runs": any(each is not trainer and "running" in _at(each, "state") for each in containers),
        "rebooted": rebooted,
    }


def _end_fields(pod: Json, conditions: dict[str, Json]) -> Json:
    status, deleted_by = _at(pod, "status"), _time(pod["metadata"].get("deletionTimestamp"))
    # No kubelet will ever report on a pod that was deleted before it had a node.
    deleted_unplaced = deleted_by is not None and "nodeName" not in pod["spec"]
    ended = status.get("phase") in ("Succeeded", "Failed") or deleted_unplaced
    return {
        "ended": ended,
        "deleted_by": deleted_by,
        "end_reason": (Note.of(status) or _failed_setup(status)) if ended else None,
        # The condition comes first, and is withdrawn if no deletion follows.
        "disruption": Note.of(_true(conditions, "DisruptionTarget")) if ended or deleted_by else None,
    }


def _waiting(containers: list[Json]) -> Note | None:
    notes = [Note.of(_at(container, "state", "waiting")) for container in containers]
    return max(filter(None, notes), key=lambda note: bool(note.message), default=None)


def _initializing(containers: list[Json]) -> InitContainer | None:
    """Init containers start in order, so the last that runs is the one in the way."""
    for container in reversed(containers):
        if started_at := _time(_at(container, "state", "running").get("startedAt")):
            is_ready_sidecar = container.get("started") and container.get("ready")
            return None if is_ready_sidecar else InitContainer(name=container["name"], started_at=started_at)
    return None


def _failed_setup(status: Json) -> Note | None:
    for container in status.get("initContainerStatuses") or []:
        if code := _at(container, "state", "terminated").get("exitCode"):
            return Note(reason="InitError", message=f"init container {container['name']} exited with {code}")
    return None


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """One attempt."""

    name: str
    uid: str
    owner_uid: str
    attempt: int
    size: int
    shape: str
    created: datetime
    defaults: str | None = None
    """The chart's, as JSON, with which it was built."""
    untouched: bool = False
    """The Job controller has yet to get to it."""
    in_queue: bool = False
    """A queue manages it."""
    queued: bool = False
    deleting: bool = False
    failed_indexes: frozenset[int] = frozenset()
    failure: Note | None = None
    spare: bool = False
    away_from: tuple[str, ...] = ()
    """The nodes that its spares may not go to."""

    @classmethod
    def parse(cls, job: Json) -> Self:
        metadata, status, conditions = job["metadata"], _at(job, "status"), _conditions(job)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            owner_uid=_run_uid(job),
            attempt=int(metadata["labels"][ATTEMPT_LABEL]),
            size=job["spec"]["completions"],
            shape=metadata["annotations"][SHAPE_ANNOTATION],
            created=_created(job),
            defaults=metadata["annotations"].get(DEFAULTS_ANNOTATION),
            untouched="startTime" not in status,
            in_queue=QUEUE_LABEL in metadata["labels"],
            queued=bool(job["spec"].get("suspend")),
            deleting="deletionTimestamp" in metadata,
            failed_indexes=_indexes(status.get("failedIndexes") or ""),
            failure=Note.of(_true(conditions, "FailureTarget") or _true(conditions, "Failed")),
            spare=SPARE_LABEL in metadata["labels"],
            away_from=tuple(metadata["annotations"].get(AWAY_FROM_ANNOTATION, "").split()),
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Reservation:
    """The Job without pods that stands for a run in its queue. See policies/queue.py."""

    name: str
    uid: str
    owner_uid: str
    shape: str
    request: str
    created: datetime
    size: int
    """The workers that it asks for, or that the queue has admitted."""
    admitted: bool = False
    active: int = 0
    ready: int = 0
    """The pods that it reports to the queue."""
    is_marked: bool = True
    """Its Suspended condition is up to date. Early releases of Kubernetes 1.36 allow no admission before."""
    defaults: str | None = None
    deleting: bool = False

    @classmethod
    def parse(cls, job: Json) -> Self:
        metadata, status = job["metadata"], _at(job, "status")
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            owner_uid=_run_uid(job),
            shape=metadata["annotations"][SHAPE_ANNOTATION],
            request=metadata["annotations"][REQUEST_ANNOTATION],
            created=_created(job),
            size=job["spec"]["parallelism"],
            admitted=not job["spec"].get("suspend"),
            active=status.get("active", 0),
            ready=status.get("ready", 0),
            is_marked=bool(_true(_conditions(job), "Suspended")) == bool(job["spec"].get("suspend")),
            defaults=metadata["annotations"].get(DEFAULTS_ANNOTATION),
            deleting="deletionTimestamp" in metadata,
        )


def _indexes(ranges: str) -> frozenset[int]:
    """Reads `1,3-5`."""
    bounds = [[int(bound) for bound in part.split("-")] for part in ranges.split(",") if part]
    return frozenset(index for each in bounds for index in range(each[0], each[-1] + 1))


@dataclass(frozen=True, kw_only=True, slots=True)
class Claim:
    uid: str
    created: datetime
    bound: bool
    access_modes: tuple[str, ...]
    deleting: bool = False
    node: str | None = None
    """The node for which its volume was made. It may be able to leave that."""
    size: str = "0"
    """What it has asked for."""
    version: str = ""
    has_class: bool = True
    is_ours: bool = False
    """The operator has made it, for this run or another."""
    may_be_served: bool = False

    @classmethod
    def parse(cls, claim: Json) -> Self:
        return cls(
            uid=claim["metadata"]["uid"],
            created=_created(claim),
            bound=_at(claim, "status").get("phase") == "Bound",
            access_modes=tuple(claim["spec"].get("accessModes") or ()),
            deleting="deletionTimestamp" in claim["metadata"],
            node=_at(claim, "metadata", "annotations").get(SELECTED_NODE_ANNOTATION),
            size=claim["spec"]["resources"]["requests"]["storage"],
            version=claim["metadata"]["resourceVersion"],
            has_class="storageClassName" in claim["spec"],
            is_ours=UID_LABEL in _at(claim, "metadata", "labels"),
            may_be_served=_at(claim, "metadata", "labels").get(SERVED_LABEL) == "true",
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeState:
    ready: bool
    """Until Kubernetes says otherwise."""
    reports: bool = False
    """It is not ready by its own kubelet's word."""
    labels: dict[str, str] = field(default_factory=dict)
    """While it is not ready."""
    taints: tuple[str, ...] = ()
    """The keys of those that keep pods away."""

    @classmethod
    def parse(cls, node: Json) -> Self:
        said = _conditions(node).get("Ready", {}).get("status", "True")
        ready = said == "True"
        taints = _at(node, "spec").get("taints") or []
        return cls(
            ready=ready,
            reports=said == "False",
            labels={} if ready else _at(node, "metadata", "labels"),
            taints=tuple(taint["key"] for taint in taints if taint["effect"] != "PreferNoSchedule"),
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Workload:
    """What Kueue keeps of a Job."""

    name: str
    active: bool
    evicted: Note | None = None
    obstacle: str | None = None
    """Why it has no quota, or which admission check it waits for."""

    @classmethod
    def parse(cls, workload: Json) -> Self:
        quota = _conditions(workload).get("QuotaReserved", {})
        obstacles = [quota.get("message")] if quota.get("status") == "False" else []
        obstacles += [
            f"admission check {check['name']}: {check.get('message') or check['state']}"
            for check in _at(workload, "status").get("admissionChecks") or []
            if check["state"] != "Ready"
        ]
        return cls(
            obstacle=one_line(next(filter(None, obstacles), ""), 600) or None,
            name=workload["metadata"]["name"],
            active=workload["spec"].get("active") is not False,
            evicted=Note.of(_true(_conditions(workload), "Evicted")),
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Rival:
    """Another run with a worker that no node, or its namespace's quota, has room for."""

    run: Training
    holds_nodes: bool
    lacks_quota: bool = False


@dataclass(frozen=True, kw_only=True)
class Observed:
    jobs: tuple[Job, ...] = ()
    workers: tuple[WorkerPod, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    spare_jobs: tuple[Job, ...] = ()
    spares: tuple[WorkerPod, ...] = ()
    server_job: Job | None = None
    servers: tuple[WorkerPod, ...] = ()
    """The pods that serve the claim or did so. See policies/server.py."""
    claim: Claim | None = None
    growth_refusal: str | None = None
    """Why the API server has lately refused to let the claim grow."""
    heartbeat: Heartbeat | None = None
    """From worker 0 of the current attempt."""
    unreachable: bool = False
    """Worker 0 runs, but has not answered for some time."""
    answers: Mapping[int, Heartbeat | None] | None = None
    """By index, from the other workers that were asked: None from one that has not answered for some time.
    Absent while worker 0 does not run."""
    ever_answered: bool = False
    """Some worker of this attempt has answered the operator."""
    nodes: Mapping[str, NodeState] | None = None
    """All of the cluster's, if the operator may read them."""
    overdue: frozenset[str] = frozenset()
    """Of the nodes that are in doubt, those that have missed the renewal of their Lease."""
    api_was_away: bool = False
    """A moment ago. Kubernetes may then call every node not ready, as none could report."""
    recheck_at: datetime | None = None
    """When either may next change."""
    workload: Workload | None = None
    """That of a Job which the queue holds back."""
    warnings: dict[str, Note] = field(default_factory=dict)
    """By uid, the newest Event of those objects that seem stuck, if it is a warning."""
    refusal: str | None = None
    """Why the API server last refused to create a child."""
    rivals: tuple[Rival, ...] = ()

    def is_down(self, node: str) -> bool:
        """Not ready, or gone."""
        return self.nodes is not None and (node not in self.nodes or not self.nodes[node].ready)

    def job(self, attempt: int) -> Job | None:
        return next((job for job in self.jobs if job.attempt == attempt), None)

    def workers_of(self, attempt: int) -> list[WorkerPod]:
        workers = (worker for worker in self.workers if worker.attempt == attempt)
        return sorted(workers, key=lambda worker: worker.index)
