"""How the classifier begins: afresh, from other weights, or from a checkpoint. Rank 0 only."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

import mnist_store as storage
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json
from mnist_api.names import CARD_FILE
from mnist_api.reasons import Reason
from mnist_store import Checkpoint
from mnist_store.folder import read
from mnist_trainer.config import TrainerConfig
from mnist_trainer.recipe.kinds import is_torchvision
from mnist_trainer.recipe.resolve import Resolution, resolve
from mnist_trainer.recipe.settings import Settings
from mnist_trainer.training.checkpoints import READABLE_FORMATS

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ResumePlan:
    """What rank 0 tells the others."""

    resolution: Resolution
    folder: str | None
    checkpoint: Checkpoint | None = None
    borrowed_from: str | None = None
    first_weights: bytes | None = None
    pretrained_weights: bytes | None = None


def plan_start(
    config: TrainerConfig,
    fingerprint: str,
    ask: Callable[..., Json],
    vet: Callable[[ResumePlan], None] | None = None,
    fetch: Callable[[Settings], bytes] | None = None,
) -> ResumePlan:
    """`ask` reaches the supervisor. `vet` gets to refuse a plan before an earlier run is deleted for it.

    `fetch` gets the pretrained weights.
    """
    found = ask("open")
    while not found["accepted"]:  # twice, if an earlier start has saved meanwhile
        plan = _plan(config, found, fingerprint, fetch)
        if found["overwrite"] and vet:
            vet(plan)
        found = ask("open", spec=_spec(config, plan.resolution), source=plan.resolution.settings.init_from)
    if plan.checkpoint is None:
        return plan
    payload = (file := Path(found["payload"])).read_bytes()
    file.unlink()
    return replace(plan, checkpoint=replace(plan.checkpoint, payload=payload))


def _plan(
    config: TrainerConfig, found: Json, fingerprint: str, fetch: Callable[[Settings], bytes] | None
) -> ResumePlan:
    checkpoint = Checkpoint(**found["checkpoint"], payload=b"") if found["checkpoint"] else None
    saved = _saved_settings(checkpoint, fingerprint) if checkpoint else None
    resolution = resolve(config.spec, world_size=config.world_size, saved=saved, restart=found["restart"])
    plan = ResumePlan(
        resolution=resolution,
        folder=config.folder,
        checkpoint=checkpoint,
        borrowed_from=found["borrowed_from"],
    )
    settings = resolution.settings
    if checkpoint is None and settings.init_from:
        location = storage.resolve(config.storage_root, settings.init_from)
        return replace(plan, first_weights=_borrow_weights(location, settings, config))
    if checkpoint is None and settings.pretrained and fetch:
        return replace(plan, pretrained_weights=fetch(settings))
    return plan


def _borrow_weights(location: str, settings: Settings, config: TrainerConfig) -> bytes:
    if (model := read(storage.read_model, storage.open_folder(location))) is None:
        raise invalid_config(
            f"recipe.initFrom: {location} holds no model.pt: "
            f"name the folder of a finished run{config.storage_hint}"
        )
    card = read(lambda folder: folder.read(CARD_FILE), storage.open_folder(location)) or b""
    if is_torchvision(settings.model) and not settings.pretrained and b'"mean": [' in card:
        raise invalid_config(
            f"recipe.initFrom: {location} was pretrained, and expects its pictures normalised so: "
            "set recipe.pretrained to true"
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


def _spec(config: TrainerConfig, resolution: Resolution) -> Json:
    """For the stored manifest, with every setting resolved."""
    stated = config.spec.recipe
    recipe = resolution.settings.as_recipe().replace(
        code=stated.code, requirements=stated.requirements, data=stated.data
    )
    return config.spec.replace(recipe=recipe, zero_stage=resolution.zero_stage).to_json()
