"""Two processes against one, with one thread and the same batch each."""

from collections.abc import Iterator

import numpy as np

from benchmarks.table import Row
from benchmarks.training.bench import Bench
from benchmarks.training.turns import Entrant, race
from mnist_trainer.recipe.defaults import model_defaults

_TARGET, _STEPS = 1.65, 300


def rows(bench: Bench) -> Iterator[Row]:
    if 2 not in bench.process_counts:
        return
    for model in ("lenet", "fast"):
        races = (race(_entrant(bench, model, 1), _entrant(bench, model, 2)) for _ in range(bench.repeats))
        one, two = np.transpose([[each.images_per_second for each in timelines] for timelines in races])
        yield Row.of_repeats(
            two / one,
            what=f"`{model}`: two processes of one thread against one, over {_STEPS} steps",
            at_least=_TARGET,
            detail=f"{np.median(two):,.0f} against {np.median(one):,.0f} images/s",
        )


def _entrant(bench: Bench, model: str, processes: int) -> Entrant:
    batch = model_defaults(model).global_batch_size * processes
    flags = "--model", model, "--max-steps", _STEPS, "--global-batch-size", batch
    # Twice MNIST, so that no evaluation comes between the steps.
    return bench.our_entrant(*flags, "--dataset", bench.data(2), processes=processes, OMP_NUM_THREADS="1")
