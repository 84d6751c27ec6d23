"""The answer of `kubectl mnist why`, `Run.why()` and `mnist-train why`, and its text."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Self

from pydantic import AwareDatetime

from mnist_api.findings import Finding, RankTime
from mnist_api.masking import Secrets
from mnist_api.model import Record
from mnist_api.reasons import Reason
from mnist_api.status import Failure, Status
from mnist_api.terminal import printable, table
from mnist_api.worker import CheckpointState, Progress, one_line

JUDGED_STEPS, JUDGED_SECONDS = 10, 5.5
"""With less in a rank's times, the workers have not judged yet, so a lack of findings means nothing."""
_LONGEST_LINE = 2048
_ENDED = ("Succeeded", "Failed", "Stopped", "Unfinished")


class WarningEvent(Record):
    """Equal Events, also of several pods, as one."""

    about: str
    """The newest one's object, such as Pod/first-0."""
    reason: str
    message: str
    count: int
    time: AwareDatetime


class LogExcerpt(Record):
    worker: int | None = None
    """Absent where all workers share one log."""
    lines: list[str]


class Why(Record):
    """How a run is doing, and why. `str()` gives it as the commands print it."""

    name: str
    phase: str
    """The status's. A folder is Running, Stopped, Failed, Succeeded or, if it does not say, Unfinished."""
    reason: str | None = None
    message: str | None = None
    progress: Progress | None = None
    healthy: bool = False
    """It trains or has succeeded, has been measured, and nothing is wrong."""
    measured: bool = False
    """Whether enough training has been timed to judge."""
    findings: list[Finding] = []
    rank_times: list[RankTime] = []
    world_size: int = 0
    """`rank_times` may have fewer."""
    last_failure: Failure | None = None
    restarts_by_cause: dict[str, int] = {}
    lost_seconds: dict[str, float] = {}
    goodput: float | None = None
    checkpoint: CheckpointState | None = None
    avoided_nodes: list[str] = []
    events: list[WarningEvent] = []
    log: LogExcerpt | None = None
    notes: list[str] = []
    """What is left out, and why."""

    @classmethod
    def of(cls, name: str, status: Status, *, world_size: int = 0) -> Self:
        """All that a status tells."""
        result, account = status.result, status.time_spent
        findings = status.findings or (result and result.findings) or []
        measured = any(
            each.steps >= JUDGED_STEPS and sum(each.parts.values()) >= JUDGED_SECONDS
            for each in status.rank_times
        )
        parts = (status.checkpoint, status.tracking)
        is_impaired = any(part and part.error for part in parts) or status.size is not None
        why = cls(
            name=name,
            phase=status.phase or "Submitted",
            reason=status.reason,
            message=status.message,
            progress=status.progress,
            measured=measured,
            findings=findings,
            rank_times=status.rank_times,
            world_size=result.world_size if result else world_size,
            last_failure=status.last_failure,
            restarts_by_cause=status.restarts_by_cause,
            lost_seconds=(account.lost_seconds if account else result and result.lost_seconds) or {},
            goodput=result.goodput if result and status.goodput is None else status.goodput,
            checkpoint=status.checkpoint,
            avoided_nodes=status.avoided_nodes,
        )
        return why.replace(healthy=why.is_on_course and measured and not findings and not is_impaired)

    @property
    def is_on_course(self) -> bool:
        """It trains or has succeeded. Otherwise it waits or has failed."""
        return self.reason in (Reason.TRAINING, Reason.COMPLETED)

    def masked(self, secrets: Secrets) -> Self:
        return self.model_validate(secrets.mask_json(self.to_json()))

    def __str__(self) -> str:
        blocks = (_state, _findings, _times, _setbacks, _events, _log, _notes)
        texts = ("\n".join(map(printable, block(self))) for block in blocks)
        return "\n\n".join(filter(None, texts))


def cost(finding: Finding) -> str:
    return f"costs {finding.share:.0%} of the time" if round(finding.share, 2) else "a risk"


