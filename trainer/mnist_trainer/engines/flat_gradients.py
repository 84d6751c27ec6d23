"""Sums all gradients over the ranks in one exchange, after the backward pass.

DDP would send a small model's in one bucket too, so nothing is lost by not overlapping. This has no hooks and
no state, so a CUDA graph can hold it, and a model may skip layers or run them twice.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mnist_trainer.engines import shared_memory
from mnist_trainer.engines.stopwatch import Stopwatch

MOST_BYTES = 25 << 20  # one bucket of DDP's


class AllReduce:
    """`inputs` take this rank's values in turn, and `add_up` puts all ranks' sum of one into `total`."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.total = torch.zeros(size, device=device)
        self.inputs: Sequence[Tensor] = (self.total,)

    def add_up(self, turn: int) -> None:
        dist.all_reduce(self.total)


def fits_one_exchange(parameters: Sequence[Tensor]) -> bool:
    is_fp32 = all(each.dtype == torch.float32 for each in parameters)
    return is_fp32 and sum(each.nbytes for each in parameters) <= MOST_BYTES


class FlatGradients:
    def __init__(self, parameters: list[Tensor], stopwatch: Stopwatch, *, share_memory: bool) -> None:
        self._parameters, self._stopwatch, self._turn = parameters, stopwatch, 0
        # After the gradients comes a count for each parameter, of the ranks that have none for it.
        self._size = sum(each.numel() for each in parameters)
        size, device = self._size + len(parameters), parameters[0].device
        shared = shared_memory.connect(size) if share_memory and device.type == "cpu" else None
        self._exchange = shared or AllReduce(size, device)
        self._inputs = [(self._views(each), each[self._size :]) for each in self._exchange.inputs]
        self._totals = self._views(self._exchange.total)

    @torch.no_grad()
    def add_up(self) -> None:
        """Not an average, because the loss is already weighted."""
        self._turn = (self._turn + 1) % len(self._inputs)
        (views, absences), gradients = self._inputs[self._turn], [each.grad for each in self._parameters]
        missing = [index for index, each in enumerate(gradients) if each is None]
        absences.zero_()
        for index in missing:
            gradients[index] = views[index].zero_()
            absences[index] = 1
        torch._foreach_copy_(views, gradients)  # type: ignore[arg-type]
        with self._stopwatch.waiting():
            self._exchange.add_up(self._turn)
            # Only a rank that lacks a gradient has to wait and see whether all do.
            absent = self._exchange.total[self._size :].tolist() if missing else []
        for parameter, total in zip(self._parameters, self._totals, strict=True):
            parameter.grad = total
        for index in missing:
            if absent[index] == dist.get_world_size():  # the optimizer leaves it alone, as in one process
                self._parameters[index].grad = None

    def _views(self, flat: Tensor) -> list[Tensor]:
        """With the parameters' strides, as fused optimizers walk memory blindly."""
        parts = flat[: self._size].split([each.numel() for each in self._parameters])
        layouts = (torch.empty_like(each, device="meta") for each in self._parameters)
        return [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, layouts, strict=True)]
