"""From the launch to the end of the first step, with all of MNIST read and verified."""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.table import Row
from benchmarks.training.bench import Bench, alternate, run


def rows(bench: Bench) -> Iterator[Row]:
    def import_torch() -> float:
        _, began, ended = run(sys.executable, "-c", "import torch")
        return ended - began

    def first_step(processes: int) -> float:
        return bench.trainer("--max-steps", 3, processes=processes).first_step

    trainers = (partial(first_step, count) for count in bench.process_counts)
    bare, *starts = alternate(import_torch, *trainers, repeats=bench.repeats)
    for processes, seconds in zip(bench.process_counts, starts, strict=True):
        yield Row(
            what=f"Launch to first step, {processes} process{'es' * (processes > 1)}, "
            'against `python -c "import torch"`',
            value=seconds / bare,
            at_most=1,
            detail=f"{seconds:.2f} s against {bare:.2f} s",
        )
