"""Nodes lose power, are cut off, or only drop out of the control plane's sight.

An outage takes half a minute, so several runs go through each, and each test reads one run's story.
"""

from datetime import datetime
from types import SimpleNamespace

import pytest

from mnist_store import newest_checkpoint, read_history, read_result
from tests.cluster.conftest import fresh_namespace, s3_storage
from tests.cluster.kube import get, ungate, until
from tests.cluster.node import NODES, dropped, leader, outage, switch, without_the_leader
from tests.cluster.recipes import APART, GATED, SHARED, STEPS, brief, paced, slow_at_first

pytestmark = pytest.mark.alone


def place(run, *nodes, attempt=0):
    """Each worker on its node, or wherever it fits if that is None."""
    for pod, node in zip(run.all_pods(len(nodes), attempt), nodes, strict=True):
        ungate(pod, node)


def start(namespace, name, *nodes, **fields):
    """A run that may not crash, with a worker on each of these nodes. Its next attempt waits for `go_on`."""
    ordinary = {"storage": SHARED, "podTemplate": GATED, "recovery": {"maxRestarts": 0}}
    run = namespace.run(name, slow_at_first(workers=len(nodes), **ordinary | fields))
    place(run, *nodes)
    return run


def go_on(run, workers=2):
    place(run, *[None] * workers, attempt=1)


def readiness(node):
    return next(each for each in get("node", node)["status"]["conditions"] if each["type"] == "Ready")


def said(run, reason):
    return [status for _, status in run.history if status["reason"] == reason]


def assert_recovered(run, node, weights):
    status = run.succeeds()
    assert (status["restarts"], status["restartsByCause"]) == (0, {"NodeLost": 1})
    assert (status["lastFailure"]["node"], status["result"]["weightsSha256"]) == (node, weights)
    assert status["result"]["resumedFromStep"] > 0


@pytest.fixture(scope="module")
def power_loss(s3_server, undisturbed_weights):
    with fresh_namespace() as namespace:
        dead, (left, right) = without_the_leader()
        runs = {
            "first": start(namespace, "first", dead, left),
            "second": start(namespace, "second", right, dead, storage=s3_storage(s3_server, namespace)),
            "both": start(namespace, "both", dead, dead),
            "tied": start(namespace, "tied", dead, storage={"claimTemplate": {}}),
        }
        late = namespace.run("late", brief(podTemplate=GATED))
        for run in runs.values():
            run.has_checkpoint()
        with outage("stop", dead):
            place(late, dead)
            until(lambda: readiness(dead)["status"] != "True", "not-ready node")
            noticed = datetime.fromisoformat(readiness(dead)["lastTransitionTime"])
            crowded = namespace.run("crowded", brief(workers=3, podTemplate=APART))
            for run in (*runs.values(), late):
                run.reaches(attempt=1)
            for name in ("first", "second", "both"):
                go_on(runs[name])
            go_on(runs["tied"], 1)
            go_on(late, 1)
            for run in (runs["tied"], crowded):
                run.wait(lambda status: status["reason"] == "Unschedulable")
            for run in (runs["first"], runs["second"], runs["both"], late):
                run.succeeds()  # with the node still away
        yield SimpleNamespace(node=dead, noticed=noticed, late=late, crowded=crowded, **runs)


@pytest.mark.parametrize(
    ("name", "silent", "ready"),
    [("first", "worker 0", "1/2"), ("second", "worker 1", "1/2"), ("both", "workers 0, 1", "0/2")],
)
def test_power_loss_is_named_at_once_and_costs_no_counted_restart(
    power_loss, undisturbed_weights, name, silent, ready
):
    run = getattr(power_loss, name)
    assert_recovered(run, power_loss.node, undisturbed_weights)
    warning = said(run, "WorkerSilent")[0]
    assert f"{silent} on node {power_loss.node}" in warning["message"]
    assert (warning["display"]["ready"], "eta" in warning["display"]) == (ready, False)
    # Sooner than the grace period, which a survivor would otherwise wait out.
    ended = datetime.fromisoformat(run.status["lastFailure"]["time"])
    assert (ended - power_loss.noticed).total_seconds() < 20


def test_power_loss_is_acted_on_before_kubernetes_calls_the_node_not_ready(power_loss):
    acted = next(seen for seen, status in power_loss.second.history if status["reason"] == "NodeLost")
    assert acted < power_loss.noticed.timestamp()


def test_pod_placed_on_a_node_that_has_just_died_is_placed_again(power_loss):
    run = power_loss.late
    assert f"node {power_loss.node}" in said(run, "WorkerSilent")[0]["message"]
    assert (run.status["restarts"], run.status["restartsByCause"]) == (0, {"NodeLost": 1})


