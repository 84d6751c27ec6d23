"""An attempt has ended: does the run go on, at what cost, and when?"""

from datetime import datetime, timedelta

from mnist_api.reasons import PERMANENT, PLANNED, UNCHARGED, Reason
from mnist_api.result import Result
from mnist_api.resume import worst
from mnist_api.rounds import fault_in
from mnist_api.status import Failure, Phase, Status
from mnist_operator.policies import blame
from mnist_operator.policies.cause import Cause
from mnist_operator.status import explain, whole_second
from mnist_operator.training import Training

_LONGEST_DELAY = 300
_OUT_OF_MEMORY = (Reason.OUT_OF_MEMORY, Reason.GPU_OUT_OF_MEMORY)
_NO_ROOM = (Reason.START_TIMEOUT, Reason.YIELDED, Reason.NODE_REFUSED)
_TAKEN_AWAY = (Reason.EVICTED, Reason.NODE_LOST, Reason.INTERRUPTED)
_TAKEN_AWAY_WITHOUT_DELAY = 3
_LASTED = timedelta(minutes=10)
# Resuming would meet the same fault again.
_NOT_RESUMABLE = (Reason.NON_FINITE_LOSS, Reason.CHECKPOINT_REFUSED, Reason.ACCURACY_TOO_LOW)


def why_final(training: Training, status: Status, cause: Cause) -> str | None:
    """None if the run restarts after `cause`, else what to add to its message."""
    last = status.last_failure
    if cause.reason in PERMANENT:
        return ""
    if cause.reason in UNCHARGED:
        return None
    is_same = last and (last.reason, last.step) == (cause.reason, _step(status, cause))
    if is_same and cause.reason in _OUT_OF_MEMORY:
        when = "with no checkpoint in between" if cause.step is None else "at the same step"
        return f"; it did so twice {when}"
    if training.spec.script and last and _repeats(cause, last):
        return f"; it did so twice at step {cause.step}, so it is not tried again"
    if status.restarts >= training.spec.recovery.max_restarts:
        return f"; no restart is left (recovery.maxRestarts is {training.spec.recovery.max_restarts})"
    return None


def _repeats(cause: Cause, last: Failure) -> bool:
    """The script has failed in the same way at the same step. Before its ranks run there is no step."""
    if not (cause.reason == last.reason == Reason.EXCEPTION) or cause.step is None or cause.step != last.step:
        return False
    if cause.node and cause.node == last.node and blame.sounds_like_hardware(cause.message):
        return False  # another node has yet to be tried
    fault = fault_in(cause.message)
    return fault is not None and fault == fault_in(last.message)


def restart_or_fail(
    training: Training, status: Status, cause: Cause, *, ended: datetime, now: datetime
) -> Status:
    if (ending := why_final(training, status, cause)) is not None:
        return fail(training, status, cause, ending, ended=ended, now=now)
    times = status.restarts_by_cause.get(cause.reason, 0) + 1
    restarts = status.restarts + (cause.reason not in UNCHARGED)
    in_a_row, delay = _backoff(status, cause.reason, now)
    when = f" in {delay} s" if delay else ""
    if cause.reason in _NO_ROOM:
        sequel = f"trying again{when}"
    else:
        count = "" if cause.reason in UNCHARGED else f" ({restarts} of {training.spec.recovery.max_restarts})"
        sequel = f"restarting{when}{count} from {_origin(training, status)}"
    if cause.reason not in PLANNED:
        status = with_failure(status, cause, now)
    status = next_attempt(status, ended).replace(
        restarts=restarts,
        restarts_in_a_row=in_a_row,
        restarts_by_cause=status.restarts_by_cause | {cause.reason.value: times},
        next_attempt_time=whole_second(now) + timedelta(seconds=delay) if delay else None,
    )
    phase: Phase = "Pending" if cause.reason in _NO_ROOM else "Restarting"
    return explain(status, phase, cause.reason, f"{cause.message}; {sequel}")


def _backoff(status: Status, reason: Reason, now: datetime) -> tuple[int, int]:
    """The restarts in a row with this one, and the seconds to wait before it."""
    if reason in PLANNED:
        return status.restarts_in_a_row, 0
    if reason in _NO_ROOM:
        return status.restarts_in_a_row, _doubled(10, status.restarts_by_cause.get(reason, 0))
    in_a_row = restarts_in_a_row(status, now) + 1
    at_once = _TAKEN_AWAY_WITHOUT_DELAY if reason in _TAKEN_AWAY else 1
    return in_a_row, _doubled(5, in_a_row - at_once - 1) if in_a_row > at_once else 0


