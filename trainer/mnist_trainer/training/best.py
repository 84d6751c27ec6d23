"""Which epoch the result is of: the last, or under keepBest the best on the validation split."""

from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from mnist_trainer.data.order import SampleOrder
from mnist_trainer.recipe.settings import Settings
from mnist_trainer.training.counters import TrainCounters


class ChosenEpoch:
    """Every rank decides alike, from the counters. Only rank 0's weights are used."""

    def __init__(self, settings: Settings, order: SampleOrder, counters: TrainCounters) -> None:
        self._settings, self._order, self._counters = settings, order, counters
        self.answers: Tensor | None = None
        self.weights: dict[str, Any] | None = None
        """None unless under keepBest."""

    @property
    def counters(self) -> TrainCounters:
        """As they were after that epoch."""
        return TrainCounters(**self._counters.best) if self._counters.best else self._counters

    @property
    def number(self) -> int:
        return self._order.epochs_begun(self.counters.evaluated_step)

    def consider(self, answers: Tensor) -> bool:
        """The epoch that has just been evaluated. True if its weights are to be kept."""
        now, best = self._counters, self._counters.best and self.counters
        if best and _merit(now) <= _merit(best):
            return False
        self.answers = answers
        if self._settings.keep_best:
            now.best = asdict(replace(now, best=None))
        return bool(self._settings.keep_best)

    @property
    def out_of_patience(self) -> bool:
        stopping = self._settings.early_stopping
        newest = self._order.epochs_begun(self._counters.evaluated_step)
        return stopping is not None and newest - self.number >= stopping.patience


def _merit(counters: TrainCounters) -> tuple[float, float]:
    assert counters.validation_accuracy is not None
    assert counters.validation_loss is not None
    return counters.validation_accuracy, -counters.validation_loss
