"""What one supervisor is to do: a whole run on this machine, a pod's worker, or one rank of a launcher."""

import os
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ValidationError

from mnist_api.failure import invalid_config
from mnist_api.findings import NonFinite
from mnist_api.goodput import TimeAccount
from mnist_api.names import ASSIGNMENT_VARIABLE, METRICS_PORT, RENDEZVOUS_PORT
from mnist_api.resume import Resume
from mnist_api.rounds import Rounds
from mnist_api.spec import Spec
from mnist_api.worker import Assignment
from mnist_store import resolve

_LOCAL_GRACE_SECONDS = 30  # what torchrun gives
RANK_PORTS = range(20000, 29400)  # below torchrun's own, and those that Linux gives to outgoing connections


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    mode: Literal["local", "pod", "launcher"]
    spec: Spec
    name: str
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    attempt: int | None = None

    worker: int = 0
    ranks: range
    """The ranks that this process starts."""
    world_size: int
    first_local_rank: int = 0
    local_world_size: int
    """Ranks that share this machine or pod."""
    master: tuple[str, int] = ("127.0.0.1", 0)

    code_folders: tuple[str, ...] = ()
    """Locally, where relative paths and modules are looked for: beside the manifest, and here."""
    folder: str | None
    """None if nothing is kept."""
    storage_root: str | None = None
    overwrite: bool = False
    metrics_port: int | None
    grace_seconds: int = _LOCAL_GRACE_SECONDS
    resume_hint: str | None = None
    saved_step: int | None = None
    """A checkpoint that an earlier attempt is known to have stored."""

    rounds: Rounds = field(default_factory=Rounds)
    """Those of this attempt that came before this one."""
    earlier_rounds: int = 0
    """Restarts in place in earlier attempts."""
    restarts: int = 0
    """All so far that count towards maxRestarts."""
    restarts_left: int = 0
    """How many more may be made in place."""
    account: TimeAccount | None = None
    resume: Resume | None = None
    """The worst verdict on the resumes so far."""
    non_finite: NonFinite | None = None

    @property
    def round(self) -> int:
        return self.rounds.count

    @property
    def workers(self) -> int:
        """Supervisors that have to meet."""
        return self.spec.workers if self.mode == "pod" else 1

    @property
    def leads(self) -> bool:
        """Whether the other supervisors, if there are any, come to this one."""
        return self.mode != "pod" or self.worker == 0

    @property
    def storage_hint(self) -> str:
        """Goes on from a fix for another run's folder that holds nothing."""
        fix = (
            ", and set storage.claimName to that run's status.storage.claimName if it has a claim of its own"
        )
        return fix if self.mode == "pod" and "://" not in (self.storage_root or "") else ""

    def worker_of(self, rank: int) -> int:
        return self.worker if self.mode == "launcher" else rank // self.spec.processes

    def describe(self, rank: int) -> str:
        return f"worker {self.worker_of(rank)} (rank {rank})"


def number(variable: str, default: int | None = None, *, least: int = 0, below: int = 65536) -> int:
    """Reads a whole number from the environment."""
    text = os.environ.get(variable, "" if default is None else str(default))
    if not text.isdecimal() or not least <= int(text) < below:
        found = repr(text) if variable in os.environ else "not set"
        raise invalid_config(f"{variable} is {found}: set it to a whole number from {least} to {below - 1}")
    return int(text)


def in_pod() -> bool:
    return ASSIGNMENT_VARIABLE in os.environ


def read_assignment() -> Assignment:
    try:
        return Assignment.parse(os.environ[ASSIGNMENT_VARIABLE])
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid_config(
            f"{ASSIGNMENT_VARIABLE} cannot be read ({'.'.join(map(str, problem['loc']))}: {problem['msg']}): "
            "use a trainer image of the operator's version",
        ) from None


def pod_config(assignment: Assignment, metrics_port: int | None) -> WorkerConfig:
    spec, root = assignment.spec, assignment.storage_root
    worker = number("NODE_RANK", 0, below=spec.workers)
    return WorkerConfig(
        mode="pod",
        spec=spec,
        name=assignment.name,
        namespace=assignment.namespace,
        uid=assignment.uid,
        labels=assignment.labels,
        attempt=assignment.attempt,
        worker=worker,
        ranks=range(worker * spec.processes, (worker + 1) * spec.processes),
        world_size=spec.world_size,
        local_world_size=spec.processes,
        master=(os.environ.get("MASTER_ADDR", "127.0.0.1"), number("MASTER_PORT", RENDEZVOUS_PORT)),
        folder=None if root is None else resolve(root, assignment.folder),
        storage_root=root,
        metrics_port=METRICS_PORT if metrics_port is None else metrics_port,
        grace_seconds=assignment.grace_seconds,
        resume_hint=assignment.resume_hint,
        saved_step=assignment.saved_step,
        earlier_rounds=assignment.restarts_in_place,
        restarts=assignment.restarts,
        restarts_left=assignment.restarts_left,
        account=assignment.account,
        resume=assignment.resume,
        non_finite=assignment.non_finite,
    )
