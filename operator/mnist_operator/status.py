"""Fills in the parts of a status that follow from the rest: counts, findings, conditions and figures."""

from datetime import datetime

from mnist_api.display import display, finding_name
from mnist_api.findings import Finding, Kind, all_findings
from mnist_api.goodput import TimeAccount
from mnist_api.masking import Secrets
from mnist_api.names import UID_LABEL
from mnist_api.reasons import Reason
from mnist_api.resume import worst
from mnist_api.status import Condition, Phase, Status
from mnist_api.tracking import TrackingState
from mnist_api.worker import CheckpointState, Progress, WorkerNews, one_line
from mnist_operator.observed import WorkerPod
from mnist_operator.training import Training

NO_STORAGE = "with no storage a restart begins at step 0 and the model is not kept: set spec.storage"
_MOST_ANNOUNCED = 32


def whole_second(time: datetime) -> datetime:
    return time.replace(microsecond=0)


def ends_attempt(before: Status, after: Status) -> bool:
    return (before.attempt, before.finished) != (after.attempt, after.finished)


def explain(status: Status, phase: Phase | None, reason: Reason, message: str) -> Status:
    return status.replace(phase=phase, reason=reason.value, message=one_line(message, 2048))


def with_worker_news(status: Status, news: WorkerNews | None) -> Status:
    """Takes over what worker 0 says of the training, and keeps what it does not mention."""
    if news is None:
        return status
    checkpoint = status.checkpoint
    if news.checkpoint and news.checkpoint != CheckpointState():
        newest = news.checkpoint if news.checkpoint.step is not None or checkpoint is None else checkpoint
        checkpoint = newest.replace(error=news.checkpoint.error and one_line(news.checkpoint.error, 400))
    if checkpoint and news.checkpoint:
        checkpoint = checkpoint.replace(needed_bytes=news.checkpoint.needed_bytes)
    return status.replace(
        progress=news.progress if news.progress and _is_news(news.progress, status) else status.progress,
        checkpoint=checkpoint,
        resume=worst(status.resume, news.resume),
        tracking=_newer_tracking(status.tracking, news.tracking),
        first_step_time=status.first_step_time or news.first_step_time,
        time_spent=_newer_account(status, news.account),
    )


def _newer_tracking(known: TrackingState | None, heard: TrackingState | None) -> TrackingState | None:
    """A new start does not know the tracker's run until it has reached the tracker."""
    if heard is None or heard == TrackingState():
        return known
    newest = heard if heard.run_id or known is None else known
    return TrackingState(
        run_id=newest.run_id and one_line(newest.run_id, 128),
        url=newest.url and one_line(newest.url),
        error=heard.error and one_line(heard.error, 500),
    )


def _newer_account(status: Status, heard: TimeAccount | None) -> TimeAccount | None:
    known = status.time_spent
    if heard is None or (known and heard.until <= known.until):
        return known
    # The workers of an attempt that is already closed do not know why.
    return heard.replace(cause=known.cause if known else status.reason) if status.job_name is None else heard


def _with_goodput(before: Status, status: Status, now: datetime) -> Status:
    if (account := status.time_spent) is None:
        return status
    broke = ends_attempt(before, status) and status.result is None
    if status.reason and (broke or status.reason == Reason.SUSPENDED):
        account = account.interrupted(status.reason, now)
        account = account.waited(now) if status.finished else account
    return status.replace(time_spent=account, goodput=account.goodput)


def _is_news(progress: Progress, status: Status) -> bool:
    """A worker that is still starting has only zeros, which must not replace what the last attempt said."""
    if status.saved_step and not progress.step:  # it knows the run's length before it has resumed
        return False
    figures = progress.loss, progress.accuracy
    return bool(progress.total_steps or progress.step or progress.metrics or figures != (None, None))


