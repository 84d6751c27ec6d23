"""Data-parallel training that keeps computing and communicating apart, so that each can be timed.

An engine overlaps the two, and every rank's step then takes as long as the slowest one's.
"""

import math
import time
from statistics import fmean

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

from mnist_api.recipe import DEFAULT_MODEL
from mnist_api.result import Result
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
from mnist_trainer.training.device import device_name, has_bf16, seed_generators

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
        self._settings = model_defaults(recipe.model or DEFAULT_MODEL).replace(
            model_args=recipe.model_args or {}
        )
        self._precision = "bf16" if hardware.on_gpu and has_bf16(self._device) else "fp32"
        if recipe.precision and recipe.precision != "auto":
            self._precision = recipe.precision
        self._images = torch.from_numpy(data.train.images).to(self._device)
        self._labels = torch.from_numpy(data.train.labels).to(self._device)
        seed_generators(0, self._device)
        self._model = build_classifier(
            self._settings,
            input_shape=data.input_shape,
            classes=len(data.class_names),
            precision=self._precision,
        )
        self._model.to(self._device)
        rehearse(self._model, self._batch(0))
        self._parameters = self._model.trainable()
        self._first_state: dict[str, Tensor] = {}
        self._pass_seconds: list[float] = []
        self.non_finite_step: int | None = None

    @property
    def compute_seconds(self) -> float:
        return fmean(self._pass_seconds[_WARM_UP_STEPS:])

    def train(self, seconds: float) -> Result:
        """Every rank must call it."""
        group = self._hardware.group(list(range(self._world_size)))
        with self._hardware.limited():
            copy_from_rank_0(self._model.state_dict().values(), group)
            size = sum(each.numel() for each in self._parameters.values())
            dist.all_reduce(torch.zeros(size, device=self._device), group=group)
        self._first_state = {name: each.clone() for name, each in self._model.state_dict().items()}
        optimizer = FusedOptimizer(self._parameters, _OPTIMIZER, {})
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
            message = torch.cat(
                [*(each.reshape(-1) for each in gradients), loss.view(1), loss.new_tensor([wish])]
            )
            if self.non_finite_step is None and not message.isfinite().all():
                self.non_finite_step = len(times)
            dist.all_reduce(message, group=group)
            *means, rest = message.div_(self._world_size).split([*(each.numel() for each in gradients), 2])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view(gradient.shape))
            optimizer.step(_OPTIMIZER.learning_rate)
            mean_loss, over = rest[0].item(), bool(rest[1])
        return self._result(len(times), time.perf_counter() - begun, mean_loss)

    @torch.no_grad()
    def _result(self, steps: int, seconds: float, loss: float) -> Result:
        """What the operator wants of any run."""
        test, sums = self._data.test, torch.zeros(2, dtype=torch.float64)
        own = share(range(len(test)), self._rank, self._world_size)
        self._model.eval()
        for start in own[:: self._batch_size]:
            rows = slice(start, min(start + self._batch_size, own.stop))
            logits = self._model(torch.from_numpy(np.asarray(test.images)[rows]).to(self._device)).cpu()
            labels = torch.from_numpy(test.labels[rows])
            sums += torch.stack(
                [cross_entropy(logits, labels, reduction="sum"), (logits.argmax(1) == labels).sum()]
            )
        dist.all_reduce(sums)
        test_loss, accuracy = (sums / len(test)).tolist()
        samples = steps * self._batch_size * self._world_size
        return Result(
            model=self._settings.model,
            engine="probe",
            precision=self._precision,
            device=self._device.type,
            device_name=device_name(self._device),
            world_size=self._world_size,
            epochs=math.ceil(samples / len(self._labels)),
            steps=steps,
            samples_seen=samples,
            resumed_from_step=0,
            # JSON has no NaN, and the readings that name its source must still get through.
            train_loss=loss if math.isfinite(loss) else -1,
            test_loss=test_loss if math.isfinite(test_loss) else -1,
            accuracy=accuracy,
            train_seconds=seconds,
            samples_per_second=samples / seconds,
            weights_sha256=_digest(self._parameters),  # not the buffers, which are each rank's own
        )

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
