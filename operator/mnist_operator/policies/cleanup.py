"""What of an ended attempt must stop, and what may stay for its logs?"""

from collections.abc import Iterable
from datetime import datetime

from mnist_api.reasons import Reason
from mnist_api.status import Status
from mnist_operator.actions import Action, DeleteJob, DeleteWorker, HaltWorker
from mnist_operator.observed import LINGER, Job, Observed, WorkerPod
from mnist_operator.policies import claims, liveness
from mnist_operator.training import Training


def stop(workers: Iterable[WorkerPod], now: datetime) -> list[Action]:
    actions: list[Action] = []
    for worker in workers:
        if worker.deleted_by or (worker.ended and not worker.orphaned):
            continue
        has_logs = (worker.started_at or worker.initializing or worker.done) and not worker.lost(now)
        if not has_logs or worker.ended:
            actions.append(DeleteWorker(worker))
        elif worker.halted_at is None and worker.exit is None:
            actions.append(HaltWorker(worker))
    return actions


def release_volumes(training: Training, status: Status, observed: Observed, now: datetime) -> list[Action]:
    """Removes pods by force: only once its pod is gone does Kubernetes take a volume from a lost node.

    A worker that lives on is fenced, and a server that lives on is still reached by its own address.
    """
    ended = (each for each in observed.workers if status.finished or each.attempt < status.attempt)
    pods = (*observed.servers, *(each for each in ended if not _may_be_saving(each, observed, now)))
    return [DeleteWorker(each, grace=0) for each in pods if _strands_volume(training, each, observed, now)]


def _may_be_saving(worker: WorkerPod, observed: Observed, now: datetime) -> bool:
    """Within its grace period, under a kubelet that would hear of a forced deletion and kill it at once."""
    node = (observed.nodes or {}).get(worker.node or "")
    return bool(node and node.reports) and not (worker.lost_at and now >= worker.lost_at)


def _strands_volume(training: Training, pod: WorkerPod, observed: Observed, now: datetime) -> bool:
    """It has the run's disk on a lost node. The user's own volumes have no fence, so do not count."""
    has_disk = training.claim_name in pod.claims and not claims.is_shared(training, observed.claim)
    return (
        has_disk and liveness.on_down_node(pod, observed, now) and not _may_be_tied(training, pod, observed)
    )


def _may_be_tied(training: Training, pod: WorkerPod, observed: Observed) -> bool:
    """Such a worker stays, with its log. A cloud's disk names its first node too, and yet can leave it.

    Only the scheduler can tell, by placing a later pod. It is not asked for a run at rest, and places no
    second pod of a ReadWriteOncePod claim.
    """
    claim, is_at_rest = observed.claim, training.status.finished or training.spec.suspend
    if not claim or claim.node != pod.node or "ReadWriteOncePod" in claim.access_modes:
        return False
    is_placed = any(each.node and each.attempt > pod.attempt for each in observed.workers)
    return not (is_at_rest or is_placed or training.is_served)


def _end_sidecars(worker: WorkerPod, now: datetime, *, logs_stored: bool) -> Action | None:
    """They keep the pod's GPUs, and may ignore SIGTERM.

    Only a deletion can set a shorter grace period, and only if it comes first: a kubelet does not shorten
    one that has begun (kubernetes/kubernetes#83916).
    """
    end = worker.exit
    if end is None or worker.ended or worker.halted_at or worker.deleted_by or now < end.time + LINGER:
        return None
    log_is_safe = logs_stored and end.report is not None and end.report.reason != Reason.STORAGE_FAILED
    return DeleteWorker(worker, grace=5) if worker.sidecar_runs and log_is_safe else HaltWorker(worker)


def room_is_held(observed: Observed, now: datetime) -> bool:
    """By pods that are about to end. New workers might meanwhile find room only on a node to avoid."""
    pods = [each for each in (*observed.workers, *observed.spares) if each.node and not each.orphaned]
    return any(
        each.alive(now) or (each.exit and not each.ended and now < each.exit.time + LINGER) for each in pods
    )


def creates_no_more_pods(job: Job, workers: list[WorkerPod]) -> bool:
    accounted = job.failed_indexes | {worker.index for worker in workers if worker.done or worker.deleted_by}
    return job.failure is not None or (len(accounted) >= job.size and not job.queued)


def retire(training: Training, observed: Observed, attempts: Iterable[int], now: datetime) -> list[Action]:
    """Stops the pods of these attempts, and then deletes those of their Jobs that could make new ones.

    So goes a queue's Job with a lost pod: it would never finish, and so never give its quota back. And so
    does one whose lost pod has a volume, as a Job's finalizer keeps a pod until its kubelet reports its end.
    """
    actions: list[Action] = []
    logs_stored = training.location is not None
    for attempt in attempts:
        job, workers = observed.job(attempt), observed.workers_of(attempt)
        actions += stop(workers, now)
        actions += filter(None, (_end_sidecars(each, now, logs_stored=logs_stored) for each in workers))
        if job is None or job.deleting or any(each.alive(now) for each in workers):
            continue
        keeps_quota = job.in_queue and any(each.lost(now) for each in workers)
        keeps_volume = any(_strands_volume(training, each, observed, now) for each in workers)
        if keeps_quota or keeps_volume or not creates_no_more_pods(job, workers):
            actions.append(DeleteJob(job))
    return actions
