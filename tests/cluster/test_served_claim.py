"""The default storage, on volumes that attach to one node at a time. tests/soak/disks.py has the outages."""

from mnist_api.names import SERVER_PORT, UID_LABEL
from tests.cluster.kube import needs_native, until
from tests.cluster.node import NODES
from tests.cluster.plugin import Plugin
from tests.cluster.recipes import APART, helper_container, paced


def servers(run):
    return run.namespace.get("pods", "-l", f"{UID_LABEL}={run.uid}-storage")["items"]


def parts_of_server(run):
    kinds = "jobs,pods,services,secrets,networkpolicies"
    found = run.namespace.get(kinds, "-l", f"{UID_LABEL}={run.uid}-storage")["items"]
    return {each["kind"] for each in found}


def running_server(run):
    def found():
        pods = (pod for pod in servers(run) if "deletionTimestamp" not in pod["metadata"])
        return next((pod for pod in pods if pod["status"]["phase"] == "Running"), None)

    return until(found, "server")


def what_a_stranger_hears(namespace, server):
    """From a pod of no run on another node, as the cluster enforces policies only between nodes."""
    code = f"import socket; socket.create_connection(({server['status']['podIP']!r}, {SERVER_PORT}), 2)"
    spec = {
        "nodeName": next(node for node in NODES if node != server["spec"]["nodeName"]),
        "restartPolicy": "Never",
        "securityContext": server["spec"]["securityContext"],
        "containers": [helper_container("try") | {"command": ["python", "-c", code]}],
    }
    namespace.create("Pod", "stranger", spec=spec)
    until(lambda: namespace.get("pod", "stranger")["status"]["phase"] in ("Succeeded", "Failed"), "its end")
    return namespace.kubectl("logs", "stranger").stdout


def test_run_on_three_nodes_trains_on_while_its_claim_grows_and_its_server_is_replaced(namespace, tmp_path):
    needs_native()
    storage = {"claimTemplate": {"storageClassName": "disks", "size": "400Ki"}}
    spec = paced(0.2, steps=100_000, workers=3, storage=storage, podTemplate=APART)
    run = namespace.run("spread", spec | {"checkpoint": {"everySteps": 5, "keep": 50}})
    run.wait(lambda status: "is too small for the checkpoints" in status["message"])
    run.wait(lambda status: status["storage"]["size"] == "1Gi" and "too small" not in status["message"])
    assert {pod["spec"]["nodeName"] for pod in run.pods()} == set(NODES)
    first = running_server(run)
    assert "timed out" in what_a_stranger_hears(namespace, first)

    namespace.kubectl("delete", "pod", first["metadata"]["name"], "--grace-period=1")
    step = run.status["progress"]["step"]
    status = run.wait(lambda status: status["checkpoint"]["step"] > step + 20)
    assert (status["attempt"], status["restarts"], status["reason"]) == (0, 0, "Training")

    run.edit(suspend=True)
    until(lambda: parts_of_server(run) == {"Service", "Secret", "NetworkPolicy"}, "end of the server alone")
    saved = run.wait(lambda status: "go on from step" in status["message"])["checkpoint"]["step"]
    namespace.kubectl("delete", "jobs,pods", "-l", run.selector)
    assert f"saved step {saved}" in Plugin(namespace, tmp_path)("logs", run.name, "--worker=0").stdout
