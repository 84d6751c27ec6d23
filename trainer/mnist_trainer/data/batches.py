"""A rank's batches. `Batches` cuts them from tensors, which are on the device if they fit."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnist_api.recipe import Augmentation
from mnist_trainer.data.dataset import DataSet, Split
from mnist_trainer.data.order import SampleOrder, share
from mnist_trainer.data.warps import Warps

_TEST_BATCH_ON_GPU, _TEST_BATCH_ON_CPU = 500, 256  # on a CPU the activations should stay in its cache
_TEST_BATCH_PIXELS = 1 << 21
_SHARE_OF_FREE_MEMORY = 0.25  # the rest is for the model and its activations


class Batch(NamedTuple):
    images: Tensor
    """uint8, of shape [N, channels, height, width]."""
    labels: Tensor
    weight: float
    """What each image's loss counts for. Over a step and all ranks, the images' weights add up to 1."""
    class_weights: Tensor | None = None
    """A further factor for the images of each class."""
    positions: Tensor | None = None
    """In scoring, the images' places in their split. On the host."""


def fits(data: DataSet, device: torch.device) -> bool:
    """If not, the images stay on the host, and each batch is sent when it is needed."""
    if device.type != "cuda":
        return True
    size = sum(int(np.prod(split.images.shape)) for split in data.splits.values())
    return size <= _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]


