"""Scripts of frameworks restart warm, as real commands, and end with the undisturbed weights."""

import re
import shutil
import sys
from pathlib import Path

from mnist_supervisor.ranks.spares import SWITCH_VARIABLE, WARM_LINE
from tests.local.processes import TRAIN, Trainers
from tests.soak.campaign import CODE
from tests.soak.frameworks import SCRIPTS
from tests.soak.project import VARIABLES

_BIN = Path(sys.executable).parent
_LAUNCHERS = {
    "trainer": [_BIN / "torchrun", "--nproc-per-node=2"],
    "accelerate": [_BIN / "accelerate", "launch", "--num_processes=2"],
    "zero-2": [_BIN / "deepspeed", "--no_local_rank"],
}
_NAMES = ("trainer", "lora", "lightning", "accelerate", "fabric", "zero-2")
_BATCH_SECONDS = 0.5


def _train(folder, name, kills):
    """Returns the weights, and how each restart began."""
    trainers = Trainers(shutil.copytree(CODE / "frameworks", folder))
    (file, *more), flags = SCRIPTS[name], ["--workers", 2, "--output", "run", "--max-restarts", kills]
    command = [*_LAUNCHERS.get(name, [sys.executable]), file, _BATCH_SECONDS, *more]
    variables = VARIABLES | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1", SWITCH_VARIABLE: "1"}
    try:
        trainer = trainers.start([*TRAIN, *flags, "--", *command], **variables)
        for number in range(kills):
            trainer.steps_in_round(number)
            trainer.has_spares_ready(2)
            trainer.ranks()[number % 2].kill()
        (folder / "hurry").touch()
        trainer.completes()
    finally:
        trainers.kill_all()
    assert "starts cold" not in trainer.log, trainer.log
    weights = [(folder / f"weights-{rank}.txt").read_text() for rank in range(2)]
    return weights, re.findall(
        r"^(?:starting warm|starting cold|rank \d imports).*", trainer.log, re.MULTILINE
    )


def soak(folder, kills, *, names=()):
    for name in names or _NAMES:
        calm, _ = _train(folder / f"{name}-calm", name, 0)
        weights, starts = _train(folder / name, name, kills)
        print(f"{name}: {'; '.join(starts)}", flush=True)
        assert weights == calm, f"{name} ends with other weights"
        # DeepSpeed patches torch as it starts, so its last import waits for the script.
        assert [each for each in starts if "imports deepspeed.runtime." not in each] == [WARM_LINE] * kills
    return f"each script was killed {kills} times, and ended with the undisturbed weights"
