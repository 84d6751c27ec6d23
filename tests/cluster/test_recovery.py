"""Runs that are drained, killed, frozen, cut off and edited end with the weights of an undisturbed one."""

import json
import os
import signal
import time
from collections import Counter
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mnist_store import read_history, read_log, read_result
from tests.cluster.kube import SYSTEM, get, kubectl, until
from tests.cluster.node import (
    drop_packets,
    first_step_time,
    heartbeat,
    leader,
    main_process,
    operator_is_back,
    page_of,
    rank_process,
)
from tests.cluster.recipes import APART, SHARED, STEPS, paced, slow_at_first

STALL_SECONDS = 5


@pytest.mark.alone
def test_drain_loses_no_step_and_charges_no_restart(namespace, undisturbed_weights):
    only_when_stopped = {"everySeconds": 0, "everySteps": 0}
    fields = {"checkpoint": only_when_stopped, "recovery": {"maxRestarts": 0}}
    run = namespace.run("drained", slow_at_first(storage=SHARED, podTemplate=APART, **fields))
    before = run.passes_step(3)["progress"]["step"]
    node = run.pods()[0]["spec"]["nodeName"]
    try:
        kubectl("drain", node, "--delete-emptydir-data", "--force", "--ignore-daemonsets")
        status = run.succeeds()
    finally:
        kubectl("uncordon", node)
        operator_is_back()
    assert (status["restarts"], status["restartsByCause"]) == (0, {"Evicted": 1})
    assert status["result"]["weightsSha256"] == undisturbed_weights
    assert before <= status["result"]["resumedFromStep"] < STEPS
    rows = (json.loads(line) for file in run.path.glob("history/*") for line in file.read_text().splitlines())
    trained = Counter(row["step"] for row in rows if "step" in row and "accuracy" not in row)
    assert trained == Counter(range(1, STEPS + 1))  # no step was done twice


@pytest.mark.parametrize(
    ("storage", "victim"),
    [("claim", rank_process), pytest.param("s3", main_process, marks=pytest.mark.xdist_group("s3_server"))],
)
def test_killed_worker_costs_one_restart(namespace, undisturbed_weights, storage, victim, request):
    fields = {"storage": request.getfixturevalue("s3")} if storage == "s3" else {}
    run = namespace.run("killed", paced(**fields))
    saved = run.has_checkpoint()
    os.kill(victim(pod := run.pods()[1]), signal.SIGKILL)
    status = run.succeeds()
    assert (status["restarts"], status["restartsByCause"]) == (1, {"Killed": 1})
    assert (status["attempt"], status["restartsInPlace"]) == ((0, 1) if victim is rank_process else (1, 0))
    assert (status["result"]["restarts"], status["result"]["goodput"]) == (1, status["goodput"])
    assert 0 < status["goodput"] < 1
    assert status["result"]["lostSeconds"].keys() == {"Killed", "Saving"}
    assert [event["count"] for event in run.events() if event["reason"] == "Killed"] == [1]
    assert (status["lastFailure"]["worker"], status["lastFailure"]["node"]) == (1, pod["spec"]["nodeName"])
    assert status["result"]["resumedFromStep"] >= saved
    assert status["result"]["weightsSha256"] == undisturbed_weights

    folder = run.folder
    assert read_result(folder).weights_sha256 == undisturbed_weights
    assert [row.step for row in read_history(folder)] == list(range(1, STEPS + 1))
    run.holds_nothing()
    assert "resumed from step" in read_log(folder, 0).lower()
    assert read_log(folder, 1)


def test_frozen_rank_is_found_and_named(namespace, undisturbed_weights):
    run = namespace.run("frozen", paced(recovery={"stallTimeoutSeconds": STALL_SECONDS}))
    run.has_checkpoint()
    os.kill(rank_process(run.pods()[1]), signal.SIGSTOP)
    assert "rank 1" in run.reaches(STALL_SECONDS + 10, restarts=1)["message"]
    status = run.succeeds()
    assert (status["restartsByCause"], status["lastFailure"]["worker"]) == ({"Stalled": 1}, 1)
    assert status["result"]["weightsSha256"] == undisturbed_weights
    assert 'File "' in namespace.kubectl("logs", run.pods(attempt=0)[0]["metadata"]["name"]).stdout  # stacks


