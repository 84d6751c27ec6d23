"""Records finished steps: counters for the result, rows for the history, and figures for the metrics."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from mnist_store import HistoryRow
from mnist_trainer.data.order import SampleOrder, share
from mnist_trainer.recipe.schedules import learning_rate
from mnist_trainer.recipe.settings import Settings
from mnist_trainer.training.checkpoints import DivergedError
from mnist_trainer.training.counters import TrainCounters
from mnist_trainer.training.evaluation import Evaluation
from mnist_trainer.training.group import Group

log = logging.getLogger(__name__)
_EVERY_STEP_UP_TO = 20_000
_ROWS_OF_A_LONG_RUN = 5_000
_RECENT_STEPS = 50


class MetricsRecorder:
    def __init__(
        self,
        counters: TrainCounters,
        *,
        order: SampleOrder,
        settings: Settings,
        group: Group,
        send_history: Callable[[list[HistoryRow]], None] | None,
        log_interval: int | None = None,
    ) -> None:
        self._log_interval = log_interval if group.rank == 0 else None
        self.counters = counters
        self._order, self._settings, self._group = order, settings, group
        self._shared = shared = group.shared
        self._send_history = send_history
        self._rows: list[HistoryRow] = []
        total = order.total_steps
        self._row_steps = 1 if total <= _EVERY_STEP_UP_TO else math.ceil(total / _ROWS_OF_A_LONG_RUN)
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_STEPS)
        shared.step, shared.epoch = counters.step, max(1, order.epochs_begun(counters.step))
        if counters.accuracy is not None:
            shared.test_loss, shared.accuracy = counters.test_loss, counters.accuracy
        shared.total_epochs, shared.total_steps = order.epochs_begun(total), total

    def rate(self, step: int) -> float:
        return learning_rate(self._settings.optimizer, step=step, total_steps=self._order.total_steps)

    def record_steps(self, losses: list[float], seconds: list[float], waited: float, read: float) -> None:
        shared, ended = self._shared, time.time() - sum(seconds)
        try:
            for loss, duration in zip(losses, seconds, strict=True):
                ended += duration
                self._record_step(loss, duration, ended)
        finally:  # the curve shows how it came to a loss that is not finite
            self._send_rows()
        shared.compute_seconds += sum(seconds) - waited - read
        shared.wait_seconds += waited
        shared.data_seconds += read
        if self.counters.step >= shared.suspect_step:
            shared.suspect_step = 0
        shared.mark_step_time(ended)
        loss, images = map(sum, zip(*self._recent, strict=True))
        shared.epoch = self._order.epochs_begun(self.counters.step)
        shared.learning_rate = self.rate(self.counters.step - 1)
        shared.loss = loss / images

    def record_evaluation(self, test: Evaluation, validation: Evaluation | None = None) -> None:
        counters, shared = self.counters, self._shared
        test_loss, accuracy, counters.macro_f1, _ = test
        if validation:
            counters.validation_loss, counters.validation_accuracy, counters.validation_macro_f1, _ = (
                validation
            )
        if not math.isfinite(test_loss):
            raise DivergedError(counters.step, f"the test loss is {test_loss}")
        if not math.isfinite(counters.validation_loss or 0):
            raise DivergedError(counters.step, f"the validation loss is {counters.validation_loss}")
        counters.evaluated_step, counters.test_loss, counters.accuracy = counters.step, test_loss, accuracy
        shared.test_loss, shared.accuracy = test_loss, accuracy
        self._write_row(time.time())
        self._send_rows()
        if self._group.rank == 0:
            validated = validation and f", validation accuracy {validation.accuracy:.2%}"
            log.info(
                f"epoch {shared.epoch}/{shared.total_epochs} done at step {counters.step}: "
                f"train loss {counters.train_loss:.4f}, test loss {test_loss:.4f}, accuracy {accuracy:.2%}"
                + (validated or "")
            )

    def _record_step(self, loss: float, seconds: float, ended: float) -> None:
        counters, order = self.counters, self._order
        if not math.isfinite(loss):
            raise DivergedError(counters.step + 1, f"the loss is {loss}")
        batch = order.batch(counters.step)
        if batch.start == 0:
            counters.epoch_loss, counters.epoch_samples = 0, 0
        if self._ends_row(counters.step):
            counters.row_loss, counters.row_samples = 0, 0
        counters.step += 1
        counters.train_seconds += seconds
        counters.epoch_loss += loss * len(batch)
        counters.epoch_samples += len(batch)
        counters.row_loss += loss * len(batch)
        counters.row_samples += len(batch)
        if self._ends_row(counters.step):
            self._write_row(ended)
        if self._log_interval and counters.step % self._log_interval == 0:
            epoch = f"epoch {order.epochs_begun(counters.step)}/{self._shared.total_epochs}"
            log.info(f"{epoch}, step {counters.step}/{order.total_steps}: batch loss {loss:.6f}")
        self._shared.samples += len(share(batch, self._group.rank, self._group.world_size))
        self._shared.count_duration(seconds)
        self._recent.append((loss * len(batch), len(batch)))

    def _ends_row(self, step: int) -> bool:
        return step % self._order.steps_per_epoch % self._row_steps == 0 or step == self._order.total_steps

    def _write_row(self, when: float) -> None:
        if self._send_history is None:
            return
        counters, evaluated = self.counters, self.counters.evaluated_step == self.counters.step
        row = HistoryRow(
            step=counters.step,
            epoch=self._order.epochs_begun(counters.step),
            samples_seen=self._order.samples_seen(counters.step),
            time=when,
            loss=counters.row_loss / counters.row_samples,
            learning_rate=self.rate(counters.step - 1),
            **(counters.scores() if evaluated else {}),
        )
        self._rows.append(row)

    def _send_rows(self) -> None:
        if self._send_history and self._rows:
            self._send_history(self._rows)
            self._rows = []
