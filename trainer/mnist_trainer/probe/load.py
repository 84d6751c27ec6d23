"""Data-parallel training that keeps computing and communicating apart, so that each can be timed.

An engine overlaps the two, and every rank's step then takes as long as the slowest one's.
"""

import time
from statistics import fmean

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

from mnist_api.recipe import DEFAULT_MODEL
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.batches import Batch
from mnist_trainer.data.dataset import DataSet
from mnist_trainer.data.order import share
from mnist_trainer.engines.collectives import copy_from_rank_0
from mnist_trainer.engines.optimizer import FusedOptimizer
from mnist_trainer.models.build import build_classifier, rehearse
from mnist_trainer.probe.hardware import Hardware
from mnist_trainer.recipe.defaults import model_defaults, optimizer_defaults
from mnist_trainer.training.checkpoints import weights_digest
from mnist_trainer.training.device import has_bf16, seed_generators

_WARM_UP_STEPS = 3
_LEAST_STEPS = _WARM_UP_STEPS + 5
_OPTIMIZER = optimizer_defaults("adamw")


class Load:
    def __init__(
        self, config: TrainerConfig, data: DataSet, hardware: Hardware, *, rank: int, batch_size: int
    ) -> None:
        self._data, self._hardware, self._device = data, hardware, hardware.device
        self._rank, self._world_size, self._batch_size = rank, config.world_size, batch_size
        recipe = config.spec.recipe
        settings = model_defaults(recipe.model or DEFAULT_MODEL).replace(model_args=recipe.model_args or {})
        precision = "bf16" if hardware.on_gpu and has_bf16(self._device) else "fp32"
        if recipe.precision and recipe.precision != "auto":
            precision = recipe.precision
        self._images = torch.from_numpy(data.train.images).to(self._device)
        self._labels = torch.from_numpy(data.train.labels).to(self._device)
        seed_generators(0, self._device)
        self._model = build_classifier(
            settings, input_shape=data.input_shape, classes=len(data.class_names), precision=precision
        )
        self._model.to(self._device)
        rehearse(self._model, self._batch(0))
        self._parameters = self._model.trainable()
        self._first_state: dict[str, Tensor] = {}
        self._pass_seconds: list[float] = []
        self.non_finite_step: int | None = None
        self.steps, self.accuracy = 0, 0.0

    @property
    def compute_seconds(self) -> float:
        return fmean(self._pass_seconds[_WARM_UP_STEPS:])

    def train(self, seconds: float) -> None:
        """Every rank must call it."""
        group = self._hardware.group(list(range(self._world_size)))
        with self._hardware.limited():
            copy_from_rank_0(self._model.state_dict().values(), group)
            size = sum(each.numel() for each in self._parameters.values())
            dist.all_reduce(torch.zeros(size, device=self._device), group=group)
        self._first_state = {name: each.clone() for name, each in self._model.state_dict().items()}
        optimizer = FusedOptimizer(self._parameters, _OPTIMIZER, {})
        optimizer.set_rate(_OPTIMIZER.learning_rate)
        times, begun, over = self._pass_seconds, time.perf_counter(), False
        while not over:
            batch = self._batch(len(times) * self._world_size + self._rank)
            self._hardware.synchronize()
            start = time.perf_counter()
            loss = self._pass(batch)
            self._hardware.synchronize()
            times.append(time.perf_counter() - start)

            gradients = self._gradients()
            # The wish to stop travels with the gradients, so that all ranks end at one step.
            wish = len(times) >= _LEAST_STEPS and time.perf_counter() - begun >= seconds
            flat = [each.reshape(-1) for each in gradients]
            message = torch.cat([*flat, loss.view(1), loss.new_tensor([wish])])
            if self.non_finite_step is None and not message.isfinite().all():
                self.non_finite_step = len(times)
            dist.all_reduce(message, group=group)
            *means, rest = message.div_(self._world_size).split([*(each.numel() for each in gradients), 2])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view(gradient.shape))
            optimizer.step()
            over = bool(rest[1])
        self.steps, self.accuracy = len(times), self._evaluate()

    @torch.no_grad()
    def _evaluate(self) -> float:
        """The accuracy, of which each rank scores a share."""
        test, correct = self._data.test, torch.zeros(1, dtype=torch.int64)
        own = share(range(len(test)), self._rank, self._world_size)
        self._model.eval()
        for start in own[:: self._batch_size]:
            rows = slice(start, min(start + self._batch_size, own.stop))
            logits = self._model(torch.from_numpy(np.asarray(test.images)[rows]).to(self._device)).cpu()
            correct += (logits.argmax(1) == torch.from_numpy(test.labels[rows])).sum()
        dist.all_reduce(correct)
        return correct.item() / len(test)

    def own_weights(self) -> str:
        """A digest of the parameters. Not of the buffers, which are each rank's own."""
        return _digest(self._parameters)

    def own_gradients(self) -> str | None:
        """Of the first weights and the first batch, which are the same everywhere. It undoes the training."""
        digests = set()
        for _ in range(2):
            self._model.load_state_dict(self._first_state)
            seed_generators(0, self._device)
            self._pass(self._batch(0))
            digests.add(_digest({str(at): each for at, each in enumerate(self._gradients())}))
        return digests.pop() if len(digests) == 1 else None

    def _batch(self, number: int) -> Batch:
        first = number * self._batch_size
        rows = torch.arange(first, first + self._batch_size, device=self._device) % len(self._labels)
        return Batch(self._images[rows], self._labels[rows], 1 / self._batch_size)

    def _pass(self, batch: Batch) -> Tensor:
        self._model.train().zero_grad()
        loss = cross_entropy(self._model(batch.images), batch.labels)
        loss.backward()
        return loss.detach()

    def _gradients(self) -> list[Tensor]:
        """Of every parameter, used or not, so that all ranks' messages have one size."""
        gradients = []
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients


def _digest(tensors: dict[str, Tensor]) -> str:
    return weights_digest({name: each.detach().cpu() for name, each in tensors.items()})
