"""The whole path, on real pods."""

import json
from itertools import groupby, pairwise

import pytest
import torch

from mnist_api.names import RENDEZVOUS_PORT
from mnist_store import read_log
from tests.cluster.kube import example, ungate, until
from tests.cluster.node import NODES
from tests.cluster.recipes import APART, GATED, SHARED, brief, helper_container, of_trainer, paced
from tests.cluster.test_served_claim import parts_of_server


def test_example_trains_keeps_its_model_and_leaves_only_its_claim(namespace):
    run = namespace.apply(example("mnisttraining.yaml"))
    status = run.succeeds()
    result = status["result"]
    assert result["accuracy"] >= 0.99
    assert (result["worldSize"], result["engine"], status["restarts"]) == (2, "ddp", 0)
    phases = [phase for phase, _ in groupby(each["phase"] for _, each in run.history)]
    # The first Job comes before the first status, which may thus find the workers placed already.
    assert phases in (["Pending", "Starting", "Running", "Succeeded"], ["Starting", "Running", "Succeeded"])
    header, row = (line.split() for line in namespace.kubectl("get", "mnist").stdout.splitlines())
    assert header == [
        "NAME",
        "PHASE",
        "READY",
        "EPOCH",
        "STEP",
        "STEPS/S",
        "LOSS",
        "ACCURACY",
        "ETA",
        "RESTARTS",
        "REASON",
        "FINDING",
        "AGE",
    ]
    assert {"example", "Succeeded", f"{result['accuracy']:.2%}"} <= set(row)
    namespace.kubectl("wait", "mnist/example", "--for=condition=Succeeded", "--timeout=10s")

    run.holds_nothing()
    for pod in run.pods():
        assert pod["status"]["phase"] == "Succeeded"
        assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
        assert not any("projected" in volume for volume in pod["spec"]["volumes"])  # no API token
    assert namespace.get("service", "-l", run.selector)["items"][0]["spec"]["clusterIP"] == "None"
    assert status["storage"]["served"]
    until(lambda: not parts_of_server(run), "removal of what served the claim")

    path = run.path
    run.delete()
    kinds = "jobs,pods,services,networkpolicies,pvc"
    until(
        lambda: [each["kind"] for each in namespace.get(kinds)["items"]] == ["PersistentVolumeClaim"],
        "removal of all but the claim",
    )
    assert json.loads((path / "result.json").read_text())["weightsSha256"] == result["weightsSha256"]
    assert torch.load(path / "model.pt", weights_only=True)


S3_GROUP = pytest.mark.xdist_group("s3_server")


@pytest.mark.parametrize(
    ("engine", "storage", "processes"),
    [
        ("ddp", "claim", 2),
        ("deepspeed", "claim", 1),
        pytest.param("ddp", "s3", 1, marks=S3_GROUP),
        pytest.param("deepspeed", "s3", 1, marks=S3_GROUP),
    ],
)
def test_examples_train_across_nodes(namespace, engine, storage, processes, request):
    resource = example("mnisttraining.yaml" if engine == "ddp" else "deepspeed.yaml")
    where = request.getfixturevalue("s3") if storage == "s3" else SHARED
    resource["spec"] |= {"storage": where, "podTemplate": APART, "processesPerWorker": processes}
    run = namespace.apply(resource)
    result = run.succeeds()["result"]
    assert result["accuracy"] >= 0.99
    assert (result["engine"], result["worldSize"]) == (engine, 2 * processes)
    assert result["samplesSeen"] == 60_000 * result["epochs"]
    assert len({pod["spec"]["nodeName"] for pod in run.pods()}) == 2
    assert namespace.get("networkpolicies", "-l", run.selector)["items"]


def test_only_a_runs_own_workers_reach_its_rendezvous(namespace):
    endless = paced(0.5, steps=100_000, storage={"none": {}}, podTemplate=GATED)
    run, other = namespace.run("own", endless), namespace.run("other", endless | {"workers": 1})
    for pod, node in zip([*run.all_pods(2), *other.all_pods(1)], [NODES[0], NODES[1], NODES[1]], strict=True):
        ungate(pod, node)
    run.passes_step(1)
    other.passes_step(1)
    first, second = run.pods()

    def connects(pod):
        code = (
            f"import socket; socket.create_connection(({first['status']['podIP']!r}, {RENDEZVOUS_PORT}), 3)"
        )
        return namespace.kubectl("exec", pod["metadata"]["name"], "--", "python", "-c", code, check=False)

    assert connects(second).returncode == 0
    assert "timed out" in connects(other.pods()[0]).stderr


@pytest.mark.parametrize("name", ["1st.run", "9." + "x" * 251], ids=["dotted", "longest"])
def test_any_legal_name_works(namespace, name):
    storage = {"claimTemplate": {"whenDeleted": "Delete"}}
    run = namespace.run(name, brief(workers=2, storage=storage))
    assert run.succeeds()["result"]["steps"] == 3
    assert [event["reason"] for event in run.events()][-1] == "Completed"
    run.delete()
    until(lambda: not namespace.get("jobs,pods,services,pvc")["items"], "removal of everything")


def test_workers_start_in_any_order(namespace):
    run = namespace.run("late", brief(workers=3, podTemplate=GATED))
    for index in (2, 0, 1):
        ungate(pod := run.all_pods(3)[index])
        name = pod["metadata"]["name"]
        if index != 1:
            until(
                lambda name=name: (
                    "waiting for" in namespace.kubectl("logs", name, check=False).stdout.lower()
                ),
                f"worker {index} at the rendezvous",
            )
    status = run.succeeds()
    assert (status["attempt"], status["result"]["worldSize"]) == (0, 3)
    assert "the model was not kept" in status["message"]


def test_progress_is_live_and_a_sidecar_does_not_outlast_the_run(namespace):
    template = of_trainer()
    template["spec"] |= {"terminationGracePeriodSeconds": 3600}  # which the sidecar must not get
    template["spec"]["containers"].append(helper_container("side"))
    run = namespace.run("live", paced(podTemplate=template))
    run.wait(lambda status: "throughput" in status["display"])  # a step is counted before it is timed
    header, row = namespace.kubectl("get", "mnist", "-o", "wide").stdout.splitlines()
    assert header.split()[-3:] == ["ENGINE", "THROUGHPUT", "MESSAGE"]
    assert row.split()[1] == "Running"
    assert row[header.index("THROUGHPUT") :].split()[0].endswith("/s")
    run.succeeds()

    moving = [(seen, each) for seen, each in run.history if each["phase"] == "Running" and "progress" in each]
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(moving)]
    assert len({each["progress"]["step"] for _, each in moving}) >= 3
    assert max(gaps) <= 5
    assert len(moving) <= sum(gaps) + 4  # throttled to less than a write a second
    assert any({"loss", "eta", "throughput"} <= each["display"].keys() for _, each in moving)
    run.holds_nothing()
    assert "accuracy" in read_log(run.folder, 0)
