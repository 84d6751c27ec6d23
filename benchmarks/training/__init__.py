"""The trainer on one machine. `python -m benchmarks.training PART…` runs single parts."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.table import Row
from benchmarks.training import epochs, memory, overhead, resnet, scaling, scripts, start, to_accuracy
from benchmarks.training.bench import Bench

TITLE = "Training"
PARTS = {
    "to-accuracy": to_accuracy.against_tutorial,
    "gpu": to_accuracy.on_gpu,
    "seeds": to_accuracy.on_every_seed,
    "epoch": epochs.against_tutorial,
    "deepspeed": epochs.under_deepspeed,
    "overhead": overhead.rows,
    "scaling": scaling.rows,
    "resnet": resnet.rows,
    "start": start.rows,
    "scripts": scripts.rows,
    "frameworks": scripts.under_frameworks,
    "memory": memory.rows,
    "accurate": to_accuracy.with_augmentation,
}
USUAL = tuple(part for part in PARTS if part != "accurate")  # which takes as long as all the others


def rows(parts: Iterable[str] = USUAL, *, gpus: int = 0, repeats: int | None = None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="mnist-bench-") as folder:
        bench = Bench(Path(folder), gpus=gpus, repeats=repeats)
        for part in parts:
            yield from PARTS[part](bench)
