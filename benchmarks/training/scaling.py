"""Two processes against one, with one thread and the same batch each."""

from collections.abc import Iterator
from functools import partial

from benchmarks.table import Row
from benchmarks.training.bench import Bench, alternate
from mnist_trainer.recipe.defaults import model_defaults

_TARGETS = {"lenet": 1.5, "fast": 1.3}
_STEPS = 200


def rows(bench: Bench) -> Iterator[Row]:
    if 2 not in bench.process_counts:
        return
    for model, target in _TARGETS.items():
        contenders = (partial(_images_per_second, bench, model, count) for count in (1, 2))
        one, two = alternate(*contenders, repeats=bench.brief_repeats)
        yield Row(
            what=f"`{model}`: two processes of one thread against one, over {_STEPS} steps",
            value=two / one,
            at_least=target,
            detail=f"{two:,.0f} against {one:,.0f} images/s",
        )


def _images_per_second(bench: Bench, model: str, processes: int) -> float:
    batch = model_defaults(model).global_batch_size * processes
    flags = "--model", model, "--max-steps", _STEPS, "--global-batch-size", batch
    return bench.trainer(*flags, processes=processes, OMP_NUM_THREADS="1").images_per_second
