"""Takes a built model to its device, tries it, gives it its weights, and puts an engine around it."""

import logging
import os
from typing import Any

import torch

from mnist_api.failure import invalid_config
from mnist_api.reasons import Reason
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.batches import Batch, Batches
from mnist_trainer.engines.ddp import DdpEngine
from mnist_trainer.engines.engine import Engine, TrainingState, cpu_copies, from_bytes
from mnist_trainer.engines.graphs import VARIABLE, CapturedSteps
from mnist_trainer.engines.loss_scale import LossScale
from mnist_trainer.models import own_state, tuning
from mnist_trainer.models.build import rehearse
from mnist_trainer.models.classifier import Classifier
from mnist_trainer.models.pretrained import load_backbone
from mnist_trainer.models.weights import load_weights
from mnist_trainer.training import rank_states
from mnist_trainer.training.device import is_large
from mnist_trainer.training.group import Group
from mnist_trainer.training.resume import ResumePlan

log = logging.getLogger(__name__)


def load_first_weights(classifier: Classifier, plan: ResumePlan) -> None:
    if plan.first_weights is not None:
        try:
            weights = dict(from_bytes(plan.first_weights))
        except Exception as error:  # what torch raises depends on where the bytes go wrong
            raise invalid_config(
                f"recipe.initFrom: its model.pt is not a plain state_dict ({type(error).__name__}): "
                "name the folder of a finished run"
            ) from None
        load_weights(classifier.network, weights, Reason.INVALID_CONFIG, "recipe.initFrom's model.pt")
    elif plan.pretrained_weights is not None:
        source = plan.resolution.settings.pretrained
        weights = from_bytes(plan.pretrained_weights)
        load_backbone(classifier, weights, source if isinstance(source, str) else "the published file")


def make_engine(
    config: TrainerConfig,
    plan: ResumePlan,
    saved: TrainingState | None,
    classifier: Classifier,
    batch: Batch,
    group: Group,
    precision: str,
    sizes: set[int],
) -> Engine:
    """`sizes` are those of the usual batches."""
    resolution, settings = plan.resolution, plan.resolution.settings
    use_deepspeed = resolution.zero_stage is not None
    # A model that needs ZeRO 3 may not fit on one GPU, so it is tried on the host and goes there in shards.
    if on_host := resolution.zero_stage == 3 and group.count(is_large(classifier, group.device)) > 0:
        few = tuning.resized(batch, 2)
        batch = Batch(few.images.cpu(), few.labels.cpu(), few.weight)
    else:
        classifier.to(group.device)
    if classifier.channels_last and not use_deepspeed:  # DeepSpeed cannot flatten such parameters
        classifier.to(memory_format=torch.channels_last)
    uses_all = rehearse(classifier, batch)
    tuning.try_channels_last(classifier, batch, with_parameters=not use_deepspeed)
    cpu_copies(own_state.read(classifier.network))  # refuses now what a save would refuse later

    if saved:
        rank_states.restore(classifier.network, saved.rank_states, 0)  # gives the buffers their shapes
        load_weights(classifier.network, saved.weights, Reason.CHECKPOINT_REFUSED, "the checkpoint")
    else:
        load_first_weights(classifier, plan)
    if settings.compile:
        seconds = config.spec.recovery.start_timeout_seconds
        tuning.compile_model(classifier, batch, sizes, heartbeat=group.shared.show_work, seconds=seconds)
    # Agreed on, because a model may use other parameters for other images.
    all_parameters_used = group.count(uses_all) == group.world_size
    loss_scale = None
    if precision == "fp16":
        loss_scale = LossScale(settings.loss_scaling, group.device, saved.loss_scale if saved else None)
    common: dict[str, Any] = {
        "saved": saved.optimizer if saved else {},
        "loss_scale": loss_scale,
        "stopwatch": group.stopwatch,
    }
    engine: Engine
    if use_deepspeed:
        from mnist_trainer.engines.deepspeed import DeepSpeedEngine

        engine = DeepSpeedEngine(
            classifier,
            resolution,
            world_size=group.world_size,
            images=batch.images,
            shard_to=group.device if on_host else None,
            **common,
        )
    else:
        engine = DdpEngine(classifier, settings, **common)
        if group.world_size > 1:
            # A launcher's ranks feel each other's death only through their connections.
            together = config.mode != "launcher" and config.local_world_size == group.world_size
            engine.distribute(batch, all_parameters_used=all_parameters_used, share_memory=together)
    if saved:  # last, because an engine may have given every rank the buffers of rank 0
        rank_states.restore(classifier.network, saved.rank_states, group.rank)
    else:  # not every engine does, and a factory may not have used our seed
        group.share_in_place(list(classifier.buffers()))
    return engine


def capture_steps(
    engine: Engine, classifier: Classifier, batches: Batches, group: Group
) -> CapturedSteps | None:
    """Only if asked for, as it has not run on a GPU yet."""
    if group.device.type != "cuda" or group.count(os.environ.get(VARIABLE) == "1") < group.world_size:
        return None
    if group.count(not batches.is_resident) or not isinstance(engine, DdpEngine) or engine.has_hooks:
        log.info("no CUDA graph: it needs the ddp engine, data on the GPU, and one rank or a small model")
        return None
    return CapturedSteps(engine, classifier, batches, stopwatch=group.stopwatch, count=group.count)
