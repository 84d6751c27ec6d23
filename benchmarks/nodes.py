"""What a power loss and an absent API server cost on three nodes, with Kubernetes' own times."""

import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from benchmarks.cluster import first_step_of_next_attempt, remove
from benchmarks.table import REPEATS, Row
from tests.cluster.kube import Namespace, Run
from tests.cluster.node import dropped, frozen_api_server, leader, outage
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
    given_up: float
    had_leader: bool


def rows() -> Iterator[Row]:
    namespace = Namespace(f"bench-{secrets.token_hex(3)}")
    try:
        yield from _power_losses(namespace)
        yield Row(
            what="Restarts after a minute without the API server",
            value=_without_api_server(namespace.run("steady", _SPEC)),
            unit="",
            at_most=0,
            detail="a worker was also cut off, from the last 10 s until the status said so",
        )
    finally:
        namespace.close()


def _power_losses(namespace: Namespace) -> Iterator[Row]:
    repeats = [
        [_power_loss(namespace.run(f"run-{number}-{worker}", _SPEC), worker) for worker in (0, 1)]
        for number in range(REPEATS)
    ]
    for worker, (stepped, named, given_up, had_leader) in enumerate(np.transpose(repeats, (1, 2, 0))):
        yield Row.of_repeats(
            stepped,
            what=f"Power loss of worker {worker}'s node to the next step",
            unit="s",
            at_most=25,
            detail=f"status names the node after {np.median(named):.0f} s, and gives it up after "
            f"{np.median(given_up):.0f} s; the leading operator was on it in {had_leader.sum():.0f} of them",
        )


def _power_loss(run: Run, worker: int) -> _Loss:
    run.has_checkpoint()
    node = run.pods()[worker]["spec"]["nodeName"]
    had_leader = node == leader()["spec"]["nodeName"]
    lost = time.time()
    with outage("stop", node):
        stepped = first_step_of_next_attempt(run)
    named = next(seen for seen, status in run.history if f"node {node}" in status["message"])
    given_up = next(seen for seen, status in run.history if status["reason"] == "NodeLost")
    remove(run)
    return _Loss(stepped - lost, named - lost, given_up - lost, had_leader)


def _without_api_server(run: Run) -> int:
    """When it returns, a worker is silent and every Lease is old, as if all nodes were lost."""
    run.has_checkpoint()
    node = run.pods()[1]["spec"]["nodeName"]
    with ExitStack() as cut:
        with frozen_api_server():
            time.sleep(50)
            cut.enter_context(dropped("FORWARD", "-i", node))
            time.sleep(10)
        run.wait(lambda status: status["reason"] != "Training")
    time.sleep(25)  # until the operator trusts the Leases again
    step = run.status["progress"]["step"]
    status = run.wait(lambda status: status["reason"] == "Training" and status["progress"]["step"] > step)
    if failure := status.get("lastFailure"):
        print(failure["message"], file=sys.stderr)
    remove(run)
    return int(sum(status["restartsByCause"].values()))