def is_past_its_crash(pod):
    beat = heartbeat(pod)
    return beat and beat["progress"]["step"] > beat["rounds"]["recent"][-1]["step"] + 1


@pytest.mark.alone
def test_run_restarts_in_place_without_the_operator_and_is_counted_when_that_returns(namespace):
    apart = {"storage": SHARED, "podTemplate": APART}  # two crashes on one node would move the run
    run = namespace.run("alone", paced(0.2, steps=10**5, recovery={"maxRestarts": 2}, **apart))
    run.has_checkpoint()
    pods = run.pods()
    deployment = "--namespace", SYSTEM, "deployment/mnist-operator"
    replicas = get(*deployment)["spec"]["replicas"]
    kubectl("scale", *deployment, "--replicas=0")
    try:
        until(
            lambda: not get("pods", "-n", SYSTEM, "-l", "app.kubernetes.io/component=operator")["items"],
            "end",
        )
        for pod in pods:
            killed = time.time()
            os.kill(rank_process(pod), signal.SIGKILL)
            until(lambda killed=killed: first_step_time(pods[0]) > killed, "next step", every=0.2)
            # The same fault at the same step would be left to the operator.
            until(lambda: is_past_its_crash(pods[0]), "step past the crash", every=0.2)
        assert run.status["restarts"] == 0
    finally:
        kubectl("scale", *deployment, f"--replicas={replicas}")
        operator_is_back()
    status = run.reaches(restarts=2)
    assert (status["phase"], status["attempt"], status["restartsByCause"]) == ("Running", 0, {"Killed": 2})
    until(lambda: [each["count"] for each in run.events() if each["reason"] == "Killed"] == [2], "Event")
    metrics = {
        (sample.name.removeprefix("mnist_run_"), sample.labels.get("node")): sample.value
        for family in text_string_to_metric_families(page_of(leader(), 8080, "/metrics").decode())
        for sample in family.samples
        if sample.labels.get("run_namespace") == namespace.name
    }
    assert metrics["restarts_total", None] == metrics["restarts_in_place", None] == 2
    # The same fault came on both nodes, so it is neither's.
    assert [metrics["node_failures", pod["spec"]["nodeName"]] for pod in pods] == [0, 0]
    os.kill(rank_process(pods[0]), signal.SIGKILL)
    assert "no restart is left" in run.reaches(phase="Failed", restarts=2)["message"]


def test_network_cut_is_found(namespace, undisturbed_weights):
    run = namespace.run("cut", paced(recovery={"stallTimeoutSeconds": STALL_SECONDS}))
    run.has_checkpoint()
    first, second = run.pods()
    drop_packets(first, second)
    drop_packets(second, first)
    run.reaches(STALL_SECONDS + 10, reason="Stalled")
    status = run.succeeds()
    assert (status["restarts"], status["result"]["weightsSha256"]) == (1, undisturbed_weights)


def test_suspension_and_a_deleted_pod_are_free(namespace, undisturbed_weights):
    run = namespace.run("paused", paced(0.08, recovery={"maxRestarts": 0}, podRetentionSeconds=0))
    run.passes_step(1)
    run.edit(suspend=True)
    step = run.wait(lambda status: "go on from step" in status["message"])["checkpoint"]["step"]
    run.holds_nothing()
    assert (run.status["phase"], run.status["progress"]["step"]) == ("Suspended", step)

    run.edit(suspend=False)
    run.passes_step(step + 1, attempt=1)
    namespace.kubectl("delete", "pod", run.pods(attempt=1)[1]["metadata"]["name"], "--wait=false")
    status = run.succeeds()
    assert (status["restarts"], status["restartsByCause"]) == (0, {"Interrupted": 1})
    assert status["result"]["weightsSha256"] == undisturbed_weights
    until(lambda: not run.pods(), "removal of the pods")
    assert namespace.get("mnist", "paused")["status"] == status


def test_pods_orphaned_from_their_job_are_stopped_before_the_next_attempt(namespace, undisturbed_weights):
    run = namespace.run("orphaned", slow_at_first(checkpoint={"everySeconds": 0}))
    status = run.passes_step(1)
    namespace.kubectl("delete", "job", status["jobName"], "--cascade=orphan")
    status = run.succeeds()
    assert (status["restarts"], status["restartsByCause"]) == (0, {"Interrupted": 1})
    assert status["result"]["resumedFromStep"] > 0  # which only their stop can have saved
    assert status["result"]["weightsSha256"] == undisturbed_weights
    until(lambda: not run.pods(attempt=0), "removal of the orphans")


