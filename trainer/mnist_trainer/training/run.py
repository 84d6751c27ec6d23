"""Puts together all that the loop needs, from what rank 0 found in the storage."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from mnist_api.failure import TrainingError, invalid_config
from mnist_runtime.channel import RankChannel
from mnist_runtime.notes import Notes
from mnist_runtime.sync import MOST_STEPS, StepSync
from mnist_store import HistoryRow
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.batches import Batches
from mnist_trainer.data.dataset import DataSet, invalid_data
from mnist_trainer.data.load import find_location
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.data.streaming.pictures import Pictures
from mnist_trainer.engines.engine import Engine, to_bytes
from mnist_trainer.engines.graphs import CapturedSteps
from mnist_trainer.models.build import build_classifier
from mnist_trainer.models.classifier import Classifier
from mnist_trainer.models.inputs import fit_to_model
from mnist_trainer.models.pretrained import download_weights, read_weights
from mnist_trainer.recipe.resolve import Resolution
from mnist_trainer.recipe.settings import Settings
from mnist_trainer.training import checkpoints
from mnist_trainer.training.best import ChosenEpoch
from mnist_trainer.training.counters import TrainCounters
from mnist_trainer.training.device import has_bf16, seed_generators
from mnist_trainer.training.group import Group
from mnist_trainer.training.recorder import MetricsRecorder
from mnist_trainer.training.resume import ResumePlan
from mnist_trainer.training.setup import capture_steps, load_first_weights, make_engine

_MOST_STEPS_ON_GPU = 256  # every wait drains its queue, and 32 of its steps may take only milliseconds


@dataclass(frozen=True, kw_only=True)
class RecipeRun:
    resolution: Resolution
    precision: str
    first_step: int
    has_resumed: bool
    order: SampleOrder
    data: DataSet
    batches: Batches
    classifier: Classifier
    engine: Engine
    captured: CapturedSteps | None = None
    group: Group
    recorder: MetricsRecorder
    step_sync: StepSync
    notes: Notes
    checkpointer: checkpoints.Checkpointer | None
    chosen: ChosenEpoch
    fetched_weights: bool
    """Whether this start has, and the run has a storage to keep them in."""

    @property
    def settings(self) -> Settings:
        return self.resolution.settings


def prepare(
    config: TrainerConfig, plan: ResumePlan, data: DataSet, *, group: Group, channel: RankChannel
) -> RecipeRun:
    reports = group.rank == 0 and bool(plan.folder or config.spec.tracking)

    def send_history(rows: list[HistoryRow]) -> None:
        channel.tell("history", rows=[vars(row) for row in rows])

    resolution, settings, resumed = plan.resolution, plan.resolution.settings, plan.checkpoint
    data = fit_to_model(data, settings)
    if settings.keep_best and not data.validation:
        raise invalid_data(
            "the run keeps its best epoch, which needs a validation split: set recipe.keepBest"
        )
    order = SampleOrder(
        images=len(data.train),
        batch_size=settings.global_batch_size,
        epochs=settings.epochs,
        max_steps=settings.max_steps,
        seed=settings.seed,
    )
    counters = TrainCounters(**resumed.header["tally"]) if resumed else TrainCounters()
    recorder = MetricsRecorder(
        counters,
        order=order,
        settings=settings,
        group=group,
        send_history=send_history if reports else None,
        log_interval=config.log_interval,
    )

    batches = _batches(config, resolution, data, order, group)
    precision = settings.precision
    if precision == "auto":
        precision = "bf16" if group.count(has_bf16(group.device)) == group.world_size else "fp32"
    seed_generators(settings.seed, group.device)
    classifier = _build(settings, data, precision)
    saved = checkpoints.decode_state(resumed.payload) if resumed else None
    trial = batches.train(counters.step)[0]
    if data.streamed and group.device.type == "cpu":  # where a whole batch takes seconds, and tells no more
        trial = trial._replace(images=trial.images[:2], labels=trial.labels[:2])
    engine = make_engine(config, plan, saved, classifier, trial, group, precision, batches.usual_sizes())
    if reports and settings.compile:
        channel.tell("compiled")
    chosen = ChosenEpoch(settings, order, counters)
    if saved and group.rank == 0:
        chosen.answers, chosen.weights = saved.answers, saved.best_weights
    size = checkpoints.checkpoint_size(classifier.network, copies=2 if settings.keep_best else 1)
    checkpointer = None
    if reports and plan.folder:
        checkpointer = checkpoints.Checkpointer(channel, settings, data.fingerprint, size)
    step_sync = StepSync(
        group.shared,
        rank=group.rank,
        every_steps=config.spec.checkpoint.every_steps if plan.folder else 0,
        every_seconds=config.spec.checkpoint.every_seconds if plan.folder else 0,
        most_steps=_MOST_STEPS_ON_GPU if group.device.type == "cuda" else MOST_STEPS,
    )
    stage = resolution.zero_stage
    ranks = f"{group.world_size} rank{'s' if group.world_size > 1 else ''}"
    shape = f"{ranks} of DDP" if stage is None else f"{ranks} of ZeRO {stage}"
    return RecipeRun(
        resolution=resolution,
        precision=precision,
        first_step=counters.step,
        order=order,
        data=data,
        batches=batches,
        classifier=classifier,
        engine=engine,
        captured=capture_steps(engine, classifier, batches, group),
        group=group,
        recorder=recorder,
        step_sync=step_sync,
        notes=Notes(channel.tell, shape, step_sync),
        has_resumed=resumed is not None,
        checkpointer=checkpointer,
        chosen=chosen,
        fetched_weights=bool(plan.pretrained_weights and plan.folder),
    )


def _batches(
    config: TrainerConfig, resolution: Resolution, data: DataSet, order: SampleOrder, group: Group
) -> Batches:
    kind: Callable[..., Batches] = Batches
    if isinstance(data.train.images, Pictures):
        from mnist_trainer.data.streaming.batches import StreamedBatches

        kind = functools.partial(StreamedBatches, heartbeat=group.shared.show_work)
    return kind(
        data,
        order,
        device=group.device,
        rank=group.rank,
        world_size=group.world_size,
        accumulation=resolution.accumulation,
        test_batch_size=config.test_batch_size,
        augmentation=resolution.settings.augmentation,
        balanced=resolution.settings.class_weights == "balanced",
    )


def try_model(plan: ResumePlan, *, data: DataSet) -> None:
    """Raises if the model cannot be built, or cannot take its first weights."""
    settings = plan.resolution.settings
    load_first_weights(_build(settings, fit_to_model(data, settings), "fp32"), plan)


def fetch_pretrained(settings: Settings, *, data: DataSet, config: TrainerConfig) -> bytes:
    if not isinstance(settings.pretrained, str):
        return to_bytes(download_weights(settings, fit_to_model(data, settings).input_shape))
    try:
        location = find_location(settings.pretrained, config.code_folders, "recipe.pretrained")
    except TrainingError:
        location = find_location(settings.pretrained, config.data_folders, "recipe.pretrained")
    return to_bytes(read_weights(location))


def _build(settings: Settings, data: DataSet, precision: str) -> Classifier:
    classifier = build_classifier(
        settings, input_shape=data.input_shape, classes=len(data.class_names), precision=precision
    )
    if (settings.pretrained or settings.optimizer.backbone_factor != 1) and not classifier.head():
        raise invalid_config(
            f"{settings.model} has no Linear or Conv layer with num_classes outputs as its head: "
            "give it a method get_classifier() that returns its last layer"
        )
    if settings.optimizer.backbone_learning_rate == 0:
        classifier.freeze_backbone()
    return classifier
