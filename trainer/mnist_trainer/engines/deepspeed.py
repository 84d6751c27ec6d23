"""DeepSpeed with ZeRO 0 to 3. It needs no compiler: the optimizer, schedule and precision are ours."""

import math
import warnings
from contextlib import nullcontext

import deepspeed
import torch
from torch import Tensor

from mnist_api.failure import TrainingError
from mnist_api.model import Json
from mnist_api.reasons import Reason
from mnist_trainer.data.batches import Batch
from mnist_trainer.engines import zero_state
from mnist_trainer.engines.deepspeed_waits import time_collectives, without_timeouts
from mnist_trainer.engines.engine import OptimizerState, TrainingState, cpu_copy
from mnist_trainer.engines.layer_order import LayerOrder
from mnist_trainer.engines.loss_scale import LossScale
from mnist_trainer.engines.optimizer import rate_groups
from mnist_trainer.engines.stopwatch import Stopwatch
from mnist_trainer.models.classifier import Classifier, weighted_loss
from mnist_trainer.recipe.deepspeed_config import parse_deepspeed_config
from mnist_trainer.recipe.kinds import is_users
from mnist_trainer.recipe.resolve import Resolution
from mnist_trainer.recipe.settings import OptimizerSettings

_LARGEST_BUCKET = 25_000_000  # values; DeepSpeed's default would take 2 GB for the smallest model


class DeepSpeedEngine:
    def __init__(
        self,
        classifier: Classifier,
        resolution: Resolution,
        saved: OptimizerState,
        loss_scale: LossScale | None,
        stopwatch: Stopwatch,
        *,
        images: Tensor,
        shard_to: torch.device | None,
    ) -> None:
        """`images` are some that the model can be tried on. With `shard_to` both are still on the host."""
        self._classifier, self._settings = classifier, resolution.settings
        self._stage, self._loss_scale = resolution.zero_stage or 0, loss_scale
        self._world_size = world_size = torch.distributed.get_world_size()
        trainable = classifier.trainable()
        self._parameters = list(trainable.values())
        groups = rate_groups(trainable, self._settings.optimizer, classifier.head())
        self._factors = [factor for factor, _ in groups]
        parameter_groups = [{"params": list(group.values())} for _, group in groups]
        self._optimizer = _torch_optimizer(parameter_groups, self._settings.optimizer)
        self._layer_order: LayerOrder | None = None
        if self._stage and world_size > 1 and is_users(self._settings.model):
            self._layer_order = LayerOrder(classifier, self._stage, images, shard_to)
        classifier.sharded = self._stage == 3
        config = _config(resolution, world_size, values=sum(each.numel() for each in self._parameters))
        # DeepSpeed calls collectives by names that torch deprecates, which would be logged at every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        # On a CPU this op would be compiled at every start. Reading the table would first probe all ops.
        vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
        without_timeouts()
        if shard_to is not None:  # one parameter at a time, where DeepSpeed would move the whole model first
            deepspeed.zero.Init(module=classifier, config_dict_or_path=config, dtype=torch.float32)
            classifier.to(shard_to)
        self._engine, *_ = deepspeed.initialize(model=classifier, optimizer=self._optimizer, config=config)
        zero_state.restore(self._engine, self._stage, classifier.trainable(), self._settings.optimizer, saved)
        time_collectives(stopwatch)
        if loss_scale:
            for parameter in self._parameters:  # before ZeRO takes the gradient away to sum and clip it
                parameter.register_hook(lambda gradient: gradient * (world_size / loss_scale.scale))

    def train_step(self, batches: list[Batch], learning_rate: float) -> Tensor:
        losses = []
        for batch in batches:
            # Told, not counted, because an epoch's last batch may need fewer passes.
            self._engine.set_gradient_accumulation_boundary(batch is batches[-1])
            loss = weighted_loss(self.predict(batch.images), batch, self._settings.label_smoothing)
            # DeepSpeed averages over the ranks, and the weighted loss wants a sum. Under fp16 the hooks
            # see to that afterwards, so that gradients overflow no sooner than under DDP.
            factor = self._loss_scale.scale if self._loss_scale else self._world_size
            self._engine.backward(loss * factor, scale_wrt_gas=False)
            losses.append(loss.detach())
        for group, share in zip(self._optimizer.param_groups, self._factors, strict=True):
            group["lr"] = learning_rate * share
        total = torch.stack(losses).sum()
        applied = self._apply_gradients()
        if self._loss_scale:
            self._loss_scale.update(torch.full_like(total, not applied))
        elif not applied:
            raise TrainingError(
                Reason.NON_FINITE_LOSS, "the gradients are not finite: lower recipe.optimizer.learningRate"
            )
        return total

    def predict(self, images: Tensor) -> Tensor:
        with self._layer_order.checking() if self._layer_order else nullcontext():
            logits: Tensor = self._engine(images)
        return logits

    def export(self) -> TrainingState:
        return TrainingState(
            weights=zero_state.weights(self._stage, self._classifier.network),
            optimizer=zero_state.optimizer_state(
                self._optimizer, self._stage, self._classifier.trainable(), self._settings.optimizer
            ),
            loss_scale=cpu_copy(self._loss_scale.state) if self._loss_scale else None,
        )

    def _apply_gradients(self) -> bool:
        """False if they overflowed. ZeRO 1 to 3 then skip the step themselves, on every rank."""
        if self._stage == 0 and self._loss_scale:
            gradients = [each.grad for each in self._parameters if each.grad is not None]
            if not torch.nn.utils.get_total_norm(gradients).isfinite():
                self._engine.zero_grad()
                return False
        self._engine.step()
        return bool(self._engine.was_step_applied())


def _torch_optimizer(parameters: list[Json], settings: OptimizerSettings) -> torch.optim.Optimizer:
    shared: Json = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay, "fused": True}
    if settings.name == "sgd":
        return torch.optim.SGD(parameters, momentum=settings.momentum, nesterov=settings.nesterov, **shared)
    adam = torch.optim.AdamW if settings.decoupled else torch.optim.Adam
    return adam(parameters, betas=settings.betas, eps=settings.eps, **shared)


def _config(resolution: Resolution, world_size: int, *, values: int) -> Json:
    settings = resolution.settings
    users = parse_deepspeed_config(settings.deepspeed_config)
    bucket = min((values // 1024 + 2) * 1024, _LARGEST_BUCKET)
    micro_batch = math.ceil(settings.global_batch_size / (world_size * resolution.accumulation))
    return {
        **users.tuning,
        # DeepSpeed only counts with the micro batch. The batches, which may be uneven, are cut by us.
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": resolution.accumulation,
        "gradient_clipping": settings.optimizer.gradient_clipping,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice in every step
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            **users.zero_tuning,
            "stage": resolution.zero_stage,
        },
    }
