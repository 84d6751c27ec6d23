"""How a run is doing and why, as far as its folder tells. It needs no torch."""

import re
from collections import Counter
from datetime import UTC, datetime

from mnist_api.diagnosis import DIAGNOSIS_SECONDS, Diagnosis
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.log_excerpt import telling_lines
from mnist_api.masking import Secrets
from mnist_api.names import CHECKPOINTS_FOLDER, LOGS_FOLDER
from mnist_api.reasons import UNCHARGED, Reason
from mnist_api.result import Result
from mnist_api.status import Failure, Status
from mnist_api.why import LogExcerpt, Why
from mnist_store import Folder, read_result
from mnist_store.diagnosis import latest, read_diagnoses
from mnist_store.logs import LOG_NAME
from mnist_store.starts import Start, starts_in

_SILENT_SECONDS = 3 * DIAGNOSIS_SECONDS
_SILENT = "it was killed, is starting, or the folder is a copy of a run that goes on"


def explain_folder(folder: Folder) -> Why:
    result, diagnoses, notes = read_result(folder), {}, []
    try:
        diagnoses = read_diagnoses(folder)
    except TrainingError as error:
        notes.append(f"its findings and times are left out, as {error.message}")
    starts = sorted({*starts_in(folder.names(CHECKPOINTS_FOLDER)), *diagnoses})
    logs = list(filter(None, map(LOG_NAME.fullmatch, folder.names(LOGS_FOLDER))))
    if not (result or starts or logs or notes):
        raise invalid_config(
            f"{folder.location} holds no run: name a run's --output, or what kubectl mnist fetch wrote"
        )
    newest = diagnoses.get(starts[-1]) if starts else None
    earlier = [each for each in diagnoses.values() if each is not newest]
    phase, reason, message = _state(result, newest)
    status = Status(
        reason=reason,
        message=message,
        result=result,
        last_failure=_last_failure(diagnoses),
        restarts_by_cause=Counter(each.reason for each in earlier if each.reason),
    )
    if known := latest(diagnoses):
        findings = (result.findings or []) if result else known.findings
        status = status.replace(progress=known.progress, findings=findings, rank_times=known.ranks)
    why = Why.of(folder.location.rpartition("/")[2], status).replace(phase=phase, notes=notes)
    why = why.replace(world_size=len(why.rank_times) or why.world_size)
    if not why.is_on_course and phase != "Stopped":
        why = why.replace(log=_excerpt(folder, logs, message))
    return why.masked(Secrets())


def _state(result: Result | None, newest: Diagnosis | None) -> tuple[str, str | None, str]:
    """The phase, the reason and the message. `newest` is of the last start, which may have left none."""
    if result and not (newest and newest.reason == Reason.ACCURACY_TOO_LOW):
        return "Succeeded", Reason.COMPLETED, f"finished after {result.steps} steps"
    if newest is None:
        return "Unfinished", None, "its last start has left no diagnosis, so only its log can tell more"
    if newest.reason == Reason.COMPLETED:
        return "Succeeded", newest.reason, newest.message or ""
    if newest.reason:
        return "Stopped" if newest.reason in UNCHARGED else "Failed", newest.reason, newest.message or ""
    if (silence := (datetime.now(UTC) - newest.time).total_seconds()) < _SILENT_SECONDS:
        return "Running", Reason.TRAINING, f"heard from {max(0, silence):.0f} s ago"
    return "Unfinished", None, f"silent since {newest.time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC: {_SILENT}"


def _last_failure(diagnoses: dict[Start, Diagnosis]) -> Failure | None:
    for start, each in reversed(diagnoses.items()):
        if each.reason and each.reason not in (Reason.COMPLETED, Reason.INTERRUPTED):
            return Failure(
                reason=each.reason,
                message=each.message or "",
                attempt=start.attempt,
                worker=_blamed_worker(each.message or ""),
                step=each.progress.step if each.progress else None,
                time=each.time,
            )
    return None


def _blamed_worker(message: str) -> int | None:
    """Worker 0 writes the diagnosis, and names itself first when it only followed another."""
    named = re.search(r"because worker (\d+) did", message) or re.search(r"\bworker (\d+)", message)
    return int(named[1]) if named else None


def _excerpt(folder: Folder, logs: list[re.Match[str]], message: str) -> LogExcerpt | None:
    """Of the worker's newest log. A local run's workers all write to that of worker 0."""
    for worker in dict.fromkeys((_blamed_worker(message) or 0, 0)):
        own = [each for each in logs if each[0].startswith(f"{LOGS_FOLDER}/worker-{worker}/")]
        end = b"".join(folder.read(each[0]) or b"" for each in own[-2:] if each[1] == own[-1][1])
        if lines := telling_lines(end.decode(errors="replace"), message):
            return LogExcerpt(worker=None if worker == 0 and own == logs else worker, lines=lines)
    return None