@pytest.mark.long
def test_resized_run_sees_every_sample_once_and_keeps_its_loss(namespace):
    # 60 steps an epoch, which neither 2 nor 3 workers divide evenly.
    recipe = {"model": "lenet", "precision": "fp32", "globalBatchSize": 1001, "epochs": 2}
    run = namespace.run("resized", {"recipe": recipe, "workers": 2, "engine": "deepspeed", "zeroStage": 3})

    def at_step(step, attempt):
        pod = until(lambda: (pods := run.pods(attempt)) and pods[0]["status"].get("podIP") and pods[0], "pod")
        until(lambda: heartbeat(pod).get("progress", {}).get("step", 0) >= step, f"step {step}", every=0.05)

    def stopped_at(attempt):
        return run.wait(lambda status: status["attempt"] == attempt and "jobName" in status)["checkpoint"][
            "step"
        ]

    at_step(3, attempt=0)
    namespace.kubectl("scale", "mnist", "resized", "--replicas=3")
    first = stopped_at(1)
    at_step(first + 3, attempt=1)
    run.edit(workers=1, engine="ddp", zeroStage=None)
    second = stopped_at(2)
    status = run.succeeds()
    result = status["result"]
    assert (status["restarts"], status["restartsByCause"]) == (0, {"SpecChanged": 2})
    assert (result["worldSize"], result["engine"], result["resumedFromStep"]) == (1, "ddp", second)
    assert 0 < first < second < result["steps"]

    twin = namespace.run("twin", {"recipe": recipe | {"maxSteps": second + 3}})
    twin.succeeds()
    history, undisturbed = read_history(run.folder), read_history(twin.folder)
    batches = [later - earlier for earlier, later in pairwise([0, *(row.samples_seen for row in history)])]
    assert batches == 2 * ([1001] * 59 + [941])
    # The same loss at each step also means the same images in it.
    for ours, theirs in zip(history, undisturbed, strict=False):
        assert ours.loss == pytest.approx(theirs.loss, abs=1e-4), f"step {ours.step}"


def test_run_past_its_deadline_is_continued_by_another(namespace, undisturbed_weights):
    run = namespace.run("first", paced(0.5))
    run.passes_step(1)
    run.edit(activeDeadlineSeconds=1)
    status = run.reaches(phase="Failed", reason="DeadlineExceeded")
    run.holds_nothing()
    storage = status["storage"]
    assert (
        f"storage.claimName: {storage['claimName']} and resumeFrom: {storage['folder']}" in status["message"]
    )
    path = run.path
    files = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    run.delete()

    same_claim = {"claimName": storage["claimName"]}
    again = namespace.run("first", paced(0, storage=same_claim, resumeFrom=storage["folder"]))
    result = again.succeeds()["result"]
    assert result["resumedFromStep"] > 0
    assert result["weightsSha256"] == undisturbed_weights
    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == files

    onward = paced(0, steps=1, storage=same_claim, workers=1)
    onward["recipe"] |= {"initFrom": again.status["storage"]["folder"], "optimizer": {"learningRate": 1e-9}}
    accuracy = namespace.run("onward", onward).succeeds()["result"]["accuracy"]
    assert accuracy == pytest.approx(result["accuracy"], abs=0.02)
    assert accuracy > 0.5


def test_non_finite_loss_that_returns_fails_the_run_and_stops_every_worker(namespace):
    run = namespace.run("nan", paced(0, model_args={"fault": "nan"}))
    status = run.reaches(phase="Failed")
    assert (status["reason"], status["restarts"], status["attempt"]) == ("NonFiniteLoss", 0, 0)
    assert status["restartsByCause"] == {"NonFinite": 1}
    assert f"first on rank 1 on {run.all_pods(2)[1]['spec']['nodeName']}" in status["message"]
    run.holds_nothing()
    assert all(namespace.kubectl("logs", pod["metadata"]["name"]).stdout for pod in run.all_pods(2))
