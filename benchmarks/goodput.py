"""A crash in every minute, for a recipe, a script with steps(), and that script under torchrun."""

import os
import random
import re
import secrets
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from benchmarks.cluster import apply_job, send_scripts
from benchmarks.table import REPEATS, Row
from tests.cluster.kube import Namespace, until
from tests.cluster.node import rank_process
from tests.cluster.recipes import CODE, SHARED, paced

TITLE = "A crash every minute"
_MINUTES = 5
_APART_SECONDS = 20  # so that no two contenders restart at once
_SETTINGS = {"workers": 2, "storage": SHARED, "checkpoint": {}, "recovery": {"maxRestarts": _MINUTES}}
_SCRIPT = {"command": ["python", "long_script.py", "--steps"], "code": {"configMapName": "script"}}
# With the store that it shares by default, restarted ranks find their forerunners' addresses and fail again.
_TORCHRUN = (
    "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 RES_OPTIONS=attempts:0 torchrun --standalone "
    "--local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=100 /script/long_script.py"
)


class _Repeat(NamedTuple):
    recipe: dict
    """Its status, as for the script."""
    script: dict
    script_by_log: float
    torchrun_by_log: float


def rows() -> Iterator[Row]:
    recipes, scripts, ours, theirs = zip(*map(_repeat, range(REPEATS)), strict=True)
    yield _by_status("A recipe, by its status", recipes)
    yield _by_status("A script with `steps()`, by its status", scripts)
    yield Row.of_repeats(ours, what="The same, by its log", unit="%", at_least=95)
    yield Row.of_repeats(
        theirs, what="That script under `torchrun --max-restarts`, saving every 60 s", unit="%"
    )


def _repeat(seed: int) -> _Repeat:
    namespace = Namespace(f"bench-{secrets.token_hex(3)}")
    try:
        send_scripts(namespace)
        namespace.kubectl("create", "configmap", "code", "--from-file", CODE / "models.py")
        recipe = namespace.run("recipe", paced(0.1, steps=10**5) | _SETTINGS)
        script = namespace.run("script", {"script": _SCRIPT} | _SETTINGS)
        apply_job(namespace, "torchrun", _TORCHRUN, 1)
        for run in (recipe, script):
            run.passes_step(1)
        until(lambda: _steps(namespace, "job/torchrun"), "first step", every=1)
        [job] = namespace.get("pods", "-l", "job-name=torchrun")["items"]
        began = time.time()
        _crash_each_minute([recipe.pods()[1], script.pods()[1], job], seed)
        ours = _kept(namespace, script.pods()[0]["metadata"]["name"], began)
        return _Repeat(recipe.status, script.status, ours, _kept(namespace, "job/torchrun", began))
    finally:
        namespace.close()


def _crash_each_minute(pods: list[dict], seed: int) -> None:
    """At a random moment of each, as a fixed one would always come just before or just after a save."""
    chance, began = random.Random(seed), time.time()
    moments = [60 * minute + chance.uniform(0, 60 - _APART_SECONDS) for minute in range(_MINUTES)]
    offsets = [index * _APART_SECONDS / len(pods) for index in range(len(pods))]
    for moment in moments:
        for offset, pod in zip(offsets, pods, strict=True):
            time.sleep(max(0, began + moment + offset - time.time()))
            os.kill(rank_process(pod), signal.SIGKILL)
    time.sleep(max(0, began + 60 * _MINUTES - time.time()))


def _steps(namespace: Namespace, source: str) -> list[tuple[int, float]]:
    log = namespace.kubectl("logs", source, check=False).stdout
    return [(int(step), float(end)) for step, end in re.findall(r"step (\d+) ended at (\d+\.\d+)", log)]


def _kept(namespace: Namespace, source: str, began: float) -> float:
    """The steps that it got further, at the usual time of a step, as a percentage of the time taken."""
    steps = [each for each in _steps(namespace, source) if each[1] >= began]
    usual = median(later[1] - earlier[1] for earlier, later in pairwise(steps))
    return 100 * (steps[-1][0] - steps[0][0]) * usual / (steps[-1][1] - steps[0][1])


def _by_status(what: str, statuses: Sequence[dict]) -> Row:
    lost = sum((Counter(status["timeSpent"]["lostSeconds"]) for status in statuses), Counter())
    return Row.of_repeats(
        (100 * status["goodput"] for status in statuses),
        what=what,
        unit="%",
        at_least=95,
        detail=f"in all {sum(status['restartsInPlace'] for status in statuses)} restarts in place, "
        + ", ".join(f"{seconds:.1f} s to {cause}" for cause, seconds in lost.items()),
    )
