"""Why is this attempt not training yet?"""

import re
from datetime import datetime, timedelta

from mnist_api.reasons import Reason
from mnist_api.worker import one_line
from mnist_operator.observed import Claim, Job, Note, Observed, Worker
from mnist_operator.policies.cause import Cause
from mnist_operator.policies.startup import running_since
from mnist_operator.training import QUEUE_LABEL, Training

# What takes a moment in a healthy cluster is a fault only after this long.
_EVENT_PATIENCE = timedelta(seconds=3)
_PATIENCE = timedelta(seconds=8)
_SILENT_PATIENCE = timedelta(seconds=60)

# The Events that say what no object's status does.
COMPLAINTS = (
    "FailedAttachVolume",
    "FailedBinding",
    "FailedCreate",
    "FailedCreatePodSandBox",
    "FailedMapVolume",
    "FailedMount",
    "FailedPrepareDynamicResources",
    "NetworkNotReady",
    "ProvisioningFailed",
)
_PULL_FAILURES = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
)
_MISSING = re.compile(
    r'(secret|configmap) "[^"]+" not found|couldn\'t find key \S+ in (secret|configmap) \S+', re.I
)
_SHARE = "use a ReadWriteMany claim or S3"
_SCHEDULING_FIXES = {
    r"Insufficient \S+/": "wait for other runs, lower workers or gpusPerWorker, or add GPU nodes",
    r"Insufficient [^/\s]+(\s|$)": "lower spec.resources, or add nodes",
    r"node affinity/selector": "correct spec.nodeSelector, or label the nodes",
    r"untolerated taint": "add the pool's taint to spec.tolerations",
    r"were unschedulable": "uncordon a node",
}


def suspects(job: Job, workers: list[Worker], claim: Claim | None, now: datetime) -> list[str]:
    """The uids of the objects whose trouble shows only in their Events."""
    uids = []
    # The API server searches all of a namespace's Events each time, which a backlog of Jobs must not cause.
    tried = not job.queued and not job.untouched
    if len(workers) < job.size and tried and now >= job.created + _EVENT_PATIENCE:
        uids.append(job.uid)
    if claim and not claim.bound and now >= claim.created + _PATIENCE:
        uids.append(claim.uid)
    stuck = [
        worker.uid
        for worker in workers
        if worker.placed_at and not worker.started_at and now >= worker.placed_at + _EVENT_PATIENCE
    ]
    return uids + stuck[:2]


def claim_obstacle(training: Training, claim: Claim | None) -> Cause | None:
    """What rules out an attempt before it has any pods."""
    name, template = training.claim_name, training.storage.claim_template
    if name and claim is None and template is None:
        return Cause(
            Reason.CLAIM_MISSING, f"there is no claim {name} in namespace {training.namespace}: create it"
        )
    if training.spec.workers > 1 and set(_access_modes(training, claim)) == {"ReadWriteOncePod"}:
        message = (
            f"claim {name} is ReadWriteOncePod, so only one worker can mount it: {_SHARE}, or one worker"
        )
        return Cause(Reason.CLAIM_NOT_SHARED, message)
    return None


def needs_one_node(training: Training, claim: Claim | None) -> bool:
    shared = "ReadWriteMany" in _access_modes(training, claim)
    return training.claim_name is not None and training.spec.workers > 1 and not shared


def _access_modes(training: Training, claim: Claim | None) -> tuple[str, ...]:
    template = training.storage.claim_template
    return claim.access_modes if claim else tuple(template.access_modes) if template else ()


def diagnose(training: Training, job: Job, workers: list[Worker], observed: Observed, now: datetime) -> Cause:
    """The first fault that holds the attempt up, else the step that it is at."""
    if job.queued:
        queue = training.queue_labels.get(QUEUE_LABEL)
        return Cause(
            Reason.QUEUED, f"waiting for {f'queue {queue}' if queue else 'a queue'} to admit Job {job.name}"
        )
    complaint = observed.complaints.get(job.uid)
    if len(workers) < job.size and complaint:
        detail = re.sub(r'^.*?pods "[^"]*" is forbidden: ', "", complaint.message)
        fix = "change the spec to satisfy the rule, or ask the cluster's admin"
        return Cause(Reason.PODS_REFUSED, f"the cluster refuses the workers' pods ({detail}): {fix}")
    for worker in workers:
        if fault := _of_container(worker, observed.complaints.get(worker.uid)):
            return fault
    if fault := _of_placement(training, workers, observed, now):
        return fault
    if sum(worker.node is not None for worker in workers) < job.size:
        return Cause(Reason.SCHEDULING, "waiting for nodes")
    if (since := running_since(job, workers)) is None:
        return Cause(Reason.STARTING_WORKERS, "pulling the image and starting the workers")
    return _of_rendezvous(observed, now - since) or Cause(Reason.STARTING_WORKERS, "the workers are starting")


