"""What the trainer adds to the arithmetic. On `fast`, whose short steps hide the least."""

from collections.abc import Iterator

import numpy as np

from benchmarks.table import Row
from benchmarks.training.bench import Bench
from benchmarks.training.turns import race
from mnist_api.spec import CheckpointPolicy
from mnist_trainer.recipe.defaults import model_defaults

_STEPS = 900
_SAVE_EVERY = 20


def rows(bench: Bench) -> Iterator[Row]:
    data, batch = bench.data(2), model_defaults("fast").global_batch_size  # so that they are of one epoch
    flags = "--model", "fast", "--max-steps", _STEPS, "--metrics-port", 0, "--dataset", data

    def step_seconds() -> list[float]:
        timelines = race(
            bench.their_entrant("bare_loop", "--steps", _STEPS, "--device", bench.device, "--data", data),
            bench.our_entrant(*flags),
            bench.our_entrant(*flags, "--checkpoint-every-steps", _SAVE_EVERY),
        )
        return [batch / each.images_per_second for each in timelines]

    bare, ours, saving = np.transpose([step_seconds() for _ in range(bench.repeats)])
    yield Row.of_repeats(
        ours / bare,
        what=f"Time of {_STEPS} steps of `fast` with metrics, watchdog and history, against a bare loop",
        at_most=1.02,
        detail=f"{1000 * np.median(ours):.2f} against {1000 * np.median(bare):.2f} ms a step",
    )
    # One checkpoint a minute would vanish in the noise, so many are timed.
    each, interval = (saving - ours) * _SAVE_EVERY, CheckpointPolicy().every_seconds
    yield Row.of_repeats(
        (100 * each / interval).round(3),
        what=f"Training time lost to a checkpoint every {interval} s",
        unit="%",
        at_most=1,
        detail=f"{1000 * np.median(each):.1f} ms each, from those steps with a save every {_SAVE_EVERY}",
    )
