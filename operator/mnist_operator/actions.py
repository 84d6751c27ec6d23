"""What a pass can do, beyond writing status."""

from dataclasses import dataclass

from mnist_operator.observed import Job, Reservation, WorkerPod


@dataclass(frozen=True)
class StartAttempt:
    """Creates the attempt's Job, after whatever else it needs and lacks.

    For a run that names a queue and has no `reservation`, it creates one in place of that Job.
    """

    attempt: int
    one_node: bool
    reservation: Reservation | None = None


@dataclass(frozen=True)
class ReportToQueue:
    """Writes the status that the Job controller would."""

    reservation: Reservation
    active: int
    ready: int


@dataclass(frozen=True)
class CreateClaim:
    """Ahead of the first attempt, which would otherwise do it."""


@dataclass(frozen=True)
class GrowClaim:
    size: str
    version: str
    """The claim's, so that a larger request of the user's is never undone."""


@dataclass(frozen=True)
class CreateServer:
    """For the claim, beside this attempt's Job."""

    attempt: int


@dataclass(frozen=True)
class DeleteServerService:
    """And with it the server's Secret and NetworkPolicy, which it owns."""


@dataclass(frozen=True)
class CreateSpares:
    attempt: int
    count: int
    away_from: tuple[str, ...] = ()
    """The nodes that they may not go to."""


@dataclass(frozen=True)
class HaltWorker:
    """SIGTERM, then SIGKILL after the grace period. Unlike a deletion it keeps the logs and the report."""

    worker: WorkerPod


@dataclass(frozen=True)
class DeleteWorker:
    worker: WorkerPod
    grace: int | None = None
    """Seconds, in place of the pod's own grace period."""


@dataclass(frozen=True)
class DeleteJob:
    job: Job | Reservation


Action = (
    StartAttempt
    | ReportToQueue
    | CreateClaim
    | GrowClaim
    | CreateServer
    | DeleteServerService
    | CreateSpares
    | HaltWorker
    | DeleteWorker
    | DeleteJob
)
