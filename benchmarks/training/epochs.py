"""The same model, batch and recipe on both sides, for one epoch over a fifth of MNIST."""

from collections.abc import Iterator
from statistics import mean, median

import numpy as np

from benchmarks.table import Row
from benchmarks.training.bench import Bench
from benchmarks.training.timeline import Timeline
from benchmarks.training.turns import race
from tests.programs import free_ports

_SHARE = 0.2
_TARGETS: dict[str, dict[str, float]] = {
    "lenet": {"fp32": 2.5, "auto": 3},
    "convnet": {"fp32": 2, "auto": 3},
    "cnn": {"fp32": 1.3, "auto": 2.2},
}


def against_tutorial(bench: Bench) -> Iterator[Row]:
    data = bench.data(_SHARE)
    # The targets of `auto` are for bf16. Without it, `auto` is `fp32` over again.
    precisions = ("fp32", "auto") if bench.has_bf16() else ("fp32",)
    for model, targets in _TARGETS.items():
        theirs: list[Timeline] = []
        ours: dict[str, list[Timeline]] = {precision: [] for precision in precisions}
        for seed in range(1, bench.repeats + 1):
            recipe = "--model", model, "--epochs", 1, "--seed", seed
            tutorial = bench.their_entrant(
                "tutorial", *recipe, "--data", data, "--device", bench.device, share=2
            )
            entrants = (bench.our_entrant(*recipe, "--dataset", data, "--precision", each) for each in ours)
            for runs, timeline in zip((theirs, *ours.values()), race(tutorial, *entrants), strict=True):
                runs.append(timeline)
        their_seconds = median(run.working_seconds for run in theirs)
        for precision, runs in ours.items():
            yield Row.of_repeats(
                (
                    other.working_seconds / run.working_seconds
                    for run, other in zip(runs, theirs, strict=True)
                ),
                what=f"`{model}`, `{precision}`: an epoch with evaluation on a fifth of MNIST, "
                "against the tutorial",
                at_least=targets[precision],
                detail=f"{median(run.working_seconds for run in runs):.2f} s against {their_seconds:.2f} s",
            )
        yield _same_accuracy(model, ours, theirs)


def _same_accuracy(model: str, ours: dict[str, list[Timeline]], theirs: list[Timeline]) -> Row:
    scores = [100 * run.accuracy for run in theirs]
    means = {precision: 100 * mean(run.accuracy for run in runs) for precision, runs in ours.items()}
    return Row(
        what=f"`{model}`: the gap in mean accuracy after that, against the spread of the tutorial's seeds",
        value=round(max(abs(each - mean(scores)) for each in means.values()), 2),
        unit="points",
        at_most=round(max(scores) - min(scores), 2),
        detail=", ".join(f"{each:.1f}% in `{precision}`" for precision, each in means.items())
        + f" against {min(scores):.1f} to {max(scores):.1f}%",
    )


def under_deepspeed(bench: Bench) -> Iterator[Row]:
    data = bench.data(_SHARE)

    flags = "--model", "convnet", "--epochs", 1, "--dataset", data, "--engine", "deepspeed", "--zero-stage", 0

    def rates() -> list[float]:
        (port,) = free_ports("127.0.0.1", 1)
        launcher = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        # torch's store would ask DNS for the name of the loopback address.
        launcher |= {"DS_ACCELERATOR": bench.device, "RES_OPTIONS": "attempts:0"}
        tutorial = bench.their_entrant("tutorial_deepspeed", "--data", data, share=2, **launcher)
        return [each.images_per_second for each in race(bench.our_entrant(*flags), tutorial)]

    ours, theirs = np.transpose([rates() for _ in range(bench.repeats)])
    yield Row.of_repeats(
        ours / theirs,
        what="`convnet`, `fp32`, under DeepSpeed: that epoch's steps, against a DeepSpeed tutorial",
        at_least=1.5,
        detail=f"{median(ours):,.0f} against {median(theirs):,.0f} images/s",
    )
