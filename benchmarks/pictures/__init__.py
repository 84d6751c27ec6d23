"""Streaming 50,000 JPEGs at 224 pixels. Linux only, as it reads /proc."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.pictures.made_up import write_jpegs
from benchmarks.table import REPEATS, Row
from benchmarks.training.bench import ROOT, run

TITLE = "Pictures"
_PICTURES, _STEPS = 50_000, 12


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="mnist-bench-") as scratch:
        folder = Path(scratch, "pictures")
        size = write_jpegs(folder, _PICTURES)
        seconds, peaks = zip(
            *(_train(folder, Path(scratch, f"run-{n}")) for n in range(REPEATS)), strict=True
        )
        yield Row.of_repeats(
            seconds,
            what=f"Launch to the end of the first step of ResNet-18, on {_PICTURES:,} JPEGs",
            unit="s",
            at_most=15,
            detail=f"{size / 1e9:.1f} GB of files",
        )
        yield Row.of_repeats(
            (round(max(each.values())) for each in peaks),
            what=f"Peak private memory of the largest process, over {_STEPS} steps",
            unit="MB",
            at_most=1500,
            detail="the highest of each kind: "
            + ", ".join(
                f"{name} {max(each.get(name, 0) for each in peaks):.0f}" for name in sorted(peaks[0])
            ),
        )
        output, _, _ = run(sys.executable, "-m", "benchmarks.pictures.input_path", folder, REPEATS)
        ours, theirs = np.array(output.split()[-2 * REPEATS :], float).reshape(REPEATS, 2).T
        yield Row.of_repeats(
            ours / theirs,
            what="Images a second of the input path over an epoch, against `ImageFolder`",
            at_least=2,
            detail=f"{np.median(ours):.0f} against {np.median(theirs):.0f}",
        )


def _train(folder: Path, output: Path) -> tuple[float, dict[str, float]]:
    """The seconds to the first step, and the peak of each kind of process in MB."""
    import safetensors.torch
    import timm

    weights = output.with_name("weights.safetensors")  # so that no download is timed
    safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), weights)
    flags = ("--dataset", folder, "--model", "timm/resnet18.a1_in1k", "--pretrained", weights)
    command = [
        sys.executable,
        "-m",
        "mnist_trainer",
        *map(str, flags),
        f"--output={output}",
        "--log-interval=1",
        "--checkpoint-every-steps=5",
    ]
    log, peaks, first = output.with_name("log"), dict[str, float](), None
    with (
        log.open("w") as stream,
        subprocess.Popen(command, cwd=ROOT, stdout=stream, stderr=stream) as trainer,
    ):
        began, top = time.monotonic(), psutil.Process(trainer.pid)
        while (steps := log.read_text().count("batch loss")) < _STEPS:
            if trainer.poll() is not None:
                raise RuntimeError(f"{' '.join(command)} failed:\n{log.read_text()}")
            first = first or (time.monotonic() - began if steps else None)
            for process in (top, *top.children(recursive=True)) if first else ():  # looking slows them
                with contextlib.suppress(psutil.Error):
                    name, private = process.name(), process.memory_full_info().uss / 1e6
                    peaks[name] = max(peaks.get(name, 0), private)
            time.sleep(0.1)
        trainer.send_signal(signal.SIGINT)
    assert first
    return first, peaks
