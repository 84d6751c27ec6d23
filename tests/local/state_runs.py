"""Trains the scripts of `scripts/state`, undisturbed and with faults, in forks that share one import."""

import importlib
import json
import os
import shutil
from pathlib import Path

from tests.soak.forked import start_forked
from tests.soak.project import Fault, Project

SCRIPTS = Path(__file__).parent / "scripts/state"
_SAVING = ("--set", "checkpoint.everySteps=5")
# Of 24 steps: in the second epoch, and from there in the third.
_FAULTS = [Fault("stop", rank=0, nth=9), Fault("kill", rank=0, nth=9)]


def train(folder, script, ranks, later_ranks=None):
    """`script` is a file's name, or `file:function`. With `later_ranks` it is stopped once, and resized."""
    file, _, function = script.partition(":")
    if "deepspeed" in function:
        os.environ["DS_ACCELERATOR"] = "cpu"
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # ZeRO would, in every rank
    sizes = iter([ranks, ranks, later_ranks or ranks])

    def start(words, *where):
        return start_forked(["--workers", str(next(sizes)), *words], *where)

    source = (SCRIPTS / file).read_text() + (f"\n{function}()\n" if function else "")
    project = Project(folder, source, start)
    shutil.copy(SCRIPTS / "toy.py", project.script.parent)
    project.train("calm")
    result = project.train("disturbed", *_SAVING, faults=_FAULTS[:1] if later_ranks else _FAULTS)
    runs = {name: _outcomes(project.folder / name) for name in ("calm", "disturbed")}
    return runs | {"result": result, "log": project.log("disturbed")}


def _outcomes(run):
    return [json.loads(each.read_text()) for each in sorted(run.glob("work/outcome-*.json"))]
