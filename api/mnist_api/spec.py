"""The spec of a MnistTraining."""

from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from mnist_api.code import Code
from mnist_api.model import AnyCase, Input, Json, Location, ObjectName, Rule
from mnist_api.recipe import Recipe
from mnist_api.script import Script
from mnist_api.storage import Storage
from mnist_api.tracking import Tracking

Engine = Literal["ddp", "deepspeed"]
# Untyped in the CRD, because int-or-string would refuse the everyday `cpu: 0.5`.
Quantity = Annotated[str | int | float, WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})]
_RECIPE_FIELDS = [to_camel(field) for field in Recipe.model_fields if field != "pretrained"]
_TEN_YEARS = 10 * 365 * 24 * 3600


class Resources(Input):
    requests: dict[str, Quantity] = {}
    """What each worker is guaranteed, as in a container."""
    limits: dict[str, Quantity] = {}
    """What each worker may use, as in a container. GPUs come from gpusPerWorker."""


class Toleration(Input):
    key: str | None = None
    """The taint's key. Empty matches every taint."""
    operator: Literal["Equal", "Exists"] | None = None
    """How the value is compared."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Empty matches all."""
    toleration_seconds: int | None = None
    """How long a NoExecute taint is borne."""


class Variable(Input):
    name: str = Field(min_length=1)
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: Json | None = None
    """Its source, as in a container."""


class CheckpointPolicy(Input):
    every_seconds: int = Field(default=60, ge=0, le=_TEN_YEARS)
    """Save this often. 0 turns saving by time off."""
    every_steps: int = Field(default=0, ge=0, le=1_000_000_000)
    """Save every so many steps. 0 turns saving by steps off."""
    keep: int = Field(default=2, ge=1, le=1000)
    """How many of the newest checkpoints to keep."""


STALL_SECONDS, START_SECONDS = 300, 900


class RecoveryPolicy(Input):
    max_restarts: int = Field(default=3, ge=0, le=10_000)
    """How many crashes and hangs to recover from. Evictions, lost nodes and edits are not counted."""
    in_place: bool = True
    """After a crash or a hang, restart the ranks inside their pods where that can help."""
    stall_timeout_seconds: int | None = Field(default=None, ge=5, le=_TEN_YEARS)
    """Restart all workers when no step ends, and no other work moves on, for this long. If absent, 300,
    and a hang that is certain is ended within 30 s."""
    start_timeout_seconds: int = Field(default=START_SECONDS, ge=5, le=_TEN_YEARS)
    """How long workers may take to be placed on nodes, to run each init container, and to meet once all
    are running. Pulling the image does not count."""

    @property
    def stall_seconds(self) -> int:
        return self.stall_timeout_seconds or STALL_SECONDS


def _fixed(field: str) -> Rule:
    # On the parent, because a rule on an optional field is skipped when the field is set or unset.
    return Rule(
        cel=f"has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} "
        f": !has(oldSelf.{field})",
        message=f"{field} cannot change: apply the run under a new metadata.name, or delete this run first",
    )