def _of_container(worker: Worker, complaint: Note | None) -> Cause | None:
    if worker.started_at:
        return None
    note = worker.waiting if worker.waiting and worker.waiting.message else complaint
    if note is None:
        return None
    who = f"worker {worker.index}"
    if note.reason in _PULL_FAILURES:
        fix = "correct spec.image, or the image pull secrets"
        return Cause(
            Reason.IMAGE_PULL_FAILED, f"{who} cannot pull its image ({note.message}): {fix}", worker.index
        )
    if "Multi-Attach" in note.message:
        fix = f"if that node is lost, delete it or taint it out-of-service; otherwise {_SHARE}"
        return Cause(Reason.CLAIM_NOT_SHARED, f"another node holds the volume of {who}: {fix}", worker.index)
    if missing := _MISSING.search(note.message):
        reason = (
            Reason.SECRET_MISSING
            if (missing[1] or missing[2]).lower() == "secret"
            else Reason.CONFIG_MAP_MISSING
        )
        fix = "create it in the run's namespace"
        return Cause(reason, f"{who} cannot start ({missing[0]}): {fix}", worker.index)
    message = f"{who} cannot start ({note.message}): see `kubectl describe pod {worker.name}`"
    return Cause(Reason.POD_SETUP_FAILED, message, worker.index)


def _of_placement(
    training: Training, workers: list[Worker], observed: Observed, now: datetime
) -> Cause | None:
    claim, name = observed.claim, training.claim_name
    one_node = needs_one_node(training, claim)
    nodes = {worker.node for worker in workers if worker.node}
    if one_node and len(nodes) > 1 and not all(worker.started_at for worker in workers):
        message = f"the workers are on {len(nodes)} nodes, but only one can mount claim {name}: {_SHARE}"
        return Cause(Reason.CLAIM_NOT_SHARED, message)

    unplaced = [worker for worker in workers if worker.node is None]
    for worker in unplaced:
        if worker.unschedulable is None or "PersistentVolumeClaims" in worker.unschedulable:
            continue
        detail = one_line(re.split(r" (?:no new claims|preemption:)", worker.unschedulable)[0], 400).rstrip(
            "."
        )
        if one_node and "pod affinity" in detail:
            message = (
                f"claim {name} keeps all workers on one node, which has no room for worker {worker.index}"
            )
            return Cause(Reason.CLAIM_NOT_SHARED, f"{message}: {_SHARE}", worker.index)
        fix = _scheduling_fix(detail)
        if one_node and nodes:
            fix += f"; claim {name} keeps all workers on one node, so to spread them {_SHARE}"
        return Cause(
            Reason.UNSCHEDULABLE, f"no node fits worker {worker.index} ({detail}): {fix}", worker.index
        )

    if unplaced and name and claim is None:
        return claim_obstacle(training, claim)
    if unplaced and claim and not claim.bound and now >= claim.created + _PATIENCE:
        complaint = observed.complaints.get(claim.uid)
        detail = f" ({complaint.message})" if complaint else ""
        fix = "check its storage class and access modes, or provide a volume"
        return Cause(Reason.CLAIM_UNBOUND, f"claim {name} has no volume{detail}: {fix}")
    for worker in unplaced:  # a claim of the user's own podTemplate
        if "PersistentVolumeClaims" in (worker.unschedulable or "") and now >= worker.created + 2 * _PATIENCE:
            message = f"a claim of worker {worker.index} has no volume: see `kubectl get pvc`"
            return Cause(Reason.CLAIM_UNBOUND, message, worker.index)
    return None


def _scheduling_fix(detail: str) -> str:
    # Each that applies: in a mixed cluster, only the user knows which nodes were meant.
    fixes = [fix for sign, fix in _SCHEDULING_FIXES.items() if re.search(sign, detail)]
    return "; or ".join(fixes) or "change the spec, or add nodes"


def _of_rendezvous(observed: Observed, waited: timedelta) -> Cause | None:
    heartbeat, fix = (
        observed.heartbeat,
        "check cluster DNS, and that network policies let the run's pods talk",
    )
    if heartbeat is None:
        if waited >= _SILENT_PATIENCE:
            return Cause(Reason.RENDEZVOUS_PENDING, f"all workers run, but they have not met: {fix}")
    elif heartbeat.stage == "Rendezvous" and waited >= _PATIENCE and heartbeat.missing_workers:
        missing = heartbeat.missing_workers
        who = ", ".join(map(str, missing[:8])) + (" and more" if len(missing) > 8 else "")
        subject = f"worker {who} runs but has" if len(missing) == 1 else f"workers {who} run but have"
        return Cause(Reason.RENDEZVOUS_PENDING, f"{subject} not reached worker 0: {fix}", missing[0])
    return None
