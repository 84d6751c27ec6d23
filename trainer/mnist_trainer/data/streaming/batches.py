"""A rank's batches of pictures that are decoded as they are needed."""

import itertools
from collections.abc import Generator, Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from mnist_trainer.data.batches import Batch, Batches
from mnist_trainer.data.streaming.crops import Draw
from mnist_trainer.data.streaming.decoders import Decoded, Decoders, Request
from mnist_trainer.data.streaming.pictures import Pictures


class StreamedBatches(Batches):
    """Every split of its data holds Pictures."""

    _stream: Generator[Decoded] | None = None
    _last: tuple[int, list[Batch]] | None = None

    def train(self, step: int) -> list[Batch]:
        if self._last and self._last[0] == step:  # as after a rehearsal
            return self._last[1]
        if self._stream is None or not self._last or self._last[0] != step - 1:
            if self._stream:
                self._stream.close()
            self._stream = self._decoders.stream(self._requests(step))
        self._enter_epoch(step)
        labels, weight = torch.from_numpy(self._data.train.labels), 1 / self.size(step)
        batches = []
        for decoded in itertools.islice(self._stream, len(self._passes(step))):
            images, indices = self._or_filler(decoded)
            counts = len(decoded.positions) and decoded.request.draw
            batches.append(self._batch(images, labels, indices, weight if counts else 0))
        self._last = step, batches
        return batches

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._decoders.close()

    def _open(self) -> None:
        self._pictures = {role: cast(Pictures, split.images) for role, split in self._data.splits.items()}
        self._decoders = Decoders(
            list(self._pictures.values()),
            batch_size=-(-self._order.batch_size // self._world_size),
            pinned=self._device.type == "cuda",
            heartbeat=self._heartbeat,
        )

    def _requests(self, first_step: int) -> Iterator[Request]:
        order, limits, draw, shuffle = self._order, self._augmentation, None, np.empty(0, np.int64)
        for step in itertools.count(first_step):
            if draw is None or step % order.steps_per_epoch == 0:
                shuffle = order.shuffle(epoch := step // order.steps_per_epoch)
                area, flips = limits.random_crop or 1, bool(limits.horizontal_flip)
                draw = Draw(seed=order.seed, epoch=epoch, smallest_area=area, flips=flips)
            for part in self._passes(step):
                # A rank without images still has to take part in the exchange of gradients.
                positions = shuffle[part.start : part.stop] if part else shuffle[:2]
                yield Request(self._pictures["train"], positions, draw if part else None)

    def each_once(self, role: str) -> Iterator[Batch]:
        split = self._data.splits[role]
        parts, labels = self._parts_to_score(split), torch.from_numpy(split.labels)
        for decoded in self._decoders.stream(Request(self._pictures[role], np.array(each)) for each in parts):
            images, positions = self._or_filler(decoded)
            weight = 1 / len(split) if len(decoded.positions) else 0
            yield Batch(self._send(images), self._send(labels[positions]), weight, positions=positions)

    def _or_filler(self, decoded: Decoded) -> tuple[Tensor, Tensor]:
        if len(decoded.positions):
            return decoded.images, torch.from_numpy(decoded.positions)
        return torch.zeros((1, *self._data.input_shape), dtype=torch.uint8), torch.zeros(1, dtype=torch.int64)
