"""What a power loss costs on three nodes, with Kubernetes' own time to notice it."""

import secrets
import time
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import numpy as np

from benchmarks.cluster import first_step_of_next_attempt, remove
from benchmarks.table import REPEATS, Row
from tests.cluster.kube import Namespace, Run, get
from tests.cluster.node import leader, outage
from tests.cluster.recipes import APART, SHARED

TITLE = "On three nodes"
_SPEC = {
    "workers": 2,
    "recipe": {"model": "lenet", "precision": "fp32", "epochs": 1000},
    "storage": SHARED,
    "checkpoint": {"everySteps": 20},
    "podTemplate": APART,
}


class _Loss(NamedTuple):
    """In seconds from the power loss."""

    stepped: float
    named: float
    not_ready: float
    had_leader: bool


def rows() -> Iterator[Row]:
    namespace = Namespace(f"bench-{secrets.token_hex(3)}")
    try:
        repeats = [
            [_power_loss(namespace.run(f"run-{number}-{worker}", _SPEC), worker) for worker in (0, 1)]
            for number in range(REPEATS)
        ]
    finally:
        namespace.close()
    for worker, (stepped, named, not_ready, had_leader) in enumerate(np.transpose(repeats, (1, 2, 0))):
        yield Row.of_repeats(
            stepped,
            what=f"Power loss of worker {worker}'s node to the next step",
            unit="s",
            at_most=75,
            detail=f"status names the node after {np.median(named):.0f} s, and it is not ready after "
            f"{np.median(not_ready):.0f} s; the leading operator was on it in {had_leader.sum():.0f} of them",
        )


def _power_loss(run: Run, worker: int) -> _Loss:
    run.has_checkpoint()
    node = run.pods()[worker]["spec"]["nodeName"]
    had_leader = node == leader()["spec"]["nodeName"]
    lost = time.time()
    with outage("stop", node):
        stepped = first_step_of_next_attempt(run)
        ready = next(each for each in get("node", node)["status"]["conditions"] if each["type"] == "Ready")
    named = next(seen for seen, status in run.history if f"node {node}" in status["message"])
    noticed = datetime.fromisoformat(ready["lastTransitionTime"]).timestamp()
    remove(run)
    return _Loss(stepped - lost, named - lost, noticed - lost, had_leader)
