"""A user's large model: ResNet-18 at 224 pixels, on made-up images that are in memory on both sides."""

from collections.abc import Iterator

import numpy as np

from benchmarks.table import Row
from benchmarks.training.bench import Bench
from benchmarks.training.turns import race

_BATCH = 32


def rows(bench: Bench) -> Iterator[Row]:
    steps, file = 60 if bench.gpus else 6, bench.folder / "pictures.npz"
    images = np.random.default_rng(0).integers(256, size=(steps * _BATCH, 224, 224, 3), dtype=np.uint8)
    labels = np.arange(len(images)) % 10
    np.savez(file, x_train=images, y_train=labels, x_test=images[:10], y_test=labels[:10])
    flags = "--model=torchvision.models:resnet18", f"--dataset={file}", f"--global-batch-size={_BATCH}"

    def step_seconds() -> list[float]:
        theirs = bench.their_entrant("with_lightning", file, _BATCH, steps - 1, bench.device)
        return [
            _BATCH / each.images_per_second for each in race(bench.our_entrant(*flags, "--epochs=1"), theirs)
        ]

    ours, theirs = np.transpose([step_seconds() for _ in range(bench.repeats)])
    yield Row.of_repeats(
        theirs / ours,
        what="Steps a second of ResNet-18 at 224 pixels, against Lightning with its defaults",
        at_least=1.3,
        detail=f"{np.median(ours):.3g} s a step against {np.median(theirs):.3g} s",
    )
