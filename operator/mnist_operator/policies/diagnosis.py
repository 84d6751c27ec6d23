"""Why is this attempt not training yet?"""

import re
from datetime import datetime, timedelta

from mnist_api.names import SUPERVISOR_CONTAINER
from mnist_api.reasons import Reason
from mnist_operator.observed import Claim, Job, Observed, WorkerPod
from mnist_operator.policies import liveness, placement, queue
from mnist_operator.policies.cause import Cause, listed
from mnist_operator.policies.claims import DETACHING, SHARE
from mnist_operator.policies.startup import running_since
from mnist_operator.training import Training

# What takes a moment in a healthy cluster is a fault only after this long.
_EVENT_PATIENCE = timedelta(seconds=3)
_PATIENCE = timedelta(seconds=8)
_SILENT_PATIENCE = timedelta(seconds=60)

# The Events that say what no object's status does.
WARNING_EVENTS = (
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


def stuck_objects(job: Job, workers: list[WorkerPod], claim: Claim | None, now: datetime) -> list[str]:
    """The uids of the objects whose trouble shows only in their Events."""
    uids = []
    # The API server searches all of a namespace's Events each time, which a backlog of Jobs must not cause.
    tried = not job.queued and not job.untouched
    if len(workers) < job.size and tried and now >= job.created + _EVENT_PATIENCE:
        uids.append(job.uid)
    if claim and not claim.bound and now >= claim.created + placement.CLAIM_PATIENCE:
        uids.append(claim.uid)
    stuck = [
        worker.uid
        for worker in workers
        if worker.placed_at and not worker.started_at and now >= worker.placed_at + _EVENT_PATIENCE
    ]
    return uids + stuck[:2]


def diagnose(training: Training, job: Job, observed: Observed, now: datetime) -> Cause:
    """The first fault that holds the attempt up, else the step that it is at."""
    if job.queued:
        aside = queue.deactivation(training, training.status, observed)
        return aside or queue.waiting(training, job, observed)
    workers, warning = observed.workers_of(job.attempt), observed.warnings.get(job.uid)
    if len(workers) < job.size and warning:
        detail = re.sub(r'^.*?pods "[^"]*" is forbidden: ', "", warning.message)
        fix = "change the spec to satisfy the rule, or ask the cluster's admin"
        return Cause(Reason.PODS_REFUSED, f"the cluster refuses the workers' pods ({detail}): {fix}")
    for worker in workers:
        if fault := _of_container(training, worker, observed):
            return fault
    if fault := liveness.not_taken_up(workers, now) or placement.obstacle(training, workers, observed, now):
        return fault
    if sum(worker.node is not None for worker in workers) < job.size:
        return Cause(Reason.SCHEDULING, "waiting for nodes")
    return _of_placed_workers(job, workers, observed, now)


def _of_placed_workers(job: Job, workers: list[WorkerPod], observed: Observed, now: datetime) -> Cause:
    for worker in workers:
        if (init := worker.initializing) and init.name != SUPERVISOR_CONTAINER:
            logs = f"see `kubectl logs {worker.name} -c {init.name}`"
            message = f"worker {worker.index} waits for its init container {init.name}: {logs}"
            return Cause(Reason.STARTING_WORKERS, message, worker.index)
    if (since := running_since(job, workers)) is None:
        return Cause(Reason.STARTING_WORKERS, "pulling the image and starting the workers")
    unmet = _of_rendezvous(observed, workers, now - since)
    return unmet or Cause(Reason.STARTING_WORKERS, "the workers are starting")


def _of_container(training: Training, worker: WorkerPod, observed: Observed) -> Cause | None:
    if worker.started_at:
        return None
    note = worker.waiting if worker.waiting and worker.waiting.message else observed.warnings.get(worker.uid)
    if note is None:
        return None
    who = f"worker {worker.index}"
    if note.reason in _PULL_FAILURES:
        fix = "correct spec.image, or the image pull secrets"
        if (image := training.defaults.supervisor_image) and image in note.message:
            fix = (
                "ask the cluster's admin to push it beside the trainer image, or check the image pull secrets"
            )
        message = f"{who} cannot pull its image ({note.message}): {fix}"
        return Cause(Reason.IMAGE_PULL_FAILED, message, worker.index)
    if "Multi-Attach" in note.message:
        return _of_attached_volume(training, worker)
    if missing := _MISSING.search(note.message):
        is_secret = (missing[1] or missing[2]).lower() == "secret"
        reason = Reason.SECRET_MISSING if is_secret else Reason.CONFIG_MAP_MISSING
        fix = "create it in the run's namespace"
        return Cause(reason, f"{who} cannot start ({missing[0]}): {fix}", worker.index)
    message = f"{who} cannot start ({note.message}): see `kubectl describe pod {worker.name}`"
    return Cause(Reason.POD_SETUP_FAILED, message, worker.index)


def _of_attached_volume(training: Training, worker: WorkerPod) -> Cause:
    last = training.status.last_failure
    if last and last.reason == Reason.NODE_LOST and last.node and training.claim_name:
        message = f"claim {training.claim_name} is still attached to node {last.node}, which is down"
        fix = DETACHING
    else:
        message = f"another node holds the volume of worker {worker.index}"
        fix = f"{DETACHING}; otherwise {SHARE}"
    return Cause(Reason.CLAIM_NOT_SHARED, f"{message}: {fix}", worker.index)


def _of_rendezvous(observed: Observed, workers: list[WorkerPod], waited: timedelta) -> Cause | None:
    heartbeat = observed.heartbeat
    fix = "check cluster DNS, and that network policies let the run's pods talk"
    if heartbeat is None:
        if waited >= _SILENT_PATIENCE:
            return Cause(Reason.RENDEZVOUS_PENDING, f"all workers run, but they have not met: {fix}")
    elif heartbeat.stage == "Rendezvous" and waited >= _PATIENCE and heartbeat.missing_workers:
        missing = heartbeat.missing_workers
        subject = f"{listed('worker', missing)} {'runs but has' if len(missing) == 1 else 'run but have'}"
        nodes = listed("node", sorted({each.node or "" for each in workers if each.index in missing}))
        message = f"{subject} not reached worker 0 from {nodes}: {fix}"
        return Cause(Reason.RENDEZVOUS_PENDING, message, missing[0])
    return None
