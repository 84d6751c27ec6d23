"""Decides, from a run and what is there, its next status and what to do. Pure.

The status is written before any action is taken, and the write that counts an attempt also closes it. So a
pass can die anywhere, and the next one comes to the same decisions. Only a run's first Job comes before its
status: see reconcile.py.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from mnist_api.reasons import BLOCKING, UNCHARGED, Reason
from mnist_api.status import Phase, Status
from mnist_operator.actions import Action, CreateClaim, CreateServer, CreateSpares, DeleteJob, StartAttempt
from mnist_operator.observed import LINGER, Job, Observed, WorkerPod
from mnist_operator.policies import (
    blame,
    claims,
    cleanup,
    diagnosis,
    expansion,
    failure,
    findings,
    liveness,
    queue,
    restart,
    rounds,
    server,
    size,
    startup,
    straggler,
)
from mnist_operator.policies.cause import Cause, listed
from mnist_operator.status import NO_STORAGE, explain, whole_second, with_derived_fields, with_worker_news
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
    observed = liveness.mark_lost(observed, status, now)
    if status.finished:
        return _with_room(training, _after_the_end(training, observed, now), observed, now)

    if training.spec_error:  # running pods go on as they are
        status = explain(status, status.phase or "Pending", Reason.INVALID_SPEC, training.spec_error)
        decided = Plan(status, queue.let_go(observed))
    else:
        status = _with_storage(training, status, observed)
        status = status.replace(defaults=status.defaults or training.defaults.to_json())
        if status.phase is None:  # its first Job may be there already
            status = claims.with_serving(training, status, observed.claim)
            training = replace(training, status=training.status.replace(storage=status.storage))
        if job := observed.job(status.attempt):
            decided = _during_attempt(training, status, job, observed, now)
        elif status.job_name and status.reason == Reason.DEACTIVATED:  # Kueue deletes such a Job in time
            decided = Plan(restart.next_attempt(status, now))
        elif status.job_name:
            cause = Cause(Reason.INTERRUPTED, f"Job {status.job_name} was deleted")
            decided = _end_attempt(training, status, cause, now)
        else:
            decided = _between_attempts(training, status, observed, now)
        decided = _with_room(training, decided, observed, now)
    workers = observed.workers_of(decided.status.attempt)
    reports_silence = decided.status.reason == Reason.WORKER_SILENT
    silent = liveness.silent_workers(observed, workers) if reports_silence else ()
    workers = [
        replace(each, ready=False) if each.lost_with_node or each.index in silent else each
        for each in workers
    ]
    status = with_derived_fields(training, decided.status, workers, now)
    wake_at = min(filter(None, [decided.wake_at, observed.recheck_at]), default=None)
    return replace(decided, status=status, wake_at=wake_at)


def _with_storage(training: Training, status: Status, observed: Observed) -> Status:
    storage = training.location
    return status.replace(
        storage=storage.replace(size=observed.claim.size) if storage and observed.claim else storage
    )


def _with_room(training: Training, decided: Plan, observed: Observed, now: datetime) -> Plan:
    """Adds what holds room for the run or gives it back: spare pods, its reservation and its server."""
    move = straggler.wanted_move(training, decided.status, observed, now)
    wanted = move.spares if move else size.spares_to_grow(training, decided.status, observed)
    reservations = queue.keep_reservations(training, decided.status, observed, now)
    spares, serving = (
        size.keep_spares(wanted, observed),
        server.keep_server(training, decided.status, observed, now),
    )
    actions = [*decided.actions, *spares, *serving, *reservations]  # a reservation owns the server's Job
    actions += cleanup.release_volumes(training, decided.status, observed, now)
    # A refusal ends the pass, and must not keep the run from giving back what it holds.
    actions.sort(key=lambda each: isinstance(each, CreateClaim | CreateServer | CreateSpares | StartAttempt))
    return replace(decided, actions=actions, poll=decided.poll or server.is_failed(observed))


def _end_attempt(training: Training, status: Status, cause: Cause, now: datetime) -> Plan:
    return Plan(restart.restart_or_fail(training, status, cause, ended=now, now=now))


def _resize(training: Training, status: Status, resize: size.Resize, now: datetime) -> Plan:
    status = status.replace(size=resize.size if resize.size < training.spec.workers else None)
    return _end_attempt(training, status, resize.cause, now)


def _during_attempt(training: Training, status: Status, job: Job, observed: Observed, now: datetime) -> Plan:
    """Takes in what the workers say. Then the attempt ends, or trains, or is still starting."""
    workers, heartbeat = observed.workers_of(job.attempt), observed.heartbeat
    status = with_worker_news(_with_job(status, job, workers), heartbeat)
    status = findings.take_in(training, status, heartbeat, workers)
    status, too_many = rounds.count(training, status, workers, heartbeat, now)
    status = _read_final_report(training, status, workers, now)
    if status.finished:
        return Plan(status)
    if too_many:
        return _end_attempt(training, status, too_many, now)
    if cause := failure.first_failure(job, workers, all_ran=status.active_since is not None, now=now):
        return _stop_survivors(training, status, server.excuse(training, cause, observed, now), workers, now)
    if ending := _planned_end(training, status, job, observed, now):
        return ending
    met = heartbeat is not None and heartbeat.stage not in ("Starting", "Rendezvous")
    met = met or sum(worker.ready for worker in workers) >= job.size
    if status.phase == "Running" or (met and not server.is_away(training, observed, now)):
        return _while_training(training, status, job, observed, now)
    return _while_starting(training, status, job, observed, now)


def _with_job(status: Status, job: Job, workers: list[WorkerPod]) -> Status:
    if status.job_name is None:
        status = findings.without_measurements(status)
    return (status if status.phase else _creating(status)).replace(
        job_name=job.name,
        next_attempt_time=None,
        start_time=status.start_time or job.created,
        active_since=status.active_since or startup.running_since(job, workers),
    )


def _planned_end(
    training: Training, status: Status, job: Job, observed: Observed, now: datetime
) -> Plan | None:
    """Ends an attempt that has not failed: for a deadline, a suspension, an edit, a queue or a bad node."""
    if (deadline := restart.deadline(training, status)) and now >= deadline:
        message = f"the run used up its activeDeadlineSeconds of {training.spec.active_deadline_seconds}"
        return _end_attempt(training, status, Cause(Reason.DEADLINE_EXCEEDED, message), now)
    if training.spec.suspend:
        return Plan(_suspended(training, restart.next_attempt(status, now), stopping=True))
    if job.shape != training.shape or job.size < training.least_size:
        edit = Cause(Reason.SPEC_CHANGED, "the spec changed")
        return _end_attempt(training, status.replace(size=None), edit, now)
    if queue.has_lost_quota(training, status, job, observed):
        return _end_attempt(training, status.replace(size=None), queue.TAKEN_BACK, now)
    move = blame.move(training.status, status, observed)
    return _end_attempt(training, status, move, now) if move else None


def _while_training(training: Training, status: Status, job: Job, observed: Observed, now: datetime) -> Plan:
    workers, growth = observed.workers_of(job.attempt), size.grow(training, status, job, observed)
    is_heard = not liveness.silence(training.status, observed, workers)
    if growth and now >= growth.due and is_heard:
        return _resize(training, status, growth, now)
    move = straggler.wanted_move(training, status, observed, now)
    if move and is_heard and straggler.is_due(move, observed):
        return _end_attempt(training, straggler.with_blame(status, move), move.cause, now)
    wakes = [restart.deadline(training, status), growth.due if growth and now < growth.due else None]
    status = _running(training, straggler.clear_nodes(status, now), job, observed, now)
    actions = _clear_earlier_attempts(training, status, observed, now) + expansion.grow(status, observed)
    return Plan(status, actions, wake_at=min(filter(None, wakes), default=None))


def _while_starting(training: Training, status: Status, job: Job, observed: Observed, now: datetime) -> Plan:
    workers = observed.workers_of(job.attempt)
    obstacle = server.in_the_way(training, diagnosis.diagnose(training, job, observed, now), observed, now)
    if shrinking := size.shrink(training, job, workers, obstacle):
        if now >= shrinking.due:
            return _resize(training, status, shrinking, now)
    elif cause := startup.give_up(training, job, observed, obstacle, now):
        return _end_attempt(training, status, server.excuse(training, cause, observed, now), now)
    # A restart keeps showing its cause until training goes on or something else is in the way.
    held_up = obstacle.reason in (*BLOCKING, Reason.QUEUED) or any(each.initializing for each in workers)
    if status.phase != "Restarting" or held_up:
        placed = sum(worker.node is not None for worker in workers) >= job.size
        status = _explained(status, "Starting" if placed else "Pending", obstacle)
    actions = _clear_earlier_attempts(training, status, observed, now)
    if job.queued:
        return Plan(status, actions, wake_at=queue.next_look(job, now))
    return Plan(status, actions, wake_at=restart.deadline(training, status), poll=True)


def _clear_earlier_attempts(
    training: Training, status: Status, observed: Observed, now: datetime
) -> list[Action]:
    """Deletes their Jobs, but for that of the last failure, whose pods stay for their logs."""
    kept = {status.attempt, status.last_failure.attempt if status.last_failure else None}
    actions = cleanup.retire(training, observed, (_attempts(observed) & kept) - {status.attempt}, now)
    return actions + [DeleteJob(job) for job in observed.jobs if job.attempt not in kept and not job.deleting]


def _running(training: Training, status: Status, job: Job, observed: Observed, now: datetime) -> Status:
    workers = observed.workers_of(job.attempt)
    if silence := liveness.silence(training.status, observed, workers):
        return _explained(status, "Running", silence)
    notes = [f"training on {size.describe(training, job, observed, now)}"]
    if down := sorted({each.node or "" for each in workers if liveness.on_down_node(each, observed, now)}):
        notes.append(f"Kubernetes has lost sight of {listed('node', down)}, but the run goes on there")
    if training.location is None:
        notes.append(NO_STORAGE)
    elif status.checkpoint and status.checkpoint.error:
        notes.append(f"checkpoints are failing ({status.checkpoint.error})")
    away = server.obstacle(training, observed, now)
    notes += filter(None, [away.message if away else None, expansion.note(status, observed)])
    if training.spec.tracking and status.tracking and status.tracking.error:
        notes.append(f"tracking is behind, and will catch up ({status.tracking.error})")
    if (last := status.last_failure) and last.attempt == job.attempt:
        count = f" ({status.restarts} of {training.spec.recovery.max_restarts})"
        notes.append(
            f"restarted in place{'' if last.reason in UNCHARGED else count} after this: {last.message}"
        )
    if observed.unreachable:
        notes.append("progress is stale, because the operator cannot reach worker 0")
    return explain(status, "Running", Reason.TRAINING, "; ".join(notes))


def _stop_survivors(
    training: Training, status: Status, cause: Cause, workers: list[WorkerPod], now: datetime
) -> Plan:
    """The attempt ends only once all workers have, since the last to report may be the culprit."""
    if not any(worker.alive(now) or worker.unexplained(now) for worker in workers):
        exits = [worker.exit.time if worker.exit else now for worker in workers]
        return Plan(restart.restart_or_fail(training, status, cause, ended=max(exits, default=now), now=now))
    if cause.reason != Reason.PEER_LOST:  # only an effect: the cause is about to be reported
        final = restart.why_final(training, status, cause) is not None
        phase = status.phase if final else "Restarting"
        status = explain(status, phase, cause.reason, f"{cause.message}; stopping the workers")
    return Plan(status, cleanup.stop(workers, now), poll=True)


def _between_attempts(training: Training, status: Status, observed: Observed, now: datetime) -> Plan:
    stopped = observed.workers_of(status.attempt - 1)
    status = _read_final_report(training, rounds.count(training, status, stopped, None, now)[0], stopped, now)
    if status.finished:  # it got there while it was being stopped
        return Plan(status)
    actions = cleanup.retire(training, observed, _attempts(observed), now)
    stopping = any(worker.alive(now) for worker in observed.workers) or not all(
        cleanup.creates_no_more_pods(job, observed.workers_of(job.attempt)) for job in observed.jobs
    )
    lingering = any(not worker.ended and not worker.lost(now) for worker in observed.workers)
    if training.spec.suspend:
        status = _suspended(training, status, stopping=stopping)
        if claims.awaits_code(training) and observed.claim is None:
            actions = [*actions, CreateClaim()]
            if observed.refusal:
                status = explain(status, "Suspended", Reason.CREATE_REFUSED, observed.refusal)
        return Plan(status, actions, poll=stopping or lingering)
    if aside := queue.deactivation(training, status, observed):  # the Job stays, and with it the Workload
        return _deactivated(status, aside, observed, now)
    status = _awaiting_attempt(training, status, observed)
    if stopping or (status.reason == Reason.MOVED and cleanup.room_is_held(observed, now)):
        return Plan(status, actions, poll=True)
    if (held := queue.reservation(training, status, observed)) and not held.admitted:
        status = _explained(status.replace(size=None), "Pending", queue.waiting(training, held, observed))
        return Plan(status, actions, wake_at=queue.next_look(held, now), poll=lingering)
    if (due := status.next_attempt_time) and now < due:
        return Plan(status, actions, wake_at=due, poll=lingering or status.reason == Reason.YIELDED)
    return _start_attempt(training, status, observed, actions, now)


def _deactivated(status: Status, cause: Cause, observed: Observed, now: datetime) -> Plan:
    """Says so at once, as the queue may soon delete the evidence. The workers then have yet to save."""
    if any(worker.alive(now) for worker in observed.workers):
        cause = replace(cause, message="the queue has deactivated the run; stopping the workers")
    status = _explained(status.replace(next_attempt_time=None, size=None), "Pending", cause)
    return Plan(status, cleanup.stop(observed.workers, now), poll=True)


def _awaiting_attempt(training: Training, status: Status, observed: Observed) -> Status:
    """An edit cuts the wait short. So does the start of the run that this one made way for."""
    if status.phase in (None, "Suspended") or status.reason in (*BLOCKING, Reason.QUEUED):
        status = _creating(status)
    edited = status.observed_generation != training.generation
    way_is_free = status.reason == Reason.YIELDED and startup.older_rival(training, observed.rivals) is None
    return status.replace(next_attempt_time=None) if edited or way_is_free else status


def _start_attempt(
    training: Training, status: Status, observed: Observed, actions: list[Action], now: datetime
) -> Plan:
    status = claims.with_serving(training, status, observed.claim)
    training = replace(training, status=status)
    obstacle = claims.claim_obstacle(training, observed.claim)
    if obstacle := obstacle or server.rules_out_attempt(training, observed, now):
        return Plan(_explained(status, "Pending", obstacle), actions, poll=True)
    if observed.refusal:
        status = explain(status, "Pending", Reason.CREATE_REFUSED, observed.refusal)
    if held := queue.reservation(training, status, observed):
        if not held.active:  # until it says so, the queue would not wait for the workers to stop
            return Plan(status, actions, poll=True)
        if held.size < training.size:
            status = status.replace(size=held.size)
    start = StartAttempt(status.attempt, claims.needs_one_node(training, observed.claim), held)
    return Plan(status, [*actions, start], poll=True)


def _explained(status: Status, phase: Phase, cause: Cause) -> Status:
    return explain(status, phase, cause.reason, cause.message)


def _creating(status: Status) -> Status:
    return explain(status, "Pending", Reason.CREATING, "creating the workers")


def _suspended(training: Training, status: Status, *, stopping: bool) -> Status:
    if stopping:
        message = "stopping the workers"
    elif training.location is None:
        message = "set suspend to false to start; with no storage that is from step 0"
    else:
        step = status.saved_step
        message = f"set suspend to false to {'start' if step is None else f'go on from step {step}'}"
    return explain(status.replace(next_attempt_time=None, size=None), "Suspended", Reason.SUSPENDED, message)


def _read_final_report(training: Training, status: Status, workers: list[WorkerPod], now: datetime) -> Status:
    for worker in workers:
        if worker.index == 0 and worker.exit and (report := worker.exit.report):
            status = findings.take_in(training, with_worker_news(status, report), report, workers)
            if report.reason == Reason.COMPLETED and report.result:
                found = findings.of_result(training, status, report.result, workers)
                status, result = status.replace(findings=found), report.result.replace(findings=found or None)
                return restart.complete(training, status, result, ended=worker.exit.time, now=now)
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
    actions = cleanup.retire(training, observed, _attempts(observed), now)
    return Plan(status, actions, wake_at=expiry, poll=holding)


def _attempts(observed: Observed) -> set[int]:
    return {job.attempt for job in observed.jobs} | {worker.attempt for worker in observed.workers}
