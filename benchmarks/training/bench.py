"""Runs the trainer and the baselines as the fresh processes that a user would start."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.training import timeline
from benchmarks.training.timeline import Timeline
from benchmarks.training.turns import Entrant
from mnist_trainer.data.idx import FILES, IdxFile
from mnist_trainer.data.mnist import load_mnist

ROOT = Path(__file__).parents[2]
_REPEATS = 5
_BRIEF_REPEATS = 7  # for what lasts about a second, which one slow spell of the machine can cover whole
_LIMIT_SECONDS = 1800


class Bench:
    def __init__(self, folder: Path, *, gpus: int, repeats: int | None = None) -> None:
        self.folder, self.gpus = folder, gpus
        self.repeats, self.brief_repeats = repeats or _REPEATS, repeats or _BRIEF_REPEATS
        self.device = "cuda" if gpus else "cpu"
        self.process_counts = (1,) if gpus == 1 else (1, 2)
        self._numbers = itertools.count()
        given = os.environ.get("MNIST_DATA_DIR")
        self._mnist = load_mnist(Path(given) if given else None)

    def has_bf16(self) -> bool:
        """Asked of another process, so that this one holds no GPU."""
        script = (
            "import torch; from mnist_trainer.training.device import has_bf16; "
            f"print(has_bf16(torch.device({self.device!r})))"
        )
        output, _, _ = run(sys.executable, "-c", script)
        return output.split()[-1] == "True"

    def data(self, times: float = 1) -> Path:
        """MNIST as plain IDX files, with each split cut or repeated to `times` its size."""
        folder, mnist = self.folder / f"mnist-{times}", self._mnist
        if not folder.exists():
            folder.mkdir()
            arrays = [
                each
                for split in (mnist.train, mnist.test)
                for each in (split.images[:, 0], split.labels.astype(np.uint8))
            ]
            for file, array in zip(FILES, arrays, strict=True):
                resized = np.resize(array, (round(len(array) * times), *array.shape[1:]))
                (folder / file.name).write_bytes(IdxFile(file.name, resized.shape, "").encode(resized))
        return folder

    def trainer_command(self, *flags: object, processes: int = 1) -> tuple[list[str], Path]:
        """And the folder that it writes."""
        output = self.folder / f"run-{next(self._numbers)}"
        shape = ("--workers", 1, "--gpus-per-worker", processes) if self.gpus else ("--workers", processes)
        words = (sys.executable, "-m", "mnist_trainer", "--output", output, *shape, *flags)
        return list(map(str, words)), output

    def trainer(self, *flags: object, processes: int = 1, **variables: str) -> Timeline:
        command, output = self.trainer_command(*flags, processes=processes)
        _, began, ended = run(*command, **variables)
        return timeline.of_trainer(output, lambda moment: min(moment, ended) - began)

    def baseline(self, name: str, *flags: object, **variables: str) -> Timeline:
        output, began, ended = run(sys.executable, "-m", f"benchmarks.baselines.{name}", *flags, **variables)
        return timeline.of_baseline(output, lambda moment: min(moment, ended) - began)

    def our_entrant(self, *flags: object, processes: int = 1, **variables: str) -> Entrant:
        """Without snapshots, which go by a clock that runs on in the others' turns."""
        command, output = self.trainer_command(*flags, "--checkpoint-every-seconds=0", processes=processes)
        return Entrant(
            command=command,
            ready="the run's folder is",
            read=lambda _, clock: timeline.of_trainer(output, clock),
            variables=variables,
        )

    def their_entrant(self, name: str, *flags: object, share: float = 1, **variables: str) -> Entrant:
        command = sys.executable, "-m", f"benchmarks.baselines.{name}", *map(str, flags)
        return Entrant(
            command=command, ready="first step", read=timeline.of_baseline, variables=variables, share=share
        )


def run(*command: object, **variables: str) -> tuple[str, float, float]:
    """Its output, and when it began and ended."""
    words, began = list(map(str, command)), time.time()
    done = subprocess.run(
        words, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=_LIMIT_SECONDS
    )
    ended = time.time()
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
    return done.stdout, began, ended