class Spec(Input):
    recipe: Recipe = Field(default_factory=Recipe)
    """What is learned. It cannot change. Absent fields take the model's defaults."""
    script: Script | None = None
    """Your own training script, in place of a recipe. It cannot change."""
    min_accuracy: float | None = Field(default=None, ge=0, le=1)
    """A run that ends below this test accuracy (0 to 1) is Failed. For a script, the last accuracy
    that it logged."""

    workers: int = Field(default=1, ge=1, le=1024)
    """The number of pods. `kubectl scale` sets it too."""
    min_workers: int | None = Field(default=None, ge=1, le=1024)
    """Train on as few as this while there is no room for all, and grow back when there is.
    A queue decides the size when it admits the run. If absent, the run waits for all."""
    gpus_per_worker: int = Field(default=0, ge=0, le=64)
    """GPUs for each pod, with one process on each. 0 trains on the CPU."""
    gpu_resource_name: str | None = Field(default=None, min_length=1, max_length=317)
    """The extended resource that stands for a GPU. If absent, the chart's default, else nvidia.com/gpu."""
    gpu_device_class: ObjectName | None = None
    """Ask for the GPUs through Dynamic Resource Allocation, from this DeviceClass, such as gpu.nvidia.com.
    If this and gpuResourceName are absent, the chart's default."""
    processes_per_worker: int | None = Field(default=None, ge=1, le=256)
    """Training processes in each pod of a CPU run. 1 if absent."""
    engine: Annotated[Engine, AnyCase] = "ddp"
    """Plain data parallelism, or DeepSpeed."""
    zero_stage: int | None = Field(default=None, ge=0, le=3)
    """DeepSpeed's ZeRO stage. If absent, that of recipe.deepspeedConfig, else 0."""
    suspend: bool = False
    """Save a checkpoint and free the nodes. The run goes on when this is false again."""
    image: str | None = Field(default=None, min_length=1, max_length=1024)
    """The trainer image. If absent, the chart's default at the time that the run was created."""
    resources: Resources | None = None
    """CPU and memory of each worker. Threads follow the CPU limit, else the request."""
    node_selector: dict[str, str] | None = None
    """Labels of the nodes to run on. If absent, a GPU run takes the chart's default."""
    tolerations: list[Toleration] | None = None
    """Taints to bear. If absent, a GPU run takes the chart's default.
    It always bears the taint named like its gpuResourceName."""
    env: list[Variable] = []
    """More variables for the trainer, such as NCCL_DEBUG. The rendezvous variables cannot be replaced."""
    pod_template: Json = {}
    """A pod template that is merged over the operator's, lists by name. Our container is named trainer."""

    storage: Storage | None = None
    """Where checkpoints, the model and the result are kept. It cannot change.
    If absent, the chart's default at the time that the run was created."""
    resume_from: Location | None = None
    """Continue a failed or deleted run of the same recipe: that run's status.storage.folder within
    this run's storage, or an s3:// URL. On a laptop, its output folder. It is only read."""
    checkpoint: CheckpointPolicy = Field(default_factory=CheckpointPolicy)
    """When to save. A run also saves whenever it is asked to stop."""
    recovery: RecoveryPolicy = Field(default_factory=RecoveryPolicy)
    """When to restart, and when to give up."""
    tracking: Tracking | None = None
    """An experiment tracker to keep informed. One that is slow or away does not hold up the training."""
    active_deadline_seconds: int | None = Field(default=None, ge=1, le=_TEN_YEARS)
    """Fail after running this long, summed over attempts. Time suspended or waiting for nodes is free."""
    pod_retention_seconds: int | None = Field(default=None, ge=0, le=_TEN_YEARS)
    """Delete the pods this long after the end. The resource and its result stay. Kept if absent."""

    @property
    def processes(self) -> int:
        """Training processes in each worker."""
        return self.gpus_per_worker or self.processes_per_worker or 1

    @property
    def code(self) -> Code | None:
        return (self.script or self.recipe).code

    @property
    def requirements(self) -> list[str]:
        return (self.script or self.recipe).requirements or []

    @property
    def world_size(self) -> int:
        return self.workers * self.processes

    rules = (
        Rule(
            cel="!has(self.zeroStage) || self.engine.lowerAscii() == 'deepspeed'",
            holds=lambda spec: spec.zero_stage is None or spec.engine == "deepspeed",
            message="zeroStage needs DeepSpeed: set engine to deepspeed, or remove zeroStage",
        ),
        Rule(
            cel="!has(self.processesPerWorker) || self.gpusPerWorker == 0"
            " || self.processesPerWorker == self.gpusPerWorker",
            holds=lambda spec: spec.processes_per_worker in (None, spec.processes),
            message="a GPU run has one process for each GPU: remove processesPerWorker",
        ),
        Rule(
            # The API server also tries the rules on the bare default of spec, which has no recipe.
            cel="!has(self.recipe) || !has(self.recipe.globalBatchSize) || "
            "self.recipe.globalBatchSize >= self.workers * "
            "(self.gpusPerWorker > 0 ? self.gpusPerWorker "
            ": has(self.processesPerWorker) ? self.processesPerWorker : 1)",
            holds=lambda spec: (spec.recipe.global_batch_size or spec.world_size) >= spec.world_size,
            message="recipe.globalBatchSize is smaller than the number of processes: "
            "raise it, or use fewer workers or processes",
        ),
        Rule(
            # An absent recipe is stored as an empty one. CEL cannot see pretrained, which has two types.
            cel="!has(self.script) || !has(self.recipe) || !("
            + " || ".join(f"has(self.recipe.{field})" for field in _RECIPE_FIELDS)
            + ")",
            holds=lambda spec: spec.script is None or not spec.recipe.to_json(),
            message="a run trains a recipe or a script, not both: remove one",
        ),
        Rule(
            cel="!has(self.script) || self.engine.lowerAscii() == 'ddp'",
            holds=lambda spec: spec.script is None or spec.engine == "ddp",
            message="engine is for a recipe, and a script sets up DeepSpeed itself: remove engine",
        ),
        Rule(
            # Only on a cluster: a laptop ignores minWorkers, and may be told to use fewer workers.
            cel="!has(self.minWorkers) || self.minWorkers <= self.workers",
            message="minWorkers is larger than workers: lower it, or remove it",
        ),
        Rule(
            cel="!has(self.gpuDeviceClass) || !has(self.gpuResourceName)",
            holds=lambda spec: not (spec.gpu_device_class and spec.gpu_resource_name),
            message="GPUs come from gpuDeviceClass or from gpuResourceName, not both: remove one",
        ),
        _fixed("script"),
        _fixed("storage"),
        _fixed("resumeFrom"),
    )
