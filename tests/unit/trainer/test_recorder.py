from types import SimpleNamespace

import pytest

from mnist_runtime.state import SharedRankState
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.recipe.defaults import model_defaults
from mnist_trainer.training.counters import TrainCounters
from mnist_trainer.training.recorder import MetricsRecorder


def history(steps, *, restart_at):
    """Of 100 steps whose loss is their number, in epochs of 25."""
    order, counters, rows = (
        SampleOrder(images=50, batch_size=2, epochs=10**5, max_steps=steps, seed=0),
        TrainCounters(),
        [],
    )
    for part in (range(1, restart_at), range(restart_at, 101)):
        recorder = MetricsRecorder(
            counters,
            order=order,
            settings=model_defaults("lenet"),
            group=SimpleNamespace(rank=0, world_size=1, shared=SharedRankState.blank()),
            send_history=rows.extend,
        )
        recorder.record_steps(list(part), [0.01] * len(part), 0, 0)
    assert counters.train_loss == pytest.approx(88)
    return [(row.step, row.loss) for row in rows]


def test_short_run_records_every_step():
    assert history(20_000, restart_at=14) == [(step, step) for step in range(1, 101)]


def test_long_run_records_means_that_a_restart_does_not_split():
    assert history(50_000, restart_at=14)[:4] == [(10, 5.5), (20, 15.5), (25, 23), (35, 30.5)]
