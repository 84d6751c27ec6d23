"""The status of a MnistTraining, which is also the operator's only memory."""

from typing import Literal

from pydantic import AwareDatetime

from mnist_api.findings import Finding, NonFinite, RankTime
from mnist_api.goodput import TimeAccount
from mnist_api.model import Json, Record
from mnist_api.result import Result
from mnist_api.resume import Resume
from mnist_api.tracking import TrackingState
from mnist_api.worker import CheckpointState, Progress

Phase = Literal["Pending", "Starting", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]


class Condition(Record):
    type: str
    """Running, Suspended, Succeeded, Failed, Reconciling, Stalled, CheckpointHealthy or TrackingHealthy."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in one line."""
    last_transition_time: AwareDatetime
    """When its status last changed."""
    observed_generation: int
    """The generation that it speaks of."""


class Failure(Record):
    reason: str
    """The cause, in one word."""
    message: str
    """The cause and the fix."""
    attempt: int
    """The attempt that it broke."""
    worker: int | None = None
    """The worker that failed first, if known."""
    node: str | None = None
    """That worker's node, if it had one."""
    step: int | None = None
    """The step that it had reached, if known."""
    time: AwareDatetime
    """When the operator counted it."""


class NodeFault(Record):
    node: str
    """The node of the worker that failed first."""
    fault: str
    """The reason, with the exception and its place, the signal or the exit code. Or the straggler's rank."""
    count: int
    """How often. A straggler counts twice."""


class CountedRounds(Record):
    attempt: int
    """The attempt that they were in."""
    by_cause: dict[str, int]
    """Their number, by reason."""


class StorageStatus(Record):
    folder: str
    """The run's folder within its storage, as resumeFrom and initFrom take it."""
    claim_name: str | None = None
    """The claim that holds the folder."""
    url: str | None = None
    """The folder's s3:// URL."""
    size: str | None = None
    """What the claim has asked for, when the operator last looked."""
    served: bool | None = None
    """Whether the workers reach the claim through a pod that serves it, and so may be on any nodes."""


class Display(Record):
    ready: str | None = None
    """Ready workers of all."""
    epoch: str | None = None
    """The epoch of all."""
    step: str | None = None
    """The step, of all if their number is known."""
    steps_per_second: str | None = None
    """The rate of the steps."""
    loss: str | None = None
    """The training loss."""
    accuracy: str | None = None
    """The test accuracy."""
    eta: str | None = None
    """The time left."""
    throughput: str | None = None
    """Images a second."""
    finding: str | None = None
    """The first finding, with its node."""


class Status(Record):
    phase: Phase | None = None
    """Where the run is in its life. Succeeded and Failed are final."""
    reason: str | None = None
    """What the run is doing, or why it is not moving, in one word."""
    message: str | None = None
    """The same in one line, with what to do."""
    conditions: list[Condition] = []
    """The phase as conditions, for `kubectl wait` and Flux, and the health of checkpoints and tracking."""
    observed_generation: int | None = None
    """The generation of the spec that this status speaks of."""
    workers: int = 0
    """Pods of the current attempt that have not ended."""
    ready_workers: int = 0
    """Those that have met all the others."""
    size: int | None = None
    """The workers that the run goes on with, while minWorkers lets it do with fewer than spec.workers."""
    selector: str | None = None
    """The label selector of the run's pods."""
    attempt: int = 0
    """From 0, and one more for every new Job."""
    job_name: str | None = None
    """The current attempt's Job, once it exists."""
    next_attempt_time: AwareDatetime | None = None
    """The next attempt does not start before this."""
    restarts: int = 0
    """Restarts that count towards recovery.maxRestarts."""
    restarts_by_cause: dict[str, int] = {}
    """All restarts by reason, with those that do not count towards maxRestarts."""
    restarts_in_place: int = 0
    """Those of `restarts` that kept their pods."""
    uncharged_restarts_in_place: int = 0
    """The other restarts that kept their pods, after numbers that were not finite."""
    counted_rounds: CountedRounds | None = None
    """The restarts in place of the last attempt that had any, so that none is counted twice."""
    restarts_in_a_row: int = 0
    """New attempts after a failure, with no checkpoint and less than 10 minutes between them."""
    last_failure: Failure | None = None
    """What last stopped the training against the user's will."""
    goodput: float | None = None
    """Time in work that was kept, over the time since the first step (0 to 1). Suspension is left out."""
    time_spent: TimeAccount | None = None
    """The figures behind goodput."""
    node_faults: list[NodeFault] = []
    """The last 64 kinds of failure that may be a node's doing."""
    avoided_nodes: list[str] = []
    """Those blamed twice, or left for a straggler. Workers go there only if no other has room."""
    progress: Progress | None = None
    """How far the training is."""
    checkpoint: CheckpointState | None = None
    """The newest checkpoint."""
    resume: Resume | None = None
    """The worst verdict on the run's resumes. Absent until it has resumed."""
    findings: list[Finding] = []
    """What costs the run time or puts it at risk, the most costly first. At most 8."""
    announced_findings: list[str] = []
    """The findings that have had their Event, so that none has two. At most 32."""
    rank_times: list[RankTime] = []
    """Where the time of up to 8 ranks goes: those that findings name, and those that wait least and most."""
    non_finite: NonFinite | None = None
    """The last time that the run went back because of numbers that were not finite."""
    tracking: TrackingState | None = None
    """The run in its tracker, if the spec names one."""
    result: Result | None = None
    """The final figures, as in result.json."""
    display: Display | None = None
    """Figures rounded for `kubectl get`. Programs should read progress and result."""
    storage: StorageStatus | None = None
    """Where the run's files are. Absent if it keeps nothing."""
    defaults: Json | None = None
    """The chart's defaults when the run was created. It keeps them through upgrades."""
    start_time: AwareDatetime | None = None
    """When the first Job was created."""
    first_step_time: AwareDatetime | None = None
    """When the first step ended."""
    completion_time: AwareDatetime | None = None
    """When the run succeeded or failed."""
    active_seconds: int = 0
    """Running time of the attempts that have ended."""
    active_since: AwareDatetime | None = None
    """When all workers of the current attempt were running."""

    @property
    def saved_step(self) -> int | None:
        return self.checkpoint.step if self.checkpoint else None

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")