def with_derived_fields(
    training: Training, status: Status, workers: list[WorkerPod], now: datetime
) -> Status:
    """Completes `status` for writing, given the workers of its attempt."""
    live = [] if status.finished else [worker for worker in workers if not worker.done]
    if status.progress and (status.phase != "Running" or status.reason == Reason.WORKER_SILENT):
        at_rest = status.progress.replace(eta_seconds=None, samples_per_second=None, steps_per_second=None)
        status = status.replace(progress=at_rest)
    status = _with_goodput(training.status, _masked(training, status), now)
    status = _with_findings(training, status).replace(
        observed_generation=training.generation,
        selector=f"{UID_LABEL}={training.uid}",
        tracking=status.tracking if training.spec.tracking else None,
        workers=len(live),
        ready_workers=sum(worker.ready for worker in live),
    )
    conditions = _conditions(training, status, now)
    return status.replace(display=display(status, training.spec.workers), conditions=conditions)


def _masked(training: Training, status: Status) -> Status:
    """The API server, the kubelet and an earlier release's workers may quote the spec. Events repeat this."""
    before, last = training.status, status.last_failure
    if (status.message, last) == (before.message, before.last_failure):
        return status
    mask = Secrets.of(training.spec.to_json()).mask
    return status.replace(
        message=status.message and mask(status.message),
        last_failure=last and last.replace(message=mask(last.message)),
    )


def _with_findings(training: Training, status: Status) -> Status:
    """Adds those that follow from the run's past, and notes which have yet to get their Event."""
    if account := status.time_spent:  # a pod may say that it has lost less than nothing
        lost = {cause: seconds for cause, seconds in account.lost_seconds.items() if seconds > 0}
        account = account.replace(lost_seconds=lost)
    found = all_findings(status.findings, account=account, resume=status.resume, non_finite=status.non_finite)
    if found != training.status.findings:
        found = _printable(training, found)
    if (result := status.result) and result.findings:
        result = result.replace(findings=_printable(training, result.findings))
    names = (finding_name(each) for each in found if each.kind != Kind.RESUME_DIFFERS)  # it has its own
    announced = list(dict.fromkeys([*status.announced_findings, *names]))[:_MOST_ANNOUNCED]
    return status.replace(findings=found, announced_findings=announced, result=result)


def _printable(training: Training, findings: list[Finding]) -> list[Finding]:
    mask = Secrets.of(training.spec.to_json()).mask
    return [
        each.replace(message=one_line(mask(each.message), 500), remedy=one_line(mask(each.remedy), 500))
        for each in findings
    ]


def _conditions(training: Training, status: Status, now: datetime) -> list[Condition]:
    line = status.reason or "", status.message or ""
    stalled = status.phase == "Failed" or status.reason == Reason.INVALID_SPEC
    facts = [
        (phase, status.phase == phase, *line) for phase in ("Running", "Suspended", "Succeeded", "Failed")
    ]
    facts += [
        ("Reconciling", not (stalled or status.finished or status.phase == "Suspended"), *line),
        ("Stalled", stalled, *line),
        ("CheckpointHealthy", *_checkpoint_health(status)),
    ]
    if training.spec.tracking:
        error = status.tracking and status.tracking.error
        facts.append(("TrackingHealthy", not error, "SendFailed" if error else "NoSendFailed", error or ""))
    before = {
        (each.type, each.status == "True"): each.last_transition_time for each in training.status.conditions
    }
    return [
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message if holds or kind.endswith("Healthy") else "",
            last_transition_time=before.get((kind, holds), whole_second(now)),
            observed_generation=training.generation,
        )
        for kind, holds, reason, message in facts
    ]


def _checkpoint_health(status: Status) -> tuple[bool, str, str]:
    if status.storage is None:
        return False, "NoStorage", NO_STORAGE
    if status.checkpoint and status.checkpoint.error:
        return False, "SaveFailed", status.checkpoint.error
    if status.checkpoint and (needed := status.checkpoint.needed_bytes) and not status.finished:
        return False, "ClaimTooSmall", f"the checkpoints need a claim of {needed / 2**30:.3g}Gi"
    return True, "NoSaveFailed", ""
