"""Fine-tuning against random weights and a plain timm loop. It needs real photos, and Hugging Face's hub."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.table import REPEATS, Row, print_table
from benchmarks.training.bench import ROOT
from mnist_trainer.recipe.defaults import fine_tuning_defaults

_MODEL = "timm/resnet18.a1_in1k"


def _python(*words: object) -> str:
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def _ours(folder: Path, *flags: object) -> float:
    with tempfile.TemporaryDirectory(prefix="mnist-bench-") as output:
        _python("mnist_trainer", "--dataset", folder, "--model", _MODEL, "--output", output, *flags)
        return float(json.loads(Path(output, "result.json").read_text())["accuracy"])


def _plain(folder: Path, epochs: int, seed: int) -> float:
    return float(_python("benchmarks.baselines.timm_loop", folder, _MODEL, epochs, seed).split()[-1])


def rows(folder: Path) -> Iterator[Row]:
    epochs = fine_tuning_defaults(_MODEL, photos=True).epochs
    alike = ("--epochs", epochs, "--global-batch-size", 32, "--schedule", "onecycle")
    seeds = range(1, REPEATS + 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // (3 * REPEATS))))
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # nothing here is timed
        runs = (
            [pool.submit(_ours, folder, "--seed", seed, "--pretrained") for seed in seeds],
            [pool.submit(_ours, folder, "--seed", seed, *alike) for seed in seeds],
            [pool.submit(_plain, folder, epochs, seed) for seed in seeds],
        )
    tuned, fresh, plain = (100 * np.array([run.result() for run in each]) for each in runs)
    for what, other, least in (("random weights", fresh, 10), ("a plain timm loop", plain, -1)):
        yield Row.of_repeats(
            (tuned - other).round(2),
            what=f"`--pretrained` over {what}",
            unit="points",
            at_least=least,
            detail=f"{np.median(tuned):.1f}% against {np.median(other):.1f}%, in {epochs} epochs",
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pictures.accuracy", description=__doc__)
    parser.add_argument("folder", type=Path, help="with train/CLASS/ and test/CLASS/")
    print_table("Fine-tuning", rows(parser.parse_args().folder.absolute()))


if __name__ == "__main__":
    main()
