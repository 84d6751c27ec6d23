"""Which images a step trains on. It follows from the seed and the step, so there is no sampler state."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def share(whole: range, part: int, parts: int) -> range:
    """One of `parts` runs of nearly equal length. The first is never the shorter."""
    size, extra = divmod(len(whole), parts)
    start = part * size + min(part, extra)
    return whole[start : start + size + (part < extra)]


@dataclass(frozen=True, kw_only=True)
class SampleOrder:
    """A `step` here is a count of finished steps, which is also the index of the next one."""

    images: int
    batch_size: int
    epochs: int
    max_steps: int | None
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.images // self.batch_size)

    @property
    def total_steps(self) -> int:
        steps = self.epochs * self.steps_per_epoch
        return min(steps, self.max_steps or steps)

    def epochs_begun(self, step: int) -> int:
        return -(-step // self.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step > 0 and (step % self.steps_per_epoch == 0 or step == self.total_steps)

    def samples_seen(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self.images + steps * self.batch_size

    def shuffle(self, epoch: int) -> NDArray[np.int64]:
        # NumPy promises that RandomState never changes its stream, so a run outlives an upgrade.
        return np.random.RandomState([self.seed, epoch]).permutation(self.images).astype(np.int64)

    def batch(self, step: int) -> range:
        """Positions in the epoch's shuffle."""
        start = step % self.steps_per_epoch * self.batch_size
        return range(start, min(start + self.batch_size, self.images))

    def passes(self, step: int, *, rank: int, world_size: int, accumulation: int) -> list[range]:
        """A rank's share of the batch, in as many parts on every rank, of which some may be empty."""
        batch = self.batch(step)
        count = min(accumulation, len(share(batch, 0, world_size)))
        return [share(share(batch, rank, world_size), index, count) for index in range(count)]
