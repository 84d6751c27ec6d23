"""What mnist-train is to do, from its flags and variables: a whole run, a pod's worker, or one rank."""

import argparse
import re
import secrets
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from mnist_api.failure import invalid_config
from mnist_api.manifest import Manifest, ManifestError, read_manifest
from mnist_api.spec import Spec
from mnist_supervisor.config import WorkerConfig, in_pod, number, pod_config, read_assignment
from mnist_trainer.flags import override
from mnist_trainer.launchers.place import RankPlace, find_place
from mnist_trainer.launchers.saved_model import require_room

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_CLUSTER_FIELDS = (
    "min_workers",
    "active_deadline_seconds",
    "env",
    "gpu_resource_name",
    "gpu_device_class",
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
class TrainerConfig(WorkerConfig):
    """With what only the classifier needs."""

    data: Path | None
    may_hide_gpus: bool = False
    """Whether a launcher may have shown this rank its own GPU and no other."""
    test_batch_size: int | None = None
    log_interval: int | None = None
    saves_model: bool = False
    """Whether rank 0 makes a copy of the final weights."""

    @property
    def data_folders(self) -> tuple[str, ...]:
        """Where a relative recipe.data.path may lie."""
        if self.mode != "pod":
            return self.code_folders
        return (self.storage_root,) if self.storage_root else ()


def read_config(flags: argparse.Namespace) -> TrainerConfig:
    if in_pod():
        assignment = read_assignment()
        worker = pod_config(assignment.replace(spec=override(assignment.spec, flags)), flags.metrics_port)
        config = TrainerConfig(**vars(worker), data=flags.data)
    else:
        config = _local_config(flags)
    return replace(config, test_batch_size=flags.test_batch_size, log_interval=flags.log_interval)


def stated_manifest(flags: argparse.Namespace) -> Manifest:
    try:
        manifest = read_manifest(flags.file) if flags.file else Manifest(spec=Spec())
    except ManifestError as error:
        raise invalid_config(str(error)) from None
    labels = manifest.labels | flags.labels
    return manifest.replace(metadata=manifest.metadata | {"labels": labels}) if labels else manifest


def ignored_fields(spec: Spec) -> list[str]:
    """Those that are given, and that only a cluster uses."""
    names = [str(Spec.model_fields[name].alias) for name in _CLUSTER_FIELDS if name in spec.model_fields_set]
    if spec.code and spec.code.config_map_name:
        names.append("script.code" if spec.script else "recipe.code")
    if spec.tracking and spec.tracking.mlflow.secret_name:
        names.append("tracking.mlflow.secretName")
    return names


def _place(flags: argparse.Namespace) -> RankPlace | None:
    place = None if flags.mode in ("local", "localworker") else find_place(flags.local_rank)
    if place is None and flags.mode == "worker":
        raise invalid_config(
            "--mode worker is one rank of a launcher, and none has started it: "
            "use torchrun, deepspeed, mpirun or srun, or --mode local"
        )
    return place


def _local_config(flags: argparse.Namespace) -> TrainerConfig:
    manifest, place = stated_manifest(flags), _place(flags)
    spec = override(manifest.spec, flags, world_size=place.world_size if place else None)
    if place and spec.script:
        raise invalid_config(
            "a launcher has made this process a rank, and mnist-train starts a script's ranks itself: "
            "run mnist-train once with --workers, or give the script to the launcher"
        )
    if flags.save_model and (place is None or 0 in place.ranks):
        require_room()
    name = manifest.name or "mnist"
    # Under a launcher each rank makes up a name, and all then use rank 0's.
    folder = flags.output or _fresh_folder(name)
    config = TrainerConfig(
        mode="local",
        spec=spec,
        name=name,
        labels=manifest.labels,
        ranks=range(spec.world_size),
        world_size=spec.world_size,
        local_world_size=spec.world_size,
        data=flags.data,
        code_folders=(*([str(flags.file.absolute().parent)] if flags.file else []), str(Path.cwd())),
        folder=folder,
        # A launcher that restarts the command repeats its flags, and must not cost the run its checkpoints.
        overwrite=flags.overwrite and not any(number(name, 0) for name in _RESTART_COUNTS),
        metrics_port=flags.metrics_port,
        saves_model=flags.save_model,
    )
    if place is None:
        asked = spec.recovery.in_place and "max_restarts" in spec.recovery.model_fields_set
        return replace(config, restarts_left=spec.recovery.max_restarts if asked else 0)
    return replace(config, mode="launcher", **place._asdict())


def _fresh_folder(name: str) -> str:
    stem = re.sub(r"[^\w-]", "-", name)[:64]
    return f"runs/{stem}-{datetime.now().astimezone():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
