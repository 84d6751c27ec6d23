"""Does the run need the pod that serves its claim, and why does that not serve?

The server outlasts attempts and holds no state, so it is replaced without a restart of the workers.
"""

from dataclasses import replace
from datetime import datetime

from mnist_api.pod import VOLUME_ELSEWHERE, without_preemption
from mnist_api.reasons import BLOCKING, Reason
from mnist_api.status import Status
from mnist_operator.actions import Action, CreateServer, DeleteJob, DeleteServerService
from mnist_operator.observed import LINGER, Job, Note, Observed, WorkerPod
from mnist_operator.policies import claims, liveness, placement
from mnist_operator.policies.cause import Cause
from mnist_operator.training import Training

_FOR_WANT_OF_STORAGE = (Reason.STORAGE_FAILED, Reason.STALLED, Reason.RENDEZVOUS_TIMEOUT)
_RELEASE = f"if another run uses the claim there, wait for its end; {claims.DETACHING}"


def keep_server(training: Training, status: Status, observed: Observed, now: datetime) -> list[Action]:
    """The way to it goes before its Job does, so that a pass which dies between the two is repeated."""
    if (job := observed.server_job) is None:
        if status.finished:
            return [DeleteServerService()] if training.is_served and not training.status.finished else []
        current = observed.job(status.attempt)
        is_missed = training.is_served and current and not current.queued and current.shape == training.shape
        return [CreateServer(status.attempt)] if is_missed else []
    if not _has_to_go(training, status, job, observed, now):
        return []
    return [DeleteServerService(), DeleteJob(job)] if status.finished else [DeleteJob(job)]


def _has_to_go(training: Training, status: Status, job: Job, observed: Observed, now: datetime) -> bool:
    if job.deleting:
        return False
    if job.failure:
        return now >= job.created + LINGER or status.finished  # no quicker, if it keeps crashing
    is_outdated = job.shape != training.shape
    if is_outdated and not _serving(observed, now):
        return True
    if any(worker.alive(now) for worker in observed.workers):  # they store their logs last
        return False
    has_no_quota = status.reason == Reason.DEACTIVATED or (
        status.reason == Reason.QUEUED and not job.in_queue
    )
    return status.finished or training.spec.suspend or has_no_quota or (is_outdated and bool(training.queue))


def is_failed(observed: Observed) -> bool:
    return bool(observed.server_job and observed.server_job.failure)


def _serving(observed: Observed, now: datetime) -> bool:
    return any(pod.ready and not liveness.on_down_node(pod, observed, now) for pod in observed.servers)


def is_away(training: Training, observed: Observed, now: datetime) -> bool:
    return training.is_served and not _serving(observed, now)


def stuck_objects(observed: Observed, now: datetime) -> list[str]:
    """The uids of those whose trouble shows only in their Events."""
    job, pod = observed.server_job, _newest(observed)
    if pod and pod.placed_at:
        return [pod.uid] if not pod.started_at and now >= pod.placed_at + LINGER else []
    if pod:
        return (
            [claim.uid]
            if (claim := observed.claim) and not claim.bound and now >= pod.created + LINGER
            else []
        )
    return [job.uid] if job and not job.queued and now >= job.created + LINGER else []


def _newest(observed: Observed) -> WorkerPod | None:
    pods = (pod for pod in observed.servers if not pod.deleted_by and not pod.done)
    return max(pods, key=lambda pod: pod.created, default=None)


def obstacle(training: Training, observed: Observed, now: datetime) -> Cause | None:
    if not is_away(training, observed, now):
        return None
    who, job, pod = f"the server of claim {training.claim_name}", observed.server_job, _newest(observed)
    if job is None and observed.refusal:
        return Cause(Reason.CREATE_REFUSED, observed.refusal)
    if job and job.queued:
        return Cause(Reason.QUEUED, f"waiting for the queue to admit Job {job.name}, {who}")
    if job and not pod and (warning := observed.warnings.get(job.uid)):
        fix = "make room for it, or ask the cluster's admin"
        return Cause(Reason.PODS_REFUSED, f"the cluster refuses {who} ({warning.message}): {fix}")
    fault = pod and (
        _of_placed(who, pod, observed) if pod.node else _of_unplaced(training, who, pod, observed, now)
    )
    return fault or Cause(Reason.STARTING_WORKERS, f"starting {who}")


def _of_unplaced(
    training: Training, who: str, pod: WorkerPod, observed: Observed, now: datetime
) -> Cause | None:
    if "persistentvolumeclaim" in (pod.unschedulable or "") and (
        missing := claims.claim_missing(training, observed.claim)
    ):
        return missing
    count = without_preemption(pod.unschedulable or "").rstrip(". ")
    if not count or "PersistentVolumeClaims" in count:
        return placement.unbound(training, observed, now)
    home = observed.claim.node if observed.claim else None
    if home and VOLUME_ELSEWHERE.search(count) and observed.is_down(home):
        fix = f"bring the node back; so that a run can leave a dead node, {claims.SHARE}"
        return Cause(
            Reason.UNSCHEDULABLE, f"claim {training.claim_name} is tied to node {home}, which is down: {fix}"
        )
    return Cause(Reason.UNSCHEDULABLE, f"no node fits {who} ({count}): free a node that can mount the claim")


def _of_placed(who: str, pod: WorkerPod, observed: Observed) -> Cause | None:
    if pod.started_at:
        return Cause(Reason.STARTING_WORKERS, f"{who} is on node {pod.node}, which is not ready")
    note: Note | None = pod.waiting if pod.waiting and pod.waiting.message else observed.warnings.get(pod.uid)
    if note is None:
        return None
    if "Multi-Attach" in note.message:
        return Cause(
            Reason.CLAIM_NOT_SHARED, f"{who} waits for the volume, which another node holds: {_RELEASE}"
        )
    if "Image" in note.reason:
        fix = "ask the cluster's admin to push it beside the trainer image, or check the image pull secrets"
        return Cause(Reason.IMAGE_PULL_FAILED, f"{who} cannot pull its image ({note.message}): {fix}")
    return Cause(
        Reason.POD_SETUP_FAILED, f"{who} cannot start ({note.message}): see `kubectl describe pod {pod.name}`"
    )


def in_the_way(training: Training, workers: Cause, observed: Observed, now: datetime) -> Cause:
    """What holds a start up, given what holds up its `workers`."""
    are_waiting = (
        workers.reason in (Reason.STARTING_WORKERS, Reason.RENDEZVOUS_PENDING) and workers.worker is None
    )
    cause = obstacle(training, observed, now) if are_waiting else None
    is_news = cause and (
        cause.reason != Reason.STARTING_WORKERS or all(each.started_at for each in observed.workers)
    )
    return cause if cause and is_news else workers


def rules_out_attempt(training: Training, observed: Observed, now: datetime) -> Cause | None:
    """Workers would only hold their GPUs. They do wait for a volume that is on its way."""
    cause = observed.server_job and obstacle(training, observed, now)
    return cause if cause and cause.reason in BLOCKING - {Reason.CLAIM_NOT_SHARED} else None


def excuse(training: Training, cause: Cause, observed: Observed, now: datetime) -> Cause:
    """Workers that have given up waiting for the server use up no restart."""
    if cause.reason in _FOR_WANT_OF_STORAGE and (away := obstacle(training, observed, now)):
        message = f"the workers gave up waiting for their storage ({away.message})"
        return replace(away, reason=Reason.START_TIMEOUT, message=message)
    return cause
