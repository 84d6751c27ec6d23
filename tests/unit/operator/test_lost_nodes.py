"""A worker is lost when its node is down and it is silent; either alone ends nothing."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from mnist_api.worker import Heartbeat
from mnist_operator import heartbeats
from mnist_operator.actions import DeleteJob, DeleteWorker, HaltWorker, StartAttempt
from mnist_operator.observed import NodeState, WorkerPod
from tests.programs import free_ports
from tests.unit.operator.builders import (
    EPOCH,
    RUNNING,
    UID,
    at,
    decide,
    exited,
    job,
    placed,
    running,
    training,
)

FIRST, SECOND = running(0, node="a"), running(1, node="b")


def down(*names):
    return {name: NodeState(ready=name not in names) for name in "abc"}


def hears(silent):
    return Heartbeat(stage="Training", silent_workers=silent)


def seen(first, others=None):
    """Worker 0's answer, None if it gives none, and those of the others."""
    return {"heartbeat": first, "unreachable": first is None, "answers": others or {}, "ever_answered": True}


NOT_ASKED_YET = {"answers": {}}


@pytest.mark.parametrize(
    ("nodes", "contact", "reason", "words"),
    [
        pytest.param("", seen(hears([1])), "WorkerSilent", "worker 1 on node b has stopped", id="silent"),
        pytest.param(
            "", seen(None, {1: hears([0])}), "WorkerSilent", "worker 0 on node a", id="first silent"
        ),
        pytest.param(
            "", seen(None, {1: None}), "WorkerSilent", "workers 0, 1 on nodes a, b", id="all silent"
        ),
        pytest.param("", seen(None, {1: hears([])}), "Training", "stale", id="only the operator is cut off"),
        pytest.param("b", seen(hears([])), "Training", "lost sight of node b", id="still heard"),
        pytest.param("b", seen(hears([]), {1: None}), "Training", "lost sight", id="heard only by its peer"),
        pytest.param("a", seen(None, {1: hears([])}), "Training", "lost sight", id="first has a witness"),
        pytest.param("ab", seen(hears([])), "Training", "lost sight of nodes a, b", id="all out of sight"),
        pytest.param("b", NOT_ASKED_YET, "Training", "lost sight", id="a new leader waits for answers"),
        pytest.param("b", seen(hears(None), {1: hears(None)}), "Training", "", id="older trainer answers"),
        pytest.param("b", seen(hears(None), {1: None}), "NodeLost", "node b", id="older trainer does not"),
        pytest.param("b", seen(hears([1])), "NodeLost", "worker 1 was lost with its node b", id="lost"),
        pytest.param("b", seen(hears([1]), {1: hears([0])}), "NodeLost", "node b", id="cut from its peer"),
        pytest.param("a", seen(None, {1: hears([0])}), "NodeLost", "node a", id="first lost"),
        pytest.param("b", seen(None, {1: hears([0])}), "WorkerSilent", "node a", id="not the one at fault"),
        pytest.param("ab", seen(None), "NodeLost", "node a", id="all lost"),
    ],
)
def test_attempt_ends_only_when_both_signs_hold(nodes, contact, reason, words):
    decided = decide(training(status=RUNNING), FIRST, SECOND, nodes=down(*nodes), **contact)
    assert (decided.status.reason, words in decided.status.message) == (reason, True)
    assert (decided.status.phase == "Running") == (reason != "NodeLost")
    assert decided.status.restarts == 0


def test_silent_worker_is_not_ready_and_the_run_shows_no_eta_until_it_answers_again():
    progress = {"progress": {"step": 5, "totalSteps": 9, "etaSeconds": 4.0}}
    status = decide(training(status=RUNNING | progress), FIRST, SECOND, **seen(hears([1]))).status
    assert (status.display.ready, status.display.eta) == ("1/2", None)
    status = decide(training(status=status.to_json()), FIRST, SECOND, **seen(hears([]))).status
    assert (status.reason, status.display.ready, status.attempt) == ("Training", "2/2", 0)


@pytest.mark.parametrize("speed", ["samplesPerSecond", "stepsPerSecond"], ids=["recipe", "script"])
def test_new_leader_knows_from_the_status_that_the_workers_once_answered(speed):
    live = {"progress": {"step": 5, "totalSteps": 9, speed: 4.0}}
    status = decide(training(status=RUNNING | live), FIRST, SECOND, unreachable=True, answers={}).status
    assert (status.reason, "node a" in status.message) == ("WorkerSilent", True)


def test_lost_pod_is_not_waited_for():
    run, scene = training(status=RUNNING), {"nodes": down("b")}
    halt, delete = decide(run, FIRST, SECOND, **scene, **seen(hears([1]))).actions
    assert (halt, type(delete), delete.worker.index) == (HaltWorker(FIRST), DeleteWorker, 1)

    workers = exited(0, "Interrupted", halted_at=at(19)), running(1, node="b", deleted_by=at(60))
    status = decide(run, *workers, **scene).status
    assert (status.attempt, status.last_failure.node, status.restarts) == (1, "b", 0)
    after = training(status=status.to_json())
    assert decide(after, *workers, jobs=[job(after, attempt=0)], **scene).actions == [
        StartAttempt(1, one_node=False)
    ]
    in_queue = job(after, attempt=0, in_queue=True)  # it would hold its quota for as long as the pod exists
    assert DeleteJob(in_queue) in decide(after, *workers, jobs=[in_queue], **scene).actions


