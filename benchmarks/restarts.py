"""From a rank's kill to the next step, with spare processes and without."""

import os
import re
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.table import REPEATS, Row
from mnist_supervisor.ranks.spares import SWITCH_VARIABLE
from tests.local.processes import Trainer, Trainers, script

TITLE = "Restarts of a script"
_SCRIPT = Path(__file__).with_name("baselines") / "restarted_script.py"
_SECONDS_FOR_SNAPSHOT = 3


def rows() -> Iterator[Row]:
    for library in ("torchvision", "transformers"):
        warm, cold = _restarts(library, warm=True), _restarts(library, warm=False)
        yield Row.of_repeats(
            (each / median(cold) for each in warm),
            what=f"Kill to next step of a script that imports {library}, warm against cold",
            at_most=0.25,
            detail=f"{median(warm):.2f} s against {median(cold):.2f} s",
        )


def _restarts(library: str, *, warm: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        trainers = Trainers(Path(folder))
        try:
            spec = script(str(_SCRIPT), library, workers=2, recovery={"maxRestarts": REPEATS})
            trainer = trainers.local(spec, "--output", "out", **{SWITCH_VARIABLE: int(warm)})
            seconds = [_kill_to_step(trainer, number, warm=warm) for number in range(REPEATS)]
            assert trainer.log.count("starting warm") == (REPEATS if warm else 0), trainer.log
            return seconds
        finally:
            trainers.kill_all()


def _kill_to_step(trainer: Trainer, number: int, *, warm: bool) -> float:
    trainer.steps_in_round(number)
    time.sleep(_SECONDS_FOR_SNAPSHOT)
    if warm:
        trainer.has_spares_ready(2)
    killed = time.time()
    os.kill(trainer.ranks()[-1].pid, signal.SIGKILL)
    time.sleep(0.5)  # looking takes processor time too

    def next_step() -> re.Match[str] | None:
        rounds = trainer.log.split("restarting (")
        return re.search(r"a step ended at (\S+)\n", rounds[-1]) if len(rounds) > number + 1 else None

    return float(trainer.wait(next_step, "the next step")[1]) - killed
