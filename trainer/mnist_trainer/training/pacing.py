"""Runs of steps, after each of which the ranks agree on how to go on. Only then does the host wait."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from mnist_api.spec import CheckpointPolicy
from mnist_runtime.state import SharedRankState
from mnist_runtime.sync import MOST_STEPS, Agreement, StepSync
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.training.group import Group
from mnist_trainer.training.recorder import MetricsRecorder

_MOST_STEPS_ON_GPU = 256  # every wait drains its queue, and 32 of its steps may take only milliseconds


class Pacing:
    def __init__(
        self,
        *,
        order: SampleOrder,
        policy: CheckpointPolicy | None,
        group: Group,
        shared: SharedRankState,
        recorder: MetricsRecorder,
    ) -> None:
        """Without a policy nothing is saved."""
        self._order, self._group, self._recorder = order, group, recorder
        self.step_sync = StepSync(
            shared,
            rank=group.rank,
            every_steps=policy.every_steps if policy else 0,
            every_seconds=policy.every_seconds if policy else 0,
            most_steps=_MOST_STEPS_ON_GPU if group.device.type == "cuda" else MOST_STEPS,
        )

    def next_steps(self) -> range:
        step, epoch = self._recorder.counters.step, self._order.steps_per_epoch
        return range(
            step, min(self.step_sync.plan(step), step - step % epoch + epoch, self._order.total_steps)
        )

    def sync(self, losses: list[Tensor]) -> Agreement:
        def total(wishes: list[float]) -> list[float]:
            # In float64, because the order of a sum depends on its place in the vector, and so on timing.
            own = torch.stack(losses).double()
            told = torch.tensor(wishes, dtype=torch.float64, device="cpu").to(own.device, non_blocking=True)
            return self._group.sum(torch.cat([told, own]))

        agreed = self.step_sync.sync(self._recorder.counters.step + len(losses), total)
        self._recorder.record_steps(agreed.sums, *self._group.stopwatch.read())
        return agreed

    def saving(self, *, snapshot: bool) -> AbstractContextManager[None]:
        return self.step_sync.saving(snapshot=snapshot)
