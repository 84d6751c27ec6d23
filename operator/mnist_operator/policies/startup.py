"""Has this attempt waited long enough to start, or should it make way for another run?"""

from datetime import datetime, timedelta
from operator import attrgetter

from mnist_api.reasons import Reason
from mnist_operator.observed import Job, Observed, Rival, WorkerPod
from mnist_operator.policies.cause import Cause, lacks_quota
from mnist_operator.policies.size import can_do_without
from mnist_operator.training import Training

_AGE = attrgetter("created", "namespace", "name")
_MOST_YIELDS = 2  # to a run that holds nothing: that is no deadlock, and it may never fit at all


def running_since(job: Job, workers: list[WorkerPod]) -> datetime | None:
    """When the last worker's container started, once all have."""
    starts = [worker.started_at for worker in workers if worker.started_at]
    return max(max(starts), job.created) if len(starts) >= job.size else None


def give_up(training: Training, job: Job, observed: Observed, obstacle: Cause, now: datetime) -> Cause | None:
    """Why an attempt that is not yet training ends now, if it does."""
    workers, seconds = observed.workers_of(job.attempt), training.spec.recovery.start_timeout_seconds
    timeout = timedelta(seconds=seconds)
    placed = [worker.placed_at for worker in workers if worker.placed_at]

    # With nothing placed there is nothing to give back, and waiting pods keep an autoscaler working.
    if 0 < len(placed) < job.size:
        held = f"{len(placed)} of {job.size} workers"
        is_short = lacks_quota(obstacle) or any(worker.lacks_room for worker in workers)
        may_shrink = can_do_without(training, job, workers)  # then it blocks nobody for ever
        if is_short and not may_shrink and (other := _make_way_for(training, observed.rivals)):
            found = "fit into the quota" if lacks_quota(obstacle) else "found a node"
            return Cause(Reason.YIELDED, f"only {held} {found}, and they make way for {other}")
        if now >= min(placed) + timeout:
            return Cause(Reason.START_TIMEOUT, f"only {held} were placed in {seconds} s ({obstacle.message})")
    if cause := _stuck_worker(workers, seconds, now):
        return cause
    if (since := running_since(job, workers)) and now >= since + timeout:
        message = f"the workers did not meet in {seconds} s ({obstacle.message})"
        return Cause(Reason.RENDEZVOUS_TIMEOUT, message, obstacle.worker)
    return None


def _stuck_worker(workers: list[WorkerPod], seconds: int, now: datetime) -> Cause | None:
    timeout = timedelta(seconds=seconds)
    for worker in workers:
        if worker.unacknowledged_for(timeout, now):
            message = (
                f"node {worker.node} did not take up worker {worker.index} in {seconds} s: check its kubelet"
            )
            return Cause(Reason.START_TIMEOUT, message, worker.index, node=worker.node)
        if (init := worker.initializing) and now >= init.started_at + timeout:
            message = (
                f"init container {init.name} of worker {worker.index} did not end in {seconds} s: see "
                f"`kubectl logs {worker.name} -c {init.name}`, or raise recovery.startTimeoutSeconds"
            )
            return Cause(Reason.START_TIMEOUT, message, worker.index, node=worker.node)
    return None


def _make_way_for(training: Training, rivals: tuple[Rival, ...]) -> str | None:
    """Names the run to yield to, if there is one. That of another namespace is another tenant's business."""
    if training.status.restarts_by_cause.get(Reason.YIELDED, 0) >= _MOST_YIELDS:
        rivals = tuple(rival for rival in rivals if rival.holds_nodes)
    if (older := older_rival(training, rivals)) is None:
        return None
    return f"the older run {older.name}" if older.namespace == training.namespace else "an older run"


def older_rival(training: Training, rivals: tuple[Rival, ...]) -> Training | None:
    """The oldest run that waits for the same kind of room, if it is older. No two runs name each other."""
    selector = training.node_selector

    def shares_nodes(other: Training) -> bool:
        overlaps = all(selector.get(key, value) == value for key, value in other.node_selector.items())
        return overlaps and other.gpu_resource == training.gpu_resource

    competing = (rival.run for rival in rivals if rival.lacks_quota or shares_nodes(rival.run))
    oldest = min(competing, key=_AGE, default=None)
    return oldest if oldest and _AGE(oldest) < _AGE(training) else None