def test_deleted_node_is_down():
    status = decide(
        training(status=RUNNING), FIRST, SECOND, nodes={"a": NodeState(ready=True)}, **seen(hears([1]))
    )
    assert status.status.reason == "NodeLost"


def test_reboot_is_free_also_when_the_pod_was_already_being_stopped():
    rebooted = placed(1, ended=True, rebooted=True, halted_at=at(21))
    status = decide(training(status=RUNNING), exited(0, "PeerLost"), rebooted).status
    assert (status.reason, status.restarts) == ("NodeLost", 0)


def test_pod_that_shows_the_reboot_is_kept_while_the_survivor_stops():
    """Once deleted, it would tell only that it was deleted."""
    run, rebooted = training(status=RUNNING), placed(1, node="b", rebooted=True)
    assert decide(run, FIRST, rebooted).actions == [HaltWorker(FIRST), HaltWorker(rebooted)]
    status = decide(run, exited(0, "Interrupted", halted_at=at(19)), rebooted).status
    assert (status.restarts_by_cause, status.last_failure.node) == ({"NodeLost": 1}, "b")


@pytest.mark.parametrize(
    ("second", "nodes", "reason"),
    [
        (7, down(), "StartingWorkers"),
        (8, down(), "WorkerSilent"),
        (899, down(), "WorkerSilent"),
        (900, down(), "StartTimeout"),
        (1, down("b"), "NodeLost"),
        (59, None, "WorkerSilent"),
        (60, None, "NodeLost"),
    ],
)
def test_pod_on_a_node_that_had_just_died(second, nodes, reason):
    worker = placed(0, node="b", acknowledged=False)
    status = decide(training({"workers": 1}), worker, nodes=nodes, second=second).status
    assert (status.reason, "node b" in status.message) == (reason, reason != "StartingWorkers")


def pod(ready, containers_ready):
    conditions = [{"type": "Ready", **ready}, {"type": "ContainersReady", "status": containers_ready}]
    metadata = {
        "name": "pod",
        "uid": "pod",
        "creationTimestamp": EPOCH.isoformat(),
        "labels": {"training.mnist.dev/attempt": "0"},
        "annotations": {"batch.kubernetes.io/job-completion-index": "1"},
    }
    state = {"name": "trainer", "ready": True, "state": {"running": {"startedAt": EPOCH.isoformat()}}}
    status = {"conditions": conditions, "containerStatuses": [state]}
    return WorkerPod.parse(
        {"metadata": metadata, "spec": {"nodeName": "b", "containers": []}, "status": status}
    )


@pytest.mark.parametrize(
    ("worker", "reason"),
    [
        (pod({"status": "False"}, "True"), "NodeLost"),
        (pod({"status": "True"}, "True"), "WorkerSilent"),
        (pod({"status": "False", "reason": "ContainersNotReady"}, "False"), "WorkerSilent"),
        (pod({"status": "False", "reason": "ReadinessGatesNotReady"}, "True"), "WorkerSilent"),
    ],
)
def test_operator_that_may_not_read_nodes_goes_by_the_pod(worker, reason):
    assert decide(training(status=RUNNING), FIRST, worker, **seen(hears([1]))).status.reason == reason


def test_witness_is_asked_only_while_worker_0_does_not_answer(monkeypatch):
    (port,) = free_ports("127.0.0.1", 1)
    monkeypatch.setattr(heartbeats, "METRICS_PORT", port)
    monkeypatch.setattr(heartbeats.Heartbeats, "interval", 0.001)
    broken, changed = set(), asyncio.Event()

    async def answer(request):
        body = hears([0] if broken else []).model_dump_json(by_alias=True)
        return web.Response(text="" if request.url.host in broken else body)

    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await changed.wait()
                changed.clear()

    async def scenario():
        runner = web.ServerRunner(web.Server(answer))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        async with aiohttp.ClientSession() as session:
            listening = heartbeats.Heartbeats(session, lambda run: changed.set())
            listener = listening.follow(UID, running(0, address="127.0.0.1"))
            listener.witnesses = (running(1, address="localhost"),)
            await until(lambda: listener.latest)
            assert listener.answers == {}
            broken.add("127.0.0.1")
            await until(lambda: listener.unreachable)
            assert (listener.latest, listener.answers, listener.ever_answered) == (
                None,
                {1: hears([0])},
                True,
            )
            broken.clear()
            await until(lambda: listener.latest and not listener.answers)
            listening.close()
        await runner.cleanup()

    asyncio.run(scenario())
