"""The sums that a run carries from start to start, besides its tensors."""

from dataclasses import dataclass
from typing import Any

_TEST_SCORES = ("test_loss", "accuracy", "macro_f1")
_VALIDATION_SCORES = ("validation_loss", "validation_accuracy", "validation_macro_f1")


@dataclass(kw_only=True)
class TrainCounters:
    """Stored in checkpoints. A new field needs a new STATE_FORMAT, which older trainers refuse."""

    step: int = 0
    train_seconds: float = 0
    epoch_loss: float = 0
    """Summed over the `epoch_samples` of the current epoch."""
    epoch_samples: int = 0
    row_loss: float = 0
    """Summed over the `row_samples` of the newest row of the history."""
    row_samples: int = 0
    evaluated_step: int = 0
    test_loss: float | None = None
    accuracy: float | None = None
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    macro_f1: float | None = None
    validation_macro_f1: float | None = None
    best: dict[str, Any] | None = None
    """Under keepBest, these same counters as they were after the best epoch."""

    def scores(self) -> dict[str, Any]:
        """Of the last evaluation, under the names that a row of the history and the result have too."""
        return {name: getattr(self, name) for name in _TEST_SCORES + _VALIDATION_SCORES}

    @property
    def train_loss(self) -> float:
        return self.epoch_loss / self.epoch_samples
