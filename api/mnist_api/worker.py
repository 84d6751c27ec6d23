"""What the operator tells a worker, and what the worker tells it back."""

from typing import Literal, Self

from pydantic import AwareDatetime, Field

from mnist_api.findings import Finding, NonFinite, RankTime
from mnist_api.goodput import TimeAccount
from mnist_api.masking import mask
from mnist_api.model import Record
from mnist_api.reasons import Reason
from mnist_api.result import Result
from mnist_api.resume import Resume
from mnist_api.rounds import Rounds
from mnist_api.spec import Spec
from mnist_api.tracking import TrackingState

Stage = Literal["Starting", "Rendezvous", "Preparing", "Training", "Evaluating", "Saving", "Stopping"]
_REPORT_BYTES = 4096  # the kubelet cuts a termination message here


class Assignment(Record):
    """What a trainer pod is to do, as JSON in MNIST_ASSIGNMENT."""

    namespace: str
    name: str
    uid: str
    labels: dict[str, str] = Field(default={})
    attempt: int
    spec: Spec
    """Without the pod and storage fields, and without minAccuracy, which the operator judges."""
    storage_root: str | None = None
    """A mounted path or an s3:// URL, against which folder, resumeFrom and initFrom are resolved.
    Absent when nothing is kept."""
    folder: str
    """The run's own folder."""
    resume_hint: str | None = None
    """How to continue this run once it is gone, for the last line of the log."""
    grace_seconds: int
    """The time between SIGTERM and SIGKILL."""
    saved_step: int | None = None
    """The newest checkpoint that the operator has heard of. A folder without any has then been emptied."""
    restarts: int = 0
    """Those that have counted towards maxRestarts."""
    restarts_in_place: int = 0
    """All that took no new attempt, whether they counted or not."""
    restarts_left: int = 0
    """How many the workers may make in place."""
    account: TimeAccount | None = None
    resume: Resume | None = None
    non_finite: NonFinite | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        # A run keeps its image when the operator is upgraded, so it may meet newer fields.
        return cls.model_validate_json(text, extra="ignore")


class Progress(Record):
    epoch: int = 0
    """The current epoch, from 1."""
    total_epochs: int = 0
    """Epochs in the whole run."""
    step: int = 0
    """Optimizer steps done."""
    total_steps: int = 0
    """Optimizer steps in the whole run. 0 if a script does not say."""
    loss: float | None = None
    """The recent mean training loss."""
    accuracy: float | None = None
    """Test accuracy (0 to 1) at the last evaluation."""
    samples_per_second: float | None = None
    """Recent throughput, over all processes."""
    eta_seconds: float | None = None
    """The estimated time left."""
    steps_per_second: float | None = None
    """The recent rate of a script's steps."""
    metrics: dict[str, float] | None = None
    """The last value of each number that a script logged, other than loss and accuracy. At most 32."""


class CheckpointState(Record):
    step: int | None = None
    """The step of the newest complete checkpoint."""
    time: AwareDatetime | None = None
    """When it was saved."""
    error: str | None = None
    """Why the last save failed. Absent once one succeeds."""
    needed_bytes: int | None = None
    """What the claim must hold for the checkpoints that are to come. Absent while it is large enough."""


class WorkerNews(Record):
    """What a worker says of the training, both while it runs and when it ends."""

    first_step_time: AwareDatetime | None = None
    """When this start finished its first step."""
    progress: Progress | None = None
    checkpoint: CheckpointState | None = None
    tracking: TrackingState | None = None
    rounds: Rounds | None = None
    account: TimeAccount | None = None
    resume: Resume | None = None
    non_finite: NonFinite | None = None
    findings: list[Finding] | None = None
    """From worker 0, once it has seen enough steps to judge."""
    rank_times: list[RankTime] | None = None
    """From worker 0, once this start has taken a step."""


class Heartbeat(WorkerNews):
    """The answer to GET /progress."""

    stage: Stage
    stage_seconds: float = 0
    missing_workers: list[int] = Field(default=[])
    """During the rendezvous, from worker 0: the workers that have not come yet."""
    silent_workers: list[int] | None = None
    """Once all have met: the workers that worker 0 has not heard for some seconds, or [0] from a worker
    that does not hear worker 0."""


class Report(WorkerNews):
    """Why a worker ended, as JSON in its termination message."""

    reason: str
    """A Reason: Completed, Interrupted (it was asked to stop), or the failure."""
    message: str
    """One line with the cause and the fix. It names the worker or rank at fault."""
    time: AwareDatetime
    """When the worker first saw this, so that the first failure of a run can be told from its effects."""
    culprit: int | None = None
    """The worker at fault, where that is known and is not this one."""
    result: Result | None = None
    """From worker 0, once the model and the result are stored."""

    @property
    def is_witness(self) -> bool:
        """It tells of a failure that is not its own, and knows no culprit."""
        return self.culprit is None and self.reason in (Reason.STALLED, Reason.PEER_LOST)

    def encode(self) -> bytes:
        """JSON that fits a termination message: long texts are cut, the structure never."""
        report, limit = self, 1024
        while True:
            saved = report.checkpoint
            if saved and saved.error:
                saved = saved.replace(error=one_line(saved.error, limit))
            if (tracked := report.tracking) and tracked.error:
                tracked = tracked.replace(error=one_line(tracked.error, limit))
            message = one_line(report.message, limit)
            report = report.replace(message=message, checkpoint=saved, tracking=tracked)
            encoded = report.model_dump_json(by_alias=True, exclude_none=True).encode()
            if len(encoded) <= _REPORT_BYTES:
                return encoded
            if report.result and report.findings:  # the result has them too
                report = report.replace(findings=None)
            elif report.rank_times:
                report = report.replace(rank_times=report.rank_times[:-1] or None)
            elif fewer := report._without_last_finding():
                report = fewer
            elif (rounds := report.rounds) and len(rounds.recent) > (limit > 256):
                report = report.replace(rounds=rounds.replace(recent=rounds.recent[1:]))
            elif report.result and report.resume:  # the result has it too
                report = report.replace(resume=None)
            elif report.result and report.progress and report.progress.metrics:  # the result has them too
                report = report.replace(progress=report.progress.replace(metrics=None))
            elif limit > 256 or not (fewer := report._without_last_metric()):
                if limit < 32:
                    return encoded
                limit //= 2
            else:
                report = fewer

    def _without_last_finding(self) -> Self | None:
        if (result := self.result) and result.findings:
            return self.replace(result=result.replace(findings=result.findings[:-1] or None))
        return self.replace(findings=self.findings[:-1] or None) if self.findings else None

    def _without_last_metric(self) -> Self | None:
        for field, part in (("progress", self.progress), ("result", self.result)):
            if part and part.metrics:
                return self.replace(**{field: part.replace(metrics=dict(list(part.metrics.items())[:-1]))})
        return None


def exit_code(reason: Reason) -> int:
    """An interrupted worker must not exit 0, or its Job would count as complete."""
    codes = {Reason.COMPLETED: 0, Reason.INVALID_CONFIG: 2, Reason.INVALID_DATA: 2, Reason.INTERRUPTED: 143}
    return codes.get(reason, 1)


def one_line(text: str, limit: int = 1024) -> str:
    """`text` as one printable line of at most `limit` characters, without secrets."""
    line = " ".join("".join(char if char.isprintable() else " " for char in mask(text)).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"