def _origin(training: Training, status: Status) -> str:
    if training.location is None:
        return "step 0, as there is no storage"
    if training.spec.script and status.saved_step is None:
        return "whatever the script has saved"
    return "the newest checkpoint"


def restarts_in_a_row(status: Status, now: datetime) -> int:
    """A run that has saved or lasted since its last failure is in no loop."""
    last, saved = status.last_failure, status.checkpoint.time if status.checkpoint else None
    if last is None or (saved and saved > last.time) or now - last.time > _LASTED:
        return 0
    return status.restarts_in_a_row


def next_attempt(status: Status, ended: datetime) -> Status:
    return _stop_clock(status, ended).replace(attempt=status.attempt + 1, job_name=None)


def fail(
    training: Training, status: Status, cause: Cause, ending: str, *, ended: datetime, now: datetime
) -> Status:
    # A recipe that meets its deadline saves on its way out.
    saved = status.saved_step is not None or (
        cause.reason == Reason.DEADLINE_EXCEEDED and status.phase == "Running" and not training.spec.script
    )
    if saved and cause.reason not in _NOT_RESUMABLE and (how := training.continuation("resumeFrom")):
        ending += f"; to continue, {how}"
    status = _finish(with_failure(status, cause, now), ended, now)
    ending += _how_to_free(training, status)
    return explain(status, "Failed", cause.reason, cause.message + ending)


def complete(training: Training, status: Status, result: Result, *, ended: datetime, now: datetime) -> Status:
    status = status.replace(result=result, resume=worst(status.resume, result.resume))
    location, script = training.location, training.spec.script
    if shortfall := result.shortfall(training.spec.min_accuracy):
        how = None if script else training.continuation("recipe.initFrom")
        ending = f"; to train on, {how}" if how else ""
        return fail(training, status, Cause(Reason.ACCURACY_TOO_LOW, shortfall), ending, ended=ended, now=now)
    if location is None:
        kept = f"{'its files were' if script else 'the model was'} not kept: set spec.storage"
    else:
        place = location.url or f"{location.folder} of claim {location.claim_name}"
        kept = f"{'its files are' if script else 'the model is'} in {place}{_how_to_free(training, status)}"
    outcome = "the script ended" if result.accuracy is None else f"accuracy {result.accuracy:.2%}"
    steps = f" after {result.steps} steps" if result.steps else ""
    return explain(_finish(status, ended, now), "Succeeded", Reason.COMPLETED, f"{outcome}{steps}; {kept}")


def _how_to_free(training: Training, status: Status) -> str:
    """For a claim that was made for this run, and that nothing would ever remove by itself."""
    template, storage = training.storage.claim_template, status.storage
    if not template or template.when_deleted != "Retain" or not storage:
        return ""
    command = f"kubectl mnist delete {training.name} --files"
    return f"; its claim of {storage.size} stays, also without the run, until `{command}`"


def _finish(status: Status, ended: datetime, now: datetime) -> Status:
    return _stop_clock(status, ended).replace(completion_time=whole_second(now), next_attempt_time=None)


def deadline(training: Training, status: Status) -> datetime | None:
    """When activeDeadlineSeconds runs out, while its clock is running."""
    limit = training.spec.active_deadline_seconds
    if limit is None or status.active_since is None:
        return None
    return status.active_since + timedelta(seconds=limit - status.active_seconds)


def _stop_clock(status: Status, ended: datetime) -> Status:
    seconds = max(0, round((ended - status.active_since).total_seconds())) if status.active_since else 0
    return status.replace(active_seconds=status.active_seconds + seconds, active_since=None)


def with_failure(status: Status, cause: Cause, now: datetime) -> Status:
    failure = Failure(
        reason=cause.reason.value,
        message=cause.message,
        attempt=status.attempt,
        worker=cause.worker,
        node=cause.node,
        step=_step(status, cause),
        time=whole_second(now),
    )
    return blame.record(status, cause).replace(last_failure=failure)


def _step(status: Status, cause: Cause) -> int | None:
    # A container that is killed whole leaves no step, and live progress is too coarse to compare.
    # Dying twice with no checkpoint in between counts as the same step.
    return status.saved_step if cause.step is None and cause.reason in _OUT_OF_MEMORY else cause.step


def _doubled(first: int, times: int) -> int:
    return min(first << min(times, 10), _LONGEST_DELAY)
