"""Whole runs on all of MNIST: how soon `fast` has 99%, how surely, and how far it gets with augmentation."""

import operator
from collections.abc import Iterator
from functools import cache
from statistics import mean, median

from benchmarks.table import Row
from benchmarks.training.bench import ROOT, Bench
from benchmarks.training.plot import draw
from benchmarks.training.timeline import Timeline

GOAL = 0.99
SEEDS = range(1, 11)
_MOST_EPOCHS = 20


@cache
def _fast(bench: Bench, seed: int, processes: int) -> Timeline:
    return bench.trainer("--model", "fast", "--seed", seed, processes=processes)


def against_tutorial(bench: Bench) -> Iterator[Row]:
    # Three runs of the baseline, with seeds of their own, and ours before, between and after them.
    flags = "--data", bench.data(), "--device", bench.device, "--epochs", _MOST_EPOCHS, "--until", GOAL
    ours, baselines = [_fast(bench, SEEDS[0], 1)], []
    for number in range(3):
        baselines.append(bench.baseline("tutorial", "--model", "lenet", "--seed", number + 1, *flags))
        ours += [_fast(bench, seed, 1) for seed in SEEDS[1 + 3 * number : 4 + 3 * number]]
    if (worst := min(run.accuracy for run in baselines)) < GOAL:
        raise RuntimeError(f"a baseline has only {worst:.2%} after {_MOST_EPOCHS} epochs")

    times = [run.exit if run.accuracy >= GOAL else float("inf") for run in ours]
    yield Row.of_repeats(
        (run.exit / median(times) for run in baselines),
        what="Launch to exit with 99%, one process: `fast` against the tutorial's `lenet`",
        at_least=50,
        detail=f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f} s in {len(ours)} seeds) against "
        + ", ".join(f"{run.exit:.0f} s ({len(run.scores)} epochs)" for run in baselines),
    )
    curves = {f"fast, {len(ours)} seeds": ours, "the tutorial's lenet, 3 seeds": baselines}
    plot = ROOT / f"runs/accuracy-{bench.device}.svg"
    plot.parent.mkdir(exist_ok=True)
    plot.write_text(draw(curves, goal=GOAL))


def on_gpu(bench: Bench) -> Iterator[Row]:
    if not bench.gpus:
        return
    flags = "--model", "lenet", "--epochs", 1, "--data", bench.data(0.2), "--device", bench.device
    runs = [
        (
            bench.trainer("--model", "fast", "--seed", seed),
            bench.trainer("--model", "fast", "--seed", seed, MNIST_CUDA_GRAPH="0"),
            bench.baseline("tutorial", *flags),
        )
        for seed in SEEDS[: bench.repeats]
    ]
    ours, eager, tutorial = zip(*runs, strict=True)
    for rival, theirs, least in (
        ("the tutorial's `lenet`", tutorial, 20),
        ("itself without a CUDA graph", eager, None),
    ):
        rates = [[run.images_per_second for run in each] for each in (ours, theirs)]
        yield Row.of_repeats(
            map(operator.truediv, *rates),
            what=f"Images a second of `fast`, against {rival}",
            at_least=least,
            detail=f"{median(rates[0]):,.0f} against {median(rates[1]):,.0f}",
        )
    yield Row.of_repeats(
        (run.working_seconds if run.accuracy >= GOAL else float("inf") for run in ours),
        what="First step of `fast` to 99%, with the evaluation",
        unit="s",
        at_most=0.25,
        detail=f"{median(run.exit for run in ours):.1f} s from launch to exit",
    )


def on_every_seed(bench: Bench) -> Iterator[Row]:
    for processes in bench.process_counts:
        runs = [_fast(bench, seed, processes) for seed in SEEDS]
        yield Row(
            what=f"Lowest accuracy of `fast` in {len(runs)} seeds, "
            f"{processes} process{'es' * (processes > 1)}",
            value=round(100 * min(run.accuracy for run in runs), 2),
            unit="%",
            at_least=100 * GOAL,
            detail=f"mean {mean(run.accuracy for run in runs):.2%}, "
            f"highest {max(run.accuracy for run in runs):.2%}",
        )


def with_augmentation(bench: Bench) -> Iterator[Row]:
    # A seed that misses the example's minAccuracy still counts.
    flags = "-f", ROOT / "examples/accurate.yaml", "--min-accuracy", 0
    runs = [bench.trainer(*flags, "--seed", seed) for seed in SEEDS[:5]]
    yield Row(
        what=f"Mean accuracy of `examples/accurate.yaml` in {len(runs)} seeds",
        value=round(100 * mean(run.accuracy for run in runs), 3),
        unit="%",
        at_least=99.7,
        detail=f"{', '.join(f'{run.accuracy:.2%}' for run in runs)}; "
        f"{median(run.exit for run in runs):.0f} s each",
    )
