"""Puts together all that the loop needs, from what rank 0 found in the storage."""

from mnist_runtime.notes import Notes
from mnist_runtime.session import Session
from mnist_runtime.sync import MOST_STEPS, StepSync
from mnist_store import HistoryRow
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.batches import Batches
from mnist_trainer.data.dataset import DataSet, invalid_data
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.data.streaming.pictures import Pictures
from mnist_trainer.models.build import build_for_training
from mnist_trainer.models.inputs import fit_to_model
from mnist_trainer.training.best import ChosenEpoch
from mnist_trainer.training.checkpoints import Checkpointer, checkpoint_size, decode_state
from mnist_trainer.training.counters import TrainCounters
from mnist_trainer.training.device import has_bf16, seed_generators
from mnist_trainer.training.group import Group
from mnist_trainer.training.recorder import MetricsRecorder
from mnist_trainer.training.resume import ResumePlan
from mnist_trainer.training.setup import capture_steps, make_engine

_MOST_STEPS_ON_GPU = 256  # every wait drains its queue, and 32 of its steps may take only milliseconds


class RecipeRun:
    """One rank's. It does not keep the plan, whose checkpoint and weights may be large."""

    def __init__(
        self, config: TrainerConfig, plan: ResumePlan, data: DataSet, *, group: Group, session: Session
    ) -> None:
        self.config, self.group, self.channel = config, group, session.channel
        self.profiler = session.profiler
        self.resolution, self.settings = plan.resolution, plan.resolution.settings
        self.data = fit_to_model(data, self.settings)
        if self.settings.keep_best and not data.validation:
            raise invalid_data(
                "the run keeps its best epoch, which needs a validation split: set recipe.keepBest"
            )
        self.has_resumed = plan.checkpoint is not None
        self.fetched_weights = bool(plan.pretrained_weights and plan.folder)
        """Whether this start has, and the run has a storage to keep them in."""
        self._reports = group.rank == 0 and bool(plan.folder or config.spec.tracking)
        self._set_up_counting(plan)
        self._set_up_batches()
        self._set_up_model(plan)
        self._set_up_saving(has_storage=bool(plan.folder))

    def _set_up_counting(self, plan: ResumePlan) -> None:
        def send_history(rows: list[HistoryRow]) -> None:
            self.channel.tell("history", rows=[vars(row) for row in rows])

        self.order = SampleOrder(
            images=len(self.data.train),
            batch_size=self.settings.global_batch_size,
            epochs=self.settings.epochs,
            max_steps=self.settings.max_steps,
            seed=self.settings.seed,
        )
        counters = TrainCounters(**plan.checkpoint.header["tally"]) if plan.checkpoint else TrainCounters()
        self.first_step = counters.step
        self.chosen = ChosenEpoch(self.settings, self.order, counters)
        self.recorder = MetricsRecorder(
            counters,
            order=self.order,
            settings=self.settings,
            group=self.group,
            send_history=send_history if self._reports else None,
            log_interval=self.config.log_interval,
        )

    def _set_up_batches(self) -> None:
        kind = Batches
        if isinstance(self.data.train.images, Pictures):
            from mnist_trainer.data.streaming.batches import StreamedBatches

            kind = StreamedBatches
        self.batches = kind(
            self.data,
            self.order,
            device=self.group.device,
            rank=self.group.rank,
            world_size=self.group.world_size,
            accumulation=self.resolution.accumulation,
            test_batch_size=self.config.test_batch_size,
            augmentation=self.settings.augmentation,
            balanced=self.settings.class_weights == "balanced",
            heartbeat=self.group.shared.show_work,
        )

    def _set_up_model(self, plan: ResumePlan) -> None:
        group, precision = self.group, self.settings.precision
        if precision == "auto":
            precision = "bf16" if group.count(has_bf16(group.device)) == group.world_size else "fp32"
        seed_generators(self.settings.seed, group.device)
        self.classifier = build_for_training(self.settings, self.data, precision)
        saved = decode_state(plan.checkpoint.payload) if plan.checkpoint else None
        trial = self.batches.train(self.first_step)[0]
        if self.data.streamed and trial.images.is_cpu:  # where a whole batch takes seconds, and tells no more
            trial = trial._replace(images=trial.images[:2], labels=trial.labels[:2])
        self.engine = make_engine(self.config, plan, saved, self.classifier, trial, self.batches, group)
        if self._reports and self.settings.compile:
            self.channel.tell("compiled")
        if saved and group.rank == 0:
            self.chosen.answers, self.chosen.weights = saved.answers, saved.best_weights
        self.captured = capture_steps(self.engine, self.batches, group, self.settings)

    def _set_up_saving(self, *, has_storage: bool) -> None:
        group, stage, interval = self.group, self.resolution.zero_stage, self.config.spec.checkpoint
        self.checkpointer = None
        if self._reports and has_storage:
            size = checkpoint_size(self.classifier.network, copies=2 if self.settings.keep_best else 1)
            self.checkpointer = Checkpointer(self.channel, self.settings, self.data.fingerprint, size)
        self.step_sync = StepSync(
            group.shared,
            rank=group.rank,
            every_steps=interval.every_steps if has_storage else 0,
            every_seconds=interval.every_seconds if has_storage else 0,
            most_steps=_MOST_STEPS_ON_GPU if group.device.type == "cuda" else MOST_STEPS,
        )
        ranks = f"{group.world_size} rank{'s' if group.world_size > 1 else ''}"
        shape = f"{ranks} of DDP" if stage is None else f"{ranks} of ZeRO {stage}"
        self.notes = Notes(self.channel.tell, shape, self.step_sync)
