"""How many workers does a run with minWorkers train on?

While it has fewer than it asks for, a spare pod stands in for each one that is missing. A pending spare shows
the demand to an autoscaler, and a running one proves that there is room, and holds it.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from mnist_api.reasons import Reason
from mnist_api.status import Status
from mnist_operator.actions import Action, CreateSpares, DeleteJob
from mnist_operator.observed import Job, Observed, WorkerPod
from mnist_operator.policies import queue
from mnist_operator.policies.cause import Cause, lacks_quota
from mnist_operator.training import Training

_UNPLACED_SECONDS = 30
_SETTLING = timedelta(seconds=30)  # the nodes of one scale-up come close together
_LONGEST_SETTLING = timedelta(minutes=5)
_FIRST_STAY_SECONDS, _LONGEST_STAY_SECONDS = 30, 600
_POD_PATIENCE = timedelta(seconds=8)
_NO_ROOM = "no node has room"


class Resize(NamedTuple):
    size: int
    cause: Cause
    due: datetime


def most(training: Training, observed: Observed) -> int:
    """The workers that the run asks for, or that its queue has admitted."""
    held = queue.reservation(training, training.status, observed)
    return held.size if held else training.spec.workers


def can_do_without(training: Training, job: Job, workers: list[WorkerPod]) -> bool:
    """Some workers have no node, and the others are enough. A smaller Job would lose its place in a queue."""
    least = training.spec.workers if training.queue and job.in_queue else training.least_size
    return least < training.spec.workers and least <= sum(bool(each.node) for each in workers) < job.size


def shrink(training: Training, job: Job, workers: list[WorkerPod], obstacle: Cause) -> Resize | None:
    """For an attempt that has yet to start."""
    if not can_do_without(training, job, workers):
        return None
    unplaced = [each for each in workers if each.node is None]
    if lacks_quota(obstacle):
        why = "the namespace's quota has no room"
    elif len(workers) >= job.size and all(each.unschedulable is not None for each in unplaced):
        why = _NO_ROOM
    else:
        return None
    size = len(workers) - len(unplaced)
    patience = min(_UNPLACED_SECONDS, training.spec.recovery.start_timeout_seconds)
    since = max((each.created for each in unplaced), default=job.created)
    cause = Cause(Reason.RESIZED, f"going on with {_share(training, size)}: {why}")
    return Resize(size, cause, since + timedelta(seconds=patience))


def grow(training: Training, status: Status, job: Job, observed: Observed) -> Resize | None:
    """For an attempt that trains. Each resize doubles the time that the next size lasts at least."""
    placed = placed_spares(job.attempt, observed) if job.size < most(training, observed) else []
    starts = [each.started_at for each in placed if each.started_at]
    if not starts or status.active_since is None:
        return None
    settled = min(starts) + _LONGEST_SETTLING
    if len(starts) == len(placed):
        settled = min(settled, max(starts) + _SETTLING)
    resizes = min(status.restarts_by_cause.get(Reason.RESIZED, 0), 10)
    stay = timedelta(seconds=min(_FIRST_STAY_SECONDS << resizes, _LONGEST_STAY_SECONDS))
    size = min(job.size + len(starts), most(training, observed))
    cause = Cause(Reason.RESIZED, f"growing to {_share(training, size)}, as there is room again")
    return Resize(size, cause, max(settled, status.active_since + stay))


def describe(training: Training, job: Job, observed: Observed, now: datetime) -> str:
    """What follows `training on`."""
    if job.size >= training.spec.workers:
        return f"{job.size} worker{'s' if job.size > 1 else ''}"
    awaited = [each for each in observed.spare_jobs if each.attempt == job.attempt]
    if job.size >= most(training, observed):
        why = "the queue had quota for no more"
    elif training.location is None:
        why = "it does not grow, as that takes a restart"
    elif placed_spares(job.attempt, observed):
        why = "there is room again, and it will grow"
    elif awaited and not observed.spares and now >= awaited[0].created + _POD_PATIENCE:
        why = f"the cluster refuses more pods, see `kubectl describe job {awaited[0].name}`"
    else:
        why = _NO_ROOM
    return f"{_share(training, job.size)}: {why}"


def spares_to_grow(training: Training, status: Status, observed: Observed) -> CreateSpares | None:
    """They come only once the workers have their nodes, or they could take a worker's place."""
    job = observed.job(status.attempt) if status.phase == "Running" and training.location else None
    missing = most(training, observed) - job.size if job else 0
    return CreateSpares(status.attempt, missing) if missing > 0 else None


def keep_spares(wanted: CreateSpares | None, observed: Observed) -> list[Action]:
    """Deletes all others. Those of one attempt have one name, so new ones wait until the old are gone."""
    kept = wanted and spare_job_for(wanted, observed)
    actions: list[Action] = [
        DeleteJob(each) for each in observed.spare_jobs if each is not kept and not each.deleting
    ]
    if wanted and not any(each.attempt == wanted.attempt for each in observed.spare_jobs):
        actions.append(wanted)
    return actions


def spare_job_for(wanted: CreateSpares, observed: Observed) -> Job | None:
    key = wanted.attempt, wanted.away_from
    return next((each for each in observed.spare_jobs if (each.attempt, each.away_from) == key), None)


def placed_spares(attempt: int, observed: Observed) -> list[WorkerPod]:
    spares = [each for each in observed.spares if each.attempt == attempt]
    live = [each for each in spares if not (each.done or each.deleted_by or each.marked_down)]
    return [each for each in live if each.node and not observed.is_down(each.node)]


def _share(training: Training, size: int) -> str:
    return f"{size} of {training.spec.workers} workers"