def test_run_that_too_few_nodes_are_left_for_names_the_one_that_is_down(power_loss):
    message = said(power_loss.crowded, "Unschedulable")[0]["message"]
    assert f"node {power_loss.node} is down" in message
    assert "tolerations" not in message
    power_loss.crowded.succeeds()


def test_claim_on_the_dead_node_is_named_and_serves_again_when_that_returns(power_loss):
    run = power_loss.tied
    message = said(run, "Unschedulable")[0]["message"]
    assert f"claim {run.status['storage']['claimName']} is tied to node {power_loss.node}" in message
    assert "tolerations" not in message
    status = run.succeeds()
    assert (status["restarts"], status["result"]["resumedFromStep"] > 0) == (0, True)


def test_power_loss_of_the_operators_node_takes_a_worker_too(namespace, undisturbed_weights):
    dead = leader()["spec"]["nodeName"]
    run = start(namespace, "led", dead, next(node for node in NODES if node != dead))
    run.has_checkpoint()
    with outage("stop", dead):
        run.reaches(attempt=1)
        go_on(run)
        assert_recovered(run, dead, undisturbed_weights)


def test_node_that_reboots_before_kubernetes_notices_costs_no_counted_restart(namespace, undisturbed_weights):
    node, others = without_the_leader()
    run = start(namespace, "rebooted", others[0], node)
    run.has_checkpoint()
    with outage("stop", node):
        pass
    run.reaches(attempt=1)
    go_on(run)
    assert_recovered(run, node, undisturbed_weights)


def test_partition_that_heals_after_the_next_attempt_has_begun_overwrites_nothing(
    namespace, undisturbed_weights
):
    """The lone worker needs no peer, so it trains on behind the cut, and still reaches its volume."""
    cut, others = without_the_leader()
    pair, lone = start(namespace, "pair", cut, others[0]), start(namespace, "lone", cut)
    twin = namespace.run("twin", paced(0, workers=1))
    for run in (pair, lone):
        run.has_checkpoint()
    twin.succeeds()
    with outage("cut", cut):
        for run in (pair, lone):
            run.reaches(attempt=1)
        go_on(lone, 1)
        status = lone.succeeds()
        newest = newest_checkpoint(lone.folder)
        until(
            lambda: any("has taken over" in log.read_text() for log in lone.path.glob("logs/**/*.log")),
            "refusal of the old worker's save",
        )
        go_on(pair)
        pair.reaches(attempt=1, phase="Running")
    for run in (pair, lone):
        run.holds_nothing()  # the old workers have been stopped, which made them try to save once more
    assert_recovered(pair, cut, undisturbed_weights)
    assert_recovered(lone, cut, twin.status["result"]["weightsSha256"])
    assert newest_checkpoint(lone.folder) == newest
    assert read_result(lone.folder).to_json() == status["result"]
    assert [row.step for row in read_history(lone.folder)] == list(range(1, STEPS + 1))


def test_short_cut_and_a_control_plane_that_loses_sight_of_a_worker_cost_no_restart(namespace):
    node, others = without_the_leader()
    witness = next(each for each in others if each != leader()["spec"]["nodeName"])
    run = namespace.run("steady", paced(0.1, steps=100_000, storage=SHARED, podTemplate=GATED))
    place(run, witness, node)
    unseen = namespace.run("unseen", paced(0.1, steps=100_000, storage=SHARED, podTemplate=GATED))
    place(unseen, node, witness)
    for each in (run, unseen):
        each.passes_step(1)
    with dropped("FORWARD", "-i", node):  # from the other nodes, but it still renews its Lease
        assert f"worker 1 on node {node}" in run.reaches(reason="WorkerSilent")["message"]
    for each in (run, unseen):
        each.passes_step(each.reaches(reason="Training")["progress"]["step"] + 20)

    first = unseen.pods()[0]["status"]
    try:
        with (
            dropped("INPUT", "-s", first["hostIP"]),
            dropped("FORWARD", "-d", first["podIP"], "-p", "tcp", "--dport", "9090"),
        ):
            step = run.wait(lambda status: f"lost sight of node {node}" in status["message"])["progress"][
                "step"
            ]
            run.passes_step(step + 130)  # past the 10 s after which this cluster evicts other pods
            assert "lost sight" in unseen.status["message"]
            assert "progress is stale" in unseen.status["message"]
    finally:
        switch("start", node)
    for each in (run, unseen):
        status = each.passes_step(each.status["progress"]["step"] + 1)
        assert (status["restartsByCause"], len(each.pods())) == ({}, 2)