class Batches:
    def __init__(
        self,
        data: DataSet,
        order: SampleOrder,
        *,
        device: torch.device,
        rank: int,
        world_size: int,
        accumulation: int,
        test_batch_size: int | None = None,
        augmentation: Augmentation | None = None,
        balanced: bool = False,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        """`heartbeat` is called in long work without a batch."""
        self._data, self._order, self._device, self._heartbeat = data, order, device, heartbeat
        self._rank, self._world_size, self._accumulation = rank, world_size, accumulation
        channels, height, width = data.input_shape
        most = _TEST_BATCH_ON_CPU if device.type == "cpu" else _TEST_BATCH_ON_GPU
        fitting = _TEST_BATCH_PIXELS // (channels * height * width)
        self._test_batch_size = test_batch_size or max(1, min(most, fitting))
        self._augmentation = augmentation = augmentation or Augmentation()
        self._warps = None
        if augmentation.to_json().keys() - {"horizontalFlip", "randomCrop"}:
            self._warps = Warps(augmentation, seed=order.seed, height=height, width=width, device=device)
        self._class_weights = _balancing(data).to(device) if balanced else None
        self._epoch, self._shuffle, self._warp_weights = -1, torch.empty(0), torch.empty(0)
        self._ahead: dict[int, Future[tuple[Tensor, Tensor]]] = {}
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._home = torch.device("cpu")
        self._open()

    def train(self, step: int) -> list[Batch]:
        """This rank's forward passes in the step that follows `step` finished ones."""
        return [self.gather(indices, weight) for indices, weight in self.choose(step)]

    @property
    def is_resident(self) -> bool:
        """Whether `gather` needs nothing of the host."""
        return self._home == self._device and not self._data.streamed

    def size(self, step: int) -> int:
        """Over all ranks. The shapes and weights of a step's passes follow from it."""
        return len(self._order.batch(step))

    def times_left(self, step: int) -> int:
        """About how many steps from this one on have its size."""
        left = self._order.total_steps - step
        return left if self.size(step) == self.size(0) else self._order.epochs_begun(left)

    def choose(self, step: int) -> list[tuple[Tensor, float]]:
        """For each pass the indices of its images, and their weight."""
        self._enter_epoch(step)
        return [
            # A rank without images still has to take part in the exchange of gradients.
            (self._shuffle[part.start : part.stop], 1 / self.size(step)) if part else (self._shuffle[:2], 0)
            for part in self._passes(step)
        ]

    def gather(self, indices: Tensor, weight: float) -> Batch:
        images, labels = self._tensors["train"]
        return self._batch(images.index_select(0, indices), labels, indices, weight)

    def usual_sizes(self) -> set[int]:
        """Of this rank's passes, in all steps but an epoch's last."""
        return {max(2, len(part)) for part in self._passes(0)}

    def each_once(self, role: str) -> Iterator[Batch]:
        """This rank's images of a split to score, in as many batches on every rank. Fillers have weight 0."""
        images, labels = self._tensors[role]
        for part in self._parts_to_score(self._data.splits[role]):
            rows = slice(part.start, part.stop) if part else slice(0, 1)
            weight, positions = 1 / len(labels) if part else 0, torch.arange(rows.start, rows.stop)
            yield Batch(self._send(images[rows]), self._send(labels[rows]), weight, positions=positions)

    def _open(self) -> None:
        # Bytes, converted batch by batch: a quarter of the memory, and on the CPU shared by forked ranks.
        self._home = self._device if fits(self._data, self._device) else self._home
        self._tensors = {
            role: [torch.from_numpy(array).to(self._home) for array in (split.images, split.labels)]
            for role, split in self._data.splits.items()
        }

    def _parts_to_score(self, split: Split) -> list[range]:
        whole = range(len(split))
        count = -(-len(share(whole, 0, self._world_size)) // self._test_batch_size)
        return [share(share(whole, self._rank, self._world_size), index, count) for index in range(count)]

    def _passes(self, step: int) -> list[range]:
        return self._order.passes(
            step, rank=self._rank, world_size=self._world_size, accumulation=self._accumulation
        )

    def _enter_epoch(self, step: int) -> None:
        if (epoch := step // self._order.steps_per_epoch) == self._epoch:
            return
        drawn = self._ahead.pop(epoch, None)
        shuffle, warps = drawn.result() if drawn else self._draw(epoch)
        self._epoch, self._shuffle = epoch, shuffle.to(self._home)
        if self._warp_weights.shape == warps.shape:
            self._warp_weights.copy_(warps)  # in place, where a captured step looks for them
        else:
            self._warp_weights = warps.to(self._home)
        if self._warps and epoch + 1 < self._order.epochs:  # a GPU would stand idle while they are drawn
            pool = ThreadPoolExecutor(1)
            self._ahead = {epoch + 1: pool.submit(self._draw, epoch + 1)}
            pool.shutdown(wait=False)

    def _draw(self, epoch: int) -> tuple[Tensor, Tensor]:
        warps = self._warps.draw(epoch, self._order.images) if self._warps else torch.empty(0)
        return torch.from_numpy(self._order.shuffle(epoch)), warps

    def _batch(self, images: Tensor, all_labels: Tensor, indices: Tensor, weight: float) -> Batch:
        if len(indices) == 1:  # BatchNorm1d refuses that, and twice the image at half weight is the same
            images, indices, weight = images.repeat(2, 1, 1, 1), indices.repeat(2), weight / 2
        images, labels = self._send(images), self._send(all_labels.index_select(0, indices))
        if self._warps:
            images = self._warps.apply(images, self._send(self._warp_weights.index_select(0, indices)))
        return Batch(images, labels, weight, self._class_weights)

    def _send(self, tensor: Tensor) -> Tensor:
        if self._home == self._device:
            return tensor
        if self._copies is None:
            return tensor.to(self._device)
        # The host runs ahead of the device, so on a stream of its own this copy overlaps the last step.
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._copies):
            sent = tensor.pin_memory().to(self._device, non_blocking=True)
        computing.wait_stream(self._copies)
        sent.record_stream(computing)
        return sent


def _balancing(data: DataSet) -> Tensor:
    """Their mean over the training images is 1, so the learning rate keeps its meaning."""
    counts = np.bincount(data.train.labels, minlength=len(data.class_names))
    return torch.from_numpy(len(data.train) / np.count_nonzero(counts) / np.maximum(counts, 1)).float()
