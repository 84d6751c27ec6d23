"""What the trainer adds to the arithmetic. On `fast`, whose short steps hide the least."""

from collections.abc import Iterator

from benchmarks.table import Row
from benchmarks.training.bench import Bench, alternate
from mnist_api.spec import CheckpointPolicy
from mnist_trainer.recipe.defaults import model_defaults

_STEPS = 400
_SAVE_EVERY = 20


def rows(bench: Bench) -> Iterator[Row]:
    flags = "--model", "fast", "--max-steps", _STEPS, "--metrics-port", 0
    bare_flags = "--steps", _STEPS, "--device", bench.device, "--data", bench.data()
    batch = model_defaults("fast").global_batch_size
    bare, ours, saving = alternate(
        lambda: batch / bench.baseline("bare_loop", *bare_flags).images_per_second,
        lambda: batch / bench.trainer(*flags).images_per_second,
        lambda: batch / bench.trainer(*flags, "--checkpoint-every-steps", _SAVE_EVERY).images_per_second,
        repeats=bench.brief_repeats,
    )
    yield Row(
        what=f"Time of {_STEPS} steps of `fast` with metrics, watchdog and history, against a bare loop",
        value=ours / bare,
        at_most=1.05,
        detail=f"{1000 * ours:.2f} against {1000 * bare:.2f} ms a step",
    )
    # One checkpoint a minute would vanish in the noise, so many are timed.
    each, interval = (saving - ours) * _SAVE_EVERY, CheckpointPolicy().every_seconds
    yield Row(
        what=f"Training time lost to a checkpoint every {interval} s",
        value=round(100 * each / interval, 3),
        unit="%",
        at_most=1,
        detail=f"{1000 * each:.1f} ms each, from those steps with a checkpoint every {_SAVE_EVERY}",
    )
