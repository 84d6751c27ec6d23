"""From the launch to the end of the first step, with all of MNIST read and verified."""

import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.table import Row
from benchmarks.training.bench import Bench, run


def rows(bench: Bench) -> Iterator[Row]:
    def import_torch() -> float:
        _, began, ended = run(sys.executable, "-c", "import torch")
        return ended - began

    def first_step(processes: int) -> float:
        return bench.trainer("--max-steps", 3, processes=processes).first_step

    rounds = [[import_torch(), *map(first_step, bench.process_counts)] for _ in range(bench.brief_repeats)]
    bare, *starts = np.transpose(rounds)
    for processes, seconds in zip(bench.process_counts, starts, strict=True):
        yield Row.of_repeats(
            seconds / bare,
            what=f"Launch to first step, {processes} process{'es' * (processes > 1)}, "
            'against `python -c "import torch"`',
            at_most=1,
            detail=f"{np.median(seconds):.2f} s against {np.median(bare):.2f} s",
        )
