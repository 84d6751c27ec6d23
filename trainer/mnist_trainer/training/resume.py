"""How the classifier begins: afresh, from other weights, or from a checkpoint. Rank 0 only."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import ValidationError

import mnist_store as storage
from mnist_api.failure import TrainingError
from mnist_api.names import CARD_FILE
from mnist_api.reasons import Reason
from mnist_api.result import Result
from mnist_store import Checkpoint
from mnist_supervisor.resume import ResumePoint, elsewhere, manifest_text, open_run, read, refuse_to_delete
from mnist_trainer.config import TrainerConfig
from mnist_trainer.recipe.kinds import is_torchvision
from mnist_trainer.recipe.resolve import Resolution, resolve
from mnist_trainer.recipe.settings import Settings
from mnist_trainer.training.checkpoints import READABLE_FORMATS

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ResumePlan(ResumePoint):
    """What rank 0 tells the others."""

    resolution: Resolution
    folder: str | None
    first_weights: bytes | None = None
    pretrained_weights: bytes | None = None


def plan_start(
    config: TrainerConfig,
    fingerprint: str,
    ask: Callable[..., object],
    vet: Callable[[ResumePlan], None] | None = None,
    fetch: Callable[[Settings], bytes] | None = None,
) -> ResumePlan | Result:
    """`ask` reaches the supervisor. `vet` gets to refuse a plan before an earlier run is deleted for it.

    `fetch` gets the pretrained weights.
    """

    def begin(plan: ResumePlan) -> None:
        refuse_to_delete(plan.resolution.settings.init_from, config)
        if config.overwrite and vet:
            vet(plan)
        ask("begin")

    plan = open_run(config, plan=lambda point: _plan(config, point, fingerprint, fetch), begin=begin)
    if isinstance(plan, ResumePlan):
        ask(
            "resume",
            manifest=_manifest(config, plan.resolution),
            saved=plan.summary,
            borrowed_from=plan.borrowed_from,
            lock=config.requirements_lock,
        )
    return plan


def _plan(
    config: TrainerConfig, point: ResumePoint, fingerprint: str, fetch: Callable[[Settings], bytes] | None
) -> ResumePlan:
    saved = _saved_settings(point.checkpoint, fingerprint) if point.checkpoint else None
    resolution = resolve(
        config.spec, world_size=config.world_size, saved=saved, restart=bool(config.attempt or config.round)
    )
    plan, settings = (
        ResumePlan(**vars(point), resolution=resolution, folder=config.folder),
        resolution.settings,
    )
    if point.checkpoint is None and settings.init_from:
        location = storage.resolve(config.storage_root, settings.init_from)
        return replace(plan, first_weights=_borrow_weights(location, settings, config))
    if point.checkpoint is None and settings.pretrained and fetch:
        return replace(plan, pretrained_weights=fetch(settings))
    return plan


def _borrow_weights(location: str, settings: Settings, config: TrainerConfig) -> bytes:
    if (model := read(storage.read_model, storage.open_folder(location))) is None:
        raise TrainingError(
            Reason.INVALID_CONFIG,
            f"recipe.initFrom: {location} holds no model.pt: "
            f"name the folder of a finished run{elsewhere(config)}",
        )
    card = read(lambda folder: folder.read(CARD_FILE), storage.open_folder(location)) or b""
    if is_torchvision(settings.model) and not settings.pretrained and b'"mean": [' in card:
        raise TrainingError(
            Reason.INVALID_CONFIG,
            f"recipe.initFrom: {location} was pretrained, and expects its pictures normalised so: "
            "set recipe.pretrained to true",
        )
    log.info("starting from the weights in %s", location)
    return model


def _saved_settings(checkpoint: Checkpoint, fingerprint: str) -> Settings:
    header = checkpoint.header
    try:
        # A setting that this trainer does not know would be dropped, and the run would change midway.
        settings = Settings.model_validate(header.get("settings"), extra="forbid")
    except ValidationError:
        settings = None
    if settings is None or header.get("stateFormat") not in READABLE_FORMATS:
        raise TrainingError(
            Reason.CHECKPOINT_REFUSED,
            f"the checkpoint of step {checkpoint.step} has a newer or unknown format: "
            "use the trainer that wrote it",
        )
    if header.get("data") != fingerprint:
        raise TrainingError(
            Reason.CHECKPOINT_REFUSED,
            f"the checkpoint of step {checkpoint.step} was trained on other data: "
            "give it that data, or start a new run in another folder",
        )
    return settings


def _manifest(config: TrainerConfig, resolution: Resolution) -> str:
    stated = config.spec.recipe
    recipe = resolution.settings.as_recipe().replace(
        code=stated.code, requirements=stated.requirements, data=stated.data
    )
    spec = config.spec.replace(recipe=recipe, zero_stage=resolution.zero_stage)
    return manifest_text(config.name, spec, config.labels)