def time_table(times: Sequence[RankTime]) -> tuple[list[str], list[list[str | None]]]:
    """The header and a row for each rank, with None for a part that took no time."""
    rows = []
    for each in times:
        total = sum(each.parts.values())
        parts = [
            f"{seconds / total:.0%} ({_per_step(seconds, each.steps)})" if seconds else None
            for seconds in each.parts.values()
        ]
        rows.append([str(each.rank), each.node, str(each.steps), _per_step(total, each.steps), *parts])
    return ["rank", "node", "steps", "ms/step", *times[0].parts], rows


def _per_step(seconds: float, steps: int) -> str:
    milliseconds = 1000 * seconds / max(steps, 1)
    return f"{milliseconds:.{0 if milliseconds >= 100 else 1 if milliseconds >= 1 else 2}f}"


def _line(text: str) -> str:
    return one_line(text, _LONGEST_LINE)


def _when(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _state(why: Why) -> Iterator[str]:
    reason = "" if why.is_on_course or why.reason in (None, why.phase) else f" ({why.reason})"
    step = ""
    if (progress := why.progress) and progress.step and why.reason != Reason.COMPLETED:
        step = f" at step {progress.step}" + (f" of {progress.total_steps}" if progress.total_steps else "")
    yield _line(f"{why.name} {why.phase}{reason}{step}" + (f": {why.message}" if why.message else ""))


def _findings(why: Why) -> Iterator[str]:
    for finding in why.findings:
        yield _line(f"{finding.kind} ({cost(finding)}): {finding.message}")
        if finding.remedy:
            yield f"  Remedy: {_line(finding.remedy)}"
    if why.findings:
        return
    if why.healthy:
        yield "Nothing is wrong: it has no findings."
    elif why.measured:
        yield "Its steps gave no findings."
    else:
        yet = "" if why.phase in _ENDED else " yet"
        lack = (
            "too little training to judge its speed" if why.rank_times else "there are no times of its steps"
        )
        yield f"Not measured{yet}: {lack}."


def _times(why: Why) -> Iterator[str]:
    if not why.rank_times:
        return
    shown = len(why.rank_times)
    some = f", for {shown} of its {why.world_size} ranks" if shown < why.world_size else ""
    yield f"Where the time goes, as a share and in ms a step{some}:"
    header, rows = time_table(why.rank_times)
    yield from table([title.upper() for title in header], rows)


def _setbacks(why: Why) -> Iterator[str]:
    if failure := why.last_failure:
        step = "" if failure.step is None else f" at step {failure.step}"
        said = "" if failure.message in (why.message or "") else f": {failure.message}"
        node = f" on node {failure.node}" if failure.node and failure.node not in failure.message else ""
        yield _line(f"Last failure: {failure.reason}{node}{step}, {_when(failure.time)}{said}")
    if restarts := sorted(why.restarts_by_cause.items(), key=lambda item: -item[1]):
        yield _line(f"Restarts: {', '.join(f'{times} after {cause}' for cause, times in restarts)}")
    lost = sorted((item for item in why.lost_seconds.items() if item[1] >= 1), key=lambda item: -item[1])
    if lost:
        goodput = "" if why.goodput is None else f" (goodput {why.goodput:.0%})"
        yield _line(f"Time lost: {', '.join(f'{seconds:.0f} s to {to}' for to, seconds in lost)}{goodput}")
    if (saved := why.checkpoint) and (saved.error or (saved.step is not None and not why.is_on_course)):
        newest = "none" if saved.step is None else f"step {saved.step}"
        failing = f"; saving fails: {saved.error}" if saved.error else ""
        yield _line(f"Newest checkpoint: {newest}{failing}")
    if why.avoided_nodes:
        yield _line(f"Avoided nodes: {', '.join(why.avoided_nodes)}")


def _events(why: Why) -> Iterator[str]:
    if why.events:
        yield "Warning Events, the newest first:"
    for event in why.events:
        times = f", {event.count} times" if event.count > 1 else ""
        yield "  " + _line(f"{_when(event.time)} {event.reason} ({event.about}{times}): {event.message}")


def _log(why: Why) -> Iterator[str]:
    if why.log:
        yield "From the log:" if why.log.worker is None else f"From the log of worker {why.log.worker}:"
        yield from (f"  {line[:_LONGEST_LINE]}" for line in why.log.lines)


def _notes(why: Why) -> Iterator[str]:
    return (_line(f"Note: {note}") for note in why.notes)
