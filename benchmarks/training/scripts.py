"""A user's script under mnist-train, against the same script under torchrun."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from benchmarks.table import Row
from benchmarks.training import timeline
from benchmarks.training.bench import ROOT, Bench
from benchmarks.training.turns import Entrant, race
from mnist_supervisor.ranks.command import HUGE_PAGES

_SCRIPT = (sys.executable, str(ROOT / "benchmarks/baselines/script.py"))
_FRAMEWORK_SCRIPT = str(ROOT / "benchmarks/baselines/framework_script.py")
_LAUNCHER = (sys.executable, "-m", "torch.distributed.run", "--master-port=29399")
_SECOND_LAUNCHER = (*_LAUNCHER[:-1], "--master-port=29398")
_TORCHRUN = (*_LAUNCHER, _SCRIPT[1])
_STEP_SECONDS, _BATCH = 0.005, 64
_STEPS_BETWEEN_SAVES = 300
_WIDTH_ON_GPU = 1024  # the GPU then waits for the host, so all that the host does shows
# Without the first, torchrun's store would wait for DNS to name the loopback address.
_VARIABLES = {"RES_OPTIONS": "attempts:0", "PYTHONSAFEPATH": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_VARIABLES |= {"OMP_NUM_THREADS": "1"}  # or Accelerate would choose a number, under torchrun alone


def _like_ours(*command: str) -> list[str]:
    """With the huge pages that mnist-train gives a script, so that only our own cost is left."""
    return ["env", *(f"{name}={value}" for name, value in HUGE_PAGES.items()), *command]


def _race(*commands: Sequence[str]) -> list[tuple[float, float]]:
    """For each, the seconds from its launch to its first step, and of a step."""
    entrants = (
        Entrant(
            command=[*command, f"--batch={_BATCH}"],
            ready="first step",
            read=timeline.of_baseline,
            variables=_VARIABLES,
            one_core=True,
        )
        for command in commands
    )
    return [(each.first_step, _BATCH / each.images_per_second) for each in race(*entrants)]


def _fit_width() -> str:
    """The flag with which a step under torchrun takes `_STEP_SECONDS` on this machine."""
    width = 640
    for _ in range(2):
        [(_, seconds)] = _race([*_TORCHRUN, f"--width={width}"])
        width = 16 * round(width * (_STEP_SECONDS / seconds) ** 0.5 / 16)
    return f"--width={width}"


def _ours(bench: Bench, *script: str, gpus: int = 0) -> list[str]:
    """It saves by steps, as the clock of snapshots would run on in the others' turns."""
    saving = "--checkpoint-every-seconds=0", f"--checkpoint-every-steps={_STEPS_BETWEEN_SAVES}"
    command, _ = bench.trainer_command(f"--gpus-per-worker={gpus}", *saving)
    return [*command, "--", *script]


def _step_rows(what: str, steps: np.ndarray, rivals: Iterable[np.ndarray], target: float) -> Iterator[Row]:
    titles = f"A step of {what}, against torchrun", "The same, if torchrun gets huge pages too"
    for theirs, title, most in zip(rivals, titles, (target, None), strict=False):
        detail = f"{1000 * np.median(steps):.2f} against {1000 * np.median(theirs):.2f} ms"
        yield Row.of_repeats(steps / theirs, what=title, at_most=most, detail=detail)


def under_frameworks(bench: Bench) -> Iterator[Row]:
    width = _fit_width()
    for name, title in (("trainer", "`Trainer`"), ("lightning", "Lightning")):
        words = _FRAMEWORK_SCRIPT, name, width
        races = [
            _race(
                [*_LAUNCHER, *words],
                _like_ours(*_SECOND_LAUNCHER, *words),
                _ours(bench, sys.executable, *words),
            )
            for _ in range(bench.brief_repeats)
        ]
        (_, their_steps), (_, tuned), (_, steps) = np.array(races).transpose(1, 2, 0)
        yield from _step_rows(f"a {title} script, with saves and checks", steps, (their_steps, tuned), 1.03)


def rows(bench: Bench) -> Iterator[Row]:
    def ours(*flags: str) -> list[str]:
        return _ours(bench, *_SCRIPT, *model, *flags, gpus=min(bench.gpus, 1))

    model = f"--device={bench.device}", f"--width={_WIDTH_ON_GPU}" if bench.gpus else _fit_width()
    rivals = [[*_TORCHRUN, *model]]
    if not bench.gpus:  # with GPUs a script gets no huge pages
        rivals.append(_like_ours(*_SECOND_LAUNCHER, _SCRIPT[1], *model))
    races = np.array([_race(*rivals, ours(), ours("--steps")) for _ in range(bench.brief_repeats)])
    by_contender = races.transpose(1, 2, 0)
    (their_starts, _), theirs, others = by_contender[0], by_contender[:-2, 1], by_contender[-2:]
    targets = {"an unchanged script": 1.02, "a script with `steps()`, `log()`, saves and checks": 1.03}
    for (what, target), (starts, steps) in zip(targets.items(), others, strict=True):
        yield from _step_rows(what, steps, theirs, target)
        yield Row.of_repeats(
            starts / their_starts,
            what=f"Launch to first step of {what}, against torchrun",
            at_most=1,
            detail=f"{np.median(starts):.2f} against {np.median(their_starts):.2f} s",
        )
