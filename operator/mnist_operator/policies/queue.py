"""Where does this run stand in its queue?

A queue orders Jobs by their age, and takes back the quota of one whose pods fail. So the Job in the queue is
a reservation, which has no pods and lasts over all attempts. An attempt's own Job is in a queue only if that
claims it unasked, or if the cluster is too old for Jobs without pods.
"""

import re
from datetime import datetime, timedelta

from mnist_api.reasons import Reason
from mnist_api.status import Status
from mnist_operator.actions import Action, DeleteJob, ReportToQueue
from mnist_operator.observed import Job, Observed, Reservation
from mnist_operator.policies.cause import Cause
from mnist_operator.training import QUEUE_LABEL, TIME_LIMIT_LABEL, Training

TAKEN_BACK = Cause(Reason.EVICTED, "the queue took its quota back")
# No watch reports on Workloads, and a queue may hold thousands of Jobs for days.
_FIRST_LOOK, _RAREST_LOOK = timedelta(seconds=3), timedelta(seconds=60)
_FIXES = {
    r"LocalQueue \S+ doesn't exist": f"correct the label {QUEUE_LABEL}; see `kubectl get localqueues`",
    r"> maximum capacity": "ask for less, set minWorkers, or ask the queue's admin for more quota",
    r"is inactive|ClusterQueue \S+ doesn't exist|unavailable in ClusterQueue|namespace doesn't match": (
        "ask the queue's admin, or choose another queue"
    ),
}


def reservation(training: Training, status: Status, observed: Observed) -> Reservation | None:
    """The one that serves the run as it is now. Quota that is held is not given up for an annotation."""
    if status.finished or training.spec.suspend:
        return None
    fitting = [
        each
        for each in observed.reservations
        if each.shape == training.shape and not each.deleting
        if (each.size >= training.least_size if each.admitted else each.request == training.queue_request)
    ]
    return max(fitting, key=lambda each: each.admitted, default=None)


def has_lost_quota(training: Training, status: Status, job: Job, observed: Observed) -> bool:
    held = reservation(training, status, observed)
    return training.queue is not None and not job.in_queue and not (held and held.admitted)


def keep_reservations(training: Training, status: Status, observed: Observed, now: datetime) -> list[Action]:
    """The queue hands on a reservation's quota once that is deleted, or reports no active pods."""
    held, job = reservation(training, status, observed), observed.job(status.attempt)
    has_pods = any(not each.ended and not each.lost(now) for each in observed.workers)
    in_use = has_pods or (job is not None and not status.finished)
    actions: list[Action] = []
    for each in (each for each in observed.reservations if not each.deleting):
        active = each.size if each.admitted else each.active if in_use else 0
        ready = active if each.admitted and status.phase == "Running" else 0
        if each is not held and not in_use:
            actions.append(DeleteJob(each))
        elif (active, ready) != (each.active, each.ready) or not each.is_marked:
            actions.append(ReportToQueue(each, active, ready))
    return actions


def let_go(observed: Observed) -> list[Action]:
    """For a run that the operator cannot steer. Kueue then stops the workers of one that it has evicted."""
    return [ReportToQueue(each, 0, 0) for each in observed.reservations if each.active and not each.admitted]


def held_back(
    training: Training, status: Status, observed: Observed, now: datetime
) -> Job | Reservation | None:
    """The Job whose Workload is worth a look: one that has waited for a moment, or has been taken back."""
    if held := reservation(training, status, observed):
        return held if not held.admitted and now >= held.created + _FIRST_LOOK else None
    if job := observed.job(status.attempt):
        return job if job.queued and now >= job.created + _FIRST_LOOK else None
    job = observed.job(status.attempt - 1)
    return job if job and job.queued else None


def next_look(job: Job | Reservation, now: datetime) -> datetime:
    return now + min(max(_FIRST_LOOK, 2 * (now - job.created)), _RAREST_LOOK)


def waiting(training: Training, job: Job | Reservation, observed: Observed) -> Cause:
    message = (
        f"waiting for {f'queue {training.queue}' if training.queue else 'a queue'} to admit Job {job.name}"
    )
    if obstacle := observed.workload and observed.workload.obstacle:
        fix = next((f": {fix}" for sign, fix in _FIXES.items() if re.search(sign, obstacle)), "")
        message += f" ({obstacle}){fix}"
    return Cause(Reason.QUEUED, message)


def deactivation(training: Training, status: Status, observed: Observed) -> Cause | None:
    """A new Job would be a new Workload, and so undo it."""
    anew = "suspend and resume the run to queue it anew"
    if (workload := observed.workload) and not workload.active:
        why = f" ({workload.evicted.message})" if workload.evicted and workload.evicted.message else ""
        fix = f"set that Workload's spec.active to true, or {anew}"
        if training.queue_time_limit:
            fix += f"; if its time is up, first raise the run's label {TIME_LIMIT_LABEL}"
        return Cause(Reason.DEACTIVATED, f"the queue has deactivated Workload {workload.name}{why}: {fix}")
    jobs = filter(None, (observed.job(status.attempt), observed.job(status.attempt - 1)))
    has_job = observed.reservations or any(job.in_queue or job.queued for job in jobs)
    if status.reason == Reason.DEACTIVATED and not has_job:
        return Cause(Reason.DEACTIVATED, f"the queue deactivated the run, and its Job is gone: {anew}")
    return None
