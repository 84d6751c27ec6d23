"""What one supervisor is to do: a whole run on this machine, a pod's worker, or one rank of a launcher."""

import os
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ValidationError

from mnist_api.failure import TrainingError
from mnist_api.goodput import TimeAccount
from mnist_api.names import ASSIGNMENT_VARIABLE, METRICS_PORT, RENDEZVOUS_PORT
from mnist_api.reasons import Reason
from mnist_api.resume import Resume
from mnist_api.rounds import Rounds
from mnist_api.spec import Spec
from mnist_api.worker import Assignment
from mnist_store import resolve
from mnist_supervisor.variables import number

_LOCAL_GRACE_SECONDS = 30  # what torchrun gives
_CLUSTER_FIELDS = (
    "min_workers",
    "active_deadline_seconds",
    "env",
    "gpu_resource_name",
    "image",
    "node_selector",
    "pod_retention_seconds",
    "pod_template",
    "resources",
    "storage",
    "suspend",
    "tolerations",
)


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

    @property
    def round(self) -> int:
        return self.rounds.count

    @property
    def workers(self) -> int:
        """Supervisors that have to meet."""
        return self.spec.workers if self.mode == "pod" else 1

    def worker_of(self, rank: int) -> int:
        return self.worker if self.mode == "launcher" else rank // self.spec.processes

    def describe(self, rank: int) -> str:
        return f"worker {self.worker_of(rank)} (rank {rank})"

    @property
    def ignored_fields(self) -> list[str]:
        if self.mode == "pod":
            return []
        given = self.spec.model_fields_set
        names = [str(Spec.model_fields[name].alias) for name in _CLUSTER_FIELDS if name in given]
        if self.spec.code and self.spec.code.config_map_name:
            names.append("script.code" if self.spec.script else "recipe.code")
        if self.spec.tracking and self.spec.tracking.mlflow.secret_name:
            names.append("tracking.mlflow.secretName")
        return names


def in_pod() -> bool:
    return ASSIGNMENT_VARIABLE in os.environ


def read_assignment() -> Assignment:
    try:
        return Assignment.parse(os.environ[ASSIGNMENT_VARIABLE])
    except ValidationError as error:
        problem = error.errors()[0]
        raise TrainingError(
            Reason.INVALID_CONFIG,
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
    )
