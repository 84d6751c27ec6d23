"""Decides, from a run and what is there, its next status and what to do. Pure.

The status is written before any action is taken but a run's first start, and an attempt is closed by the
same write that counts it. So a pass can die anywhere, and the next one comes to the same decisions.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from mnist_api.reasons import BLOCKING, Reason
from mnist_api.status import Status
from mnist_operator.actions import Action, CreateClaim, DeleteJob, StartAttempt
from mnist_operator.observed import LINGER, Job, Observed, Worker
from mnist_operator.policies import (
    blame,
    claims,
    cleanup,
    diagnosis,
    failure,
    liveness,
    queue,
    restart,
    rounds,
    size,
    startup,
)
from mnist_operator.policies.cause import Cause, listed
from mnist_operator.status import NO_STORAGE, absorb, completed, explain, whole_second
from mnist_operator.training import Training


@dataclass(frozen=True)
class Plan:
    status: Status
    actions: list[Action] = field(default_factory=list)
    wake_at: datetime | None = None
    """When to look again even if nothing changes."""
    poll: bool = False
    """Look again soon: something that no watch reports may change."""


def plan(training: Training, observed: Observed, now: datetime) -> Plan:
    status = training.status
    if training.deleting:
        return Plan(status)
    observed = liveness.mark_lost(observed, status.attempt, now)
    if status.finished:
        return _with_spares(training, _after_the_end(training, observed, now), observed)

    if training.spec_error:  # running pods go on as they are
        status = status.replace(phase=status.phase or "Pending")
        decided = Plan(explain(status, Reason.INVALID_SPEC, training.spec_error))
    else:
        status = status.replace(
            defaults=status.defaults or training.defaults.to_json(), storage=training.location
        )
        if job := observed.job(status.attempt):
            decided = _during_attempt(training, status, job, observed, now)
        elif status.job_name and status.reason == Reason.DEACTIVATED:  # Kueue deletes such a Job in time
            decided = Plan(restart.next_attempt(status, now))
        elif status.job_name:
            cause = Cause(Reason.INTERRUPTED, f"Job {status.job_name} was deleted")
            decided = Plan(restart.restart_or_fail(training, status, cause, ended=now, now=now))
        else:
            decided = _between_attempts(training, status, observed, now)
        decided = _with_spares(training, decided, observed)
    workers = observed.workers_of(decided.status.attempt)
    silent = (
        liveness.silent_workers(observed, workers) if decided.status.reason == Reason.WORKER_SILENT else ()
    )
    workers = [
        replace(each, ready=False) if each.stranded or each.index in silent else each for each in workers
    ]
    return replace(decided, status=completed(training, decided.status, workers, now))


def _with_spares(training: Training, decided: Plan, observed: Observed) -> Plan:
    return replace(decided, actions=[*decided.actions, *size.keep_spares(training, decided.status, observed)])


def _resized(training: Training, status: Status, resize: size.Resize, now: datetime) -> Plan:
    status = status.replace(size=resize.size if resize.size < training.spec.workers else None)
    return Plan(restart.restart_or_fail(training, status, resize.cause, ended=now, now=now))


def _during_attempt(training: Training, status: Status, job: Job, observed: Observed, now: datetime) -> Plan:
    workers = observed.workers_of(job.attempt)
    if status.phase is None:
        status = _creating(status)
    status = absorb(status.replace(job_name=job.name), observed.heartbeat).replace(
        next_attempt_time=None,
        start_time=status.start_time or job.created,
        active_since=status.active_since or startup.running_since(job, workers),
    )
    status, too_many = rounds.count(training, status, workers, observed.heartbeat, now)
    status = _hear_last_words(training, status, workers, now)
    if status.finished:
        return Plan(status)
    if too_many:
        return Plan(restart.restart_or_fail(training, status, too_many, ended=now, now=now))
    if cause := failure.first_failure(job, workers, all_ran=status.active_since is not None, now=now):
        return _wind_down(training, status, cause, workers, now)

    deadline = restart.deadline(training, status)
    if deadline and now >= deadline:
        limit = training.spec.active_deadline_seconds
        cause = Cause(Reason.DEADLINE_EXCEEDED, f"the run used up its activeDeadlineSeconds of {limit}")
    elif training.spec.suspend:
        return Plan(_suspended(training, restart.next_attempt(status, now), stopping=True))
    elif job.shape != training.shape or job.size < training.least_size:
        status, cause = status.replace(size=None), Cause(Reason.SPEC_CHANGED, "the spec changed")
    if cause := cause or blame.move(training.status, status, observed):
        return Plan(restart.restart_or_fail(training, status, cause, ended=now, now=now))

    # The last failure's pods stay, for their logs.
    kept = (job.attempt, status.last_failure.attempt if status.last_failure else None)
    older = _attempts(observed) - {job.attempt}
    actions = _retire(training, observed, older & set(kept), now)
    actions += [DeleteJob(each) for each in observed.jobs if each.attempt not in kept and not each.deleting]

    heartbeat = observed.heartbeat
    met = heartbeat is not None and heartbeat.stage not in ("Starting", "Rendezvous")
    if status.phase == "Running" or met or sum(worker.ready for worker in workers) >= job.size:
        growth = size.grow(training, status, job, observed)
        if growth and now >= growth.due and not liveness.silence(training.status, observed, workers):
            return _resized(training, status, growth, now)
        wakes = [deadline, growth.due if growth and now < growth.due else None]
        status = _running(training, status, job, observed, now)
        return Plan(status, actions, wake_at=min(filter(None, wakes), default=None))

    obstacle = diagnosis.diagnose(training, job, workers, observed, now)
    if (shrinking := size.shrink(training, job, workers, obstacle)) and now >= shrinking.due:
        return _resized(training, status, shrinking, now)
    rivals = (
        () if size.can_do_without(training, job, workers) else observed.rivals
    )  # it blocks nobody for ever
    if not shrinking and (
        cause := startup.give_up(training, job, workers, rivals, obstacle=obstacle, now=now)
    ):
        return Plan(restart.restart_or_fail(training, status, cause, ended=now, now=now))
    # A restart keeps showing its cause until training goes on or something else is in the way.
    held_up = obstacle.reason in (*BLOCKING, Reason.QUEUED) or any(each.initializing for each in workers)
    if status.phase != "Restarting" or held_up:
        placed = sum(worker.node is not None for worker in workers) >= job.size
        status = explain(
            status.replace(phase="Starting" if placed else "Pending"), obstacle.reason, obstacle.message
        )
    if job.queued:
        return Plan(status, actions, wake_at=now + queue.RECHECK)
    return Plan(status, actions, wake_at=deadline, poll=True)


def _running(training: Training, status: Status, job: Job, observed: Observed, now: datetime) -> Status:
    workers = observed.workers_of(job.attempt)
    if silence := liveness.silence(training.status, observed, workers):
        return explain(status.replace(phase="Running"), silence.reason, silence.message)
    notes = [f"training on {size.describe(training, job, observed, now)}"]
    if down := sorted({each.node or "" for each in workers if liveness.on_down_node(each, observed, now)}):
        notes.append(f"Kubernetes has lost sight of {listed('node', down)}, but the run goes on there")
    if training.location is None:
        notes.append(NO_STORAGE)
    elif status.checkpoint and status.checkpoint.error:
        notes.append(f"checkpoints are failing ({status.checkpoint.error})")
    if training.spec.tracking and status.tracking and status.tracking.error:
        notes.append(f"tracking is behind, and will catch up ({status.tracking.error})")
    if (last := status.last_failure) and last.attempt == job.attempt:
        count = f"{status.restarts} of {training.spec.recovery.max_restarts}"
        notes.append(f"restarted in place ({count}) after this: {last.message}")
    if observed.unreachable:
        notes.append("progress is stale, because the operator cannot reach worker 0")
    return explain(status.replace(phase="Running"), Reason.TRAINING, "; ".join(notes))


def _wind_down(
    training: Training, status: Status, cause: Cause, workers: list[Worker], now: datetime
) -> Plan:
    """Stops the survivors. The attempt is judged once all have spoken, since the last may be the culprit."""
    if not any(worker.alive(now) or worker.unexplained(now) for worker in workers):
        exits = [worker.exit.time if worker.exit else now for worker in workers]
        return Plan(restart.restart_or_fail(training, status, cause, ended=max(exits, default=now), now=now))
    if cause.reason != Reason.PEER_LOST:  # an echo: the real cause is about to be heard
        final = restart.why_final(training, status, cause) is not None
        status = status.replace(phase=status.phase if final else "Restarting")
        status = explain(status, cause.reason, f"{cause.message}; stopping the workers")
    return Plan(status, cleanup.stop(workers, now), poll=True)


def _between_attempts(training: Training, status: Status, observed: Observed, now: datetime) -> Plan:
    stopped = observed.workers_of(status.attempt - 1)
    status = _hear_last_words(training, rounds.count(training, status, stopped, None, now)[0], stopped, now)
    if status.finished:  # it got there while it was being stopped
        return Plan(status)
    actions = _retire(training, observed, _attempts(observed), now)
    stopping = any(worker.alive(now) for worker in observed.workers) or not all(
        cleanup.spent(job, observed.workers_of(job.attempt)) for job in observed.jobs
    )
    lingering = any(not worker.ended and not worker.lost(now) for worker in observed.workers)
    if training.spec.suspend:
        status = _suspended(training, status, stopping=stopping)
        if claims.awaits_code(training) and observed.claim is None:
            actions = [*actions, CreateClaim()]
            status = explain(status, Reason.CREATE_REFUSED, observed.refusal) if observed.refusal else status
        return Plan(status, actions, poll=stopping or lingering)
    if aside := queue.deactivation(training, status, observed):  # the Job stays, and with it the Workload
        status = explain(status.replace(phase="Pending", next_attempt_time=None), aside.reason, aside.message)
        return Plan(status, cleanup.stop(observed.workers, now), poll=True)

    if status.phase in (None, "Suspended") or status.reason in BLOCKING:
        status = _creating(status)
    yielded = status.reason == Reason.YIELDED
    edited = status.observed_generation != training.generation
    if edited or (yielded and startup.elder_of(training, observed.rivals) is None):
        status = status.replace(next_attempt_time=None)
    if stopping:
        return Plan(status, actions, poll=True)
    if status.next_attempt_time and now < status.next_attempt_time:
        return Plan(status, actions, wake_at=status.next_attempt_time, poll=yielded or lingering)

    if obstacle := claims.claim_obstacle(replace(training, status=status), observed.claim):
        return Plan(
            explain(status.replace(phase="Pending"), obstacle.reason, obstacle.message), actions, poll=True
        )
    if observed.refusal:
        status = explain(status.replace(phase="Pending"), Reason.CREATE_REFUSED, observed.refusal)
    start = StartAttempt(status.attempt, one_node=claims.needs_one_node(training, observed.claim))
    return Plan(status, [*actions, start], poll=True)


def _creating(status: Status) -> Status:
    return explain(status.replace(phase="Pending"), Reason.CREATING, "creating the workers")


def _suspended(training: Training, status: Status, *, stopping: bool) -> Status:
    if stopping:
        message = "stopping the workers"
    elif training.location is None:
        message = "set suspend to false to start; with no storage that is from step 0"
    else:
        step = status.checkpoint.step if status.checkpoint else None
        message = f"set suspend to false to {'start' if step is None else f'go on from step {step}'}"
    status = status.replace(phase="Suspended", next_attempt_time=None, size=None)
    return explain(status, Reason.SUSPENDED, message)


def _hear_last_words(training: Training, status: Status, workers: list[Worker], now: datetime) -> Status:
    for worker in workers:
        if worker.index == 0 and worker.exit and (report := worker.exit.report):
            status = absorb(status, report)
            if report.reason == Reason.COMPLETED and report.result:
                return restart.complete(training, status, report.result, ended=worker.exit.time, now=now)
    return status


def _after_the_end(training: Training, observed: Observed, now: datetime) -> Plan:
    status = training.status
    if status.observed_generation != training.generation:  # `kubectl wait` and Flux compare these
        conditions = [each.replace(observed_generation=training.generation) for each in status.conditions]
        status = status.replace(observed_generation=training.generation, conditions=conditions)
    end, retention = status.completion_time or whole_second(now), training.spec.pod_retention_seconds
    holding = any(not worker.ended and not worker.deleted_by for worker in observed.workers)
    if status.result and holding and now < end + LINGER:  # the others are about to exit too
        return Plan(status, wake_at=end + LINGER)
    expiry = None if retention is None else end + timedelta(seconds=retention)
    if expiry and now >= expiry:
        return Plan(status, [DeleteJob(job) for job in observed.jobs if not job.deleting])
    return Plan(status, _retire(training, observed, _attempts(observed), now), wake_at=expiry, poll=holding)


def _retire(training: Training, observed: Observed, attempts: set[int], now: datetime) -> list[Action]:
    return cleanup.retire(observed, attempts, now, logs_stored=training.location is not None)


def _attempts(observed: Observed) -> set[int]:
    return {job.attempt for job in observed.jobs} | {worker.attempt for worker in observed.workers}
