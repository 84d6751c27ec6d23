"""Takes a built model to its device, tries it, gives it its weights, and puts an engine around it."""

import logging
import os

import torch

from mnist_api.reasons import Reason
from mnist_api.recipe import BUILT_IN_MODELS
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.batches import Batch, Batches
from mnist_trainer.engines.ddp import DdpEngine
from mnist_trainer.engines.engine import Engine, TrainingState, cpu_copies
from mnist_trainer.engines.graphs import VARIABLE, CapturedSteps
from mnist_trainer.engines.loss_scale import LossScale
from mnist_trainer.models import own_state, tuning
from mnist_trainer.models.build import rehearse
from mnist_trainer.models.classifier import Classifier
from mnist_trainer.models.weights import load_weights
from mnist_trainer.recipe.settings import Settings
from mnist_trainer.training import rank_states
from mnist_trainer.training.device import is_large
from mnist_trainer.training.group import Group
from mnist_trainer.training.resume import ResumePlan

log = logging.getLogger(__name__)


def make_engine(
    config: TrainerConfig,
    plan: ResumePlan,
    saved: TrainingState | None,
    classifier: Classifier,
    batch: Batch,
    batches: Batches,
    group: Group,
) -> Engine:
    """`batch` is the one that the model is tried on."""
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
        plan.load_first_weights(classifier)
    if settings.compile:
        sizes, seconds = batches.usual_sizes(), config.spec.recovery.start_timeout_seconds
        tuning.compile_model(classifier, batch, sizes, heartbeat=group.shared.show_work, seconds=seconds)
    # Agreed on, because a model may use other parameters for other images.
    all_parameters_used = group.count(uses_all) == group.world_size
    loss_scale = None
    if classifier.precision == "fp16":
        loss_scale = LossScale(settings.loss_scaling, group.device, saved.loss_scale if saved else None)
    moments = saved.optimizer if saved else {}
    stopwatch = group.stopwatch
    engine: Engine
    if use_deepspeed:
        from mnist_trainer.engines.deepspeed import DeepSpeedEngine

        shard_to = group.device if on_host else None
        engine = DeepSpeedEngine(
            classifier, resolution, moments, loss_scale, stopwatch, images=batch.images, shard_to=shard_to
        )
    else:
        engine = DdpEngine(classifier, settings, moments, loss_scale, stopwatch)
        if group.world_size > 1:
            # A launcher's ranks feel each other's death only through their connections.
            together = config.mode != "launcher" and config.local_world_size == group.world_size
            engine.distribute(batch, all_parameters_used=all_parameters_used, share_memory=together)
    if saved:  # last, because an engine may have given every rank the buffers of rank 0
        rank_states.restore(classifier.network, saved.rank_states, group.rank)
    else:  # not every engine does, and a factory may not have used our seed
        group.share_in_place(list(classifier.buffers()))
    return engine


def capture_steps(engine: Engine, batches: Batches, group: Group, settings: Settings) -> CapturedSteps | None:
    """By default only for a built-in model, as another one may take another path in a later step."""
    asked = os.environ.get(VARIABLE)
    is_usual = settings.model in BUILT_IN_MODELS and group.world_size == 1 and not settings.compile
    is_wanted = asked == "1" if asked else is_usual
    if group.device.type != "cuda" or group.count(is_wanted) < group.world_size:
        return None
    if group.count(not batches.is_resident) or not isinstance(engine, DdpEngine) or engine.has_hooks:
        if asked:
            log.info("no CUDA graph: it needs the ddp engine, data on the GPU, and one rank or a small model")
        return None
    return CapturedSteps(engine, batches, count=group.count)
