"""Data parallelism: one flat exchange for a small model, and DistributedDataParallel for a large one."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from mnist_api.failure import invalid_config
from mnist_trainer.data.batches import Batch
from mnist_trainer.engines.collectives import copy_from_rank_0, same_on_all_ranks
from mnist_trainer.engines.engine import OptimizerState, TrainingState, cpu_copies, cpu_copy
from mnist_trainer.engines.flat_gradients import FlatGradients, fits_one_exchange
from mnist_trainer.engines.loss_scale import LossScale
from mnist_trainer.engines.optimizer import FusedOptimizer
from mnist_trainer.engines.stopwatch import Stopwatch
from mnist_trainer.models.classifier import Classifier, weighted_loss
from mnist_trainer.models.own_state import without_trace
from mnist_trainer.recipe.kinds import is_users
from mnist_trainer.recipe.settings import Settings

_BUCKET_MEGABYTES = 25  # DDP's own for all but the first


class DdpEngine:
    def __init__(
        self,
        classifier: Classifier,
        settings: Settings,
        saved: OptimizerState,
        loss_scale: LossScale | None,
        stopwatch: Stopwatch,
    ) -> None:
        self.classifier, self._settings = classifier, settings
        self._loss_scale, self.stopwatch = loss_scale, stopwatch
        trainable = classifier.trainable()
        self._parameters = list(trainable.values())
        self.optimizer = FusedOptimizer(trainable, settings.optimizer, saved, classifier.head())
        self._ddp: DistributedDataParallel | None = None
        self._flat: FlatGradients | None = None

    @property
    def has_hooks(self) -> bool:
        return self._ddp is not None

    @property
    def tensors(self) -> list[Tensor]:
        """All that a step changes in place, but for the model's buffers."""
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        return [*self._parameters, *moments, *([self._loss_scale.state] if self._loss_scale else [])]

    def distribute(self, batch: Batch, *, all_parameters_used: bool, share_memory: bool = False) -> None:
        """With `share_memory` all ranks are on this machine, and die together."""
        with self.stopwatch.waiting():
            self._require_one_model(batch.images.device)
        if not fits_one_exchange(self._parameters):
            self._wrap(batch, all_parameters_used=all_parameters_used)
            return
        with self.stopwatch.waiting():
            copy_from_rank_0(self.classifier.parameters())  # a factory may not have used our seed
            self._flat = FlatGradients(self._parameters, self.stopwatch, share_memory=share_memory)

    def _require_one_model(self, device: torch.device) -> None:
        layers = [(each.shape, each.stride(), each.requires_grad) for each in self.classifier.parameters()]
        if not same_on_all_ranks(repr(layers), device):
            raise invalid_config(
                "the model is not the same on every rank: make its factory give the same layers each time"
            )

    def _wrap(self, batch: Batch, *, all_parameters_used: bool) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        # Each rank trains with buffers of its own. Rank 0's are shared before each evaluation.
        buffers_stay: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        may_skip = is_users(self._settings.model)  # layers at random, which no rehearsal would show
        self._ddp = DistributedDataParallel(
            self.classifier,
            # Unless told a size, DDP sends a small bucket early, which on a CPU competes with backward.
            bucket_cap_mb=_BUCKET_MEGABYTES if batch.images.is_cpu else None,
            gradient_as_bucket_view=True,
            find_unused_parameters=not self.classifier.reenters and (may_skip or not all_parameters_used),
            **buffers_stay,
        )
        self._ddp.register_comm_hook(None, self._sum_bucket)
        # DDP reorders its buckets after its first pass, and with them its sums. Were that pass a real
        # step, a resumed run would round differently from an undisturbed one.
        with without_trace(self.classifier):
            self._backward(batch, last=True)

    def train_step(self, batches: list[Batch], learning_rate: float) -> Tensor:
        self.optimizer.set_rate(learning_rate)
        return self.step(batches)

    def step(self, batches: list[Batch]) -> Tensor:
        """It takes nothing from the host and never waits for the device, so it can be captured."""
        loss = self._backward(batches[0], last=len(batches) == 1)
        for batch in batches[1:]:
            loss = loss + self._backward(batch, last=batch is batches[-1])
        if self._flat:
            self._flat.add_up()
        overflow = None
        if self._loss_scale:
            gradients = [each.grad for each in self._parameters if each.grad is not None]
            overflow = self._loss_scale.unscale(gradients)
            self._loss_scale.update(overflow)
        if limit := self._settings.optimizer.gradient_clipping:
            nn.utils.clip_grad_norm_(self._parameters, limit)
        self.optimizer.step(skip=overflow)
        for parameter in self._parameters:
            parameter.grad = None
        return loss

    def predict(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(images)
        return logits

    def export(self) -> TrainingState:
        return TrainingState(
            weights=cpu_copies(self.classifier.network.state_dict()),
            optimizer={name: cpu_copies(state) for name, state in self.optimizer.state.items()},
            loss_scale=cpu_copy(self._loss_scale.state) if self._loss_scale else None,
        )

    def _backward(self, batch: Batch, *, last: bool) -> Tensor:
        with self._ddp.no_sync() if self._ddp and not last else nullcontext():
            logits = (self._ddp or self.classifier)(batch.images)
            loss = weighted_loss(logits, batch, self._settings.label_smoothing)
            (loss * self._loss_scale.scale if self._loss_scale else loss).backward()
        self.stopwatch.end_wait()
        return loss.detach()

    def _sum_bucket(self, state: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        """A sum where DDP would average, because the loss is already weighted."""
        if bucket.is_last():  # from here to the end of backward, this rank has nothing left to compute
            self.stopwatch.begin_wait()
        work: Any = dist.all_reduce(bucket.buffer(), async_op=True)
        summed: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return summed
