"""A default install on a cluster whose only class is ReadWriteOnce, through a drain and each node's loss."""

import json
import secrets
import time

import torch

from tests.cluster.kube import Namespace, example, get, kubectl, until
from tests.cluster.node import NODES, outage, throttle
from tests.cluster.plugin import Plugin
from tests.cluster.test_served_claim import running_server, servers

_DEFAULT = "storageclass.kubernetes.io/is-default-class=true"
_FENCED = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"


def _example(namespace, name):
    resource = example("mnisttraining.yaml")
    resource["metadata"]["name"] = name
    resource["spec"] |= {"workers": 3, "checkpoint": {"everySteps": 10}}
    return namespace.apply(resource)


def _node_of(pod):
    return pod["spec"]["nodeName"]


def _slow_down(run, cores=0.15):
    """Or the run would end before its faults."""
    for pod in run.pods(run.status["attempt"]):
        throttle(pod, cores)


def _saves_again(run):
    """Waits for a checkpoint that was begun from now on."""
    now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() + 1))
    run.wait(lambda each: each["reason"] == "Training" and each.get("checkpoint", {}).get("time", "") > now)
    _slow_down(run)


def _drain(run):
    """The node of the server, which has a worker too."""
    node, began = _node_of(running_server(run)), time.monotonic()
    kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data")
    _saves_again(run)
    kubectl("uncordon", node)
    stopped = next(each for _, each in run.history if each["attempt"] == 1)
    assert stopped["checkpoint"]["step"] == stopped["progress"]["step"], stopped
    assert _node_of(running_server(run)) != node
    print(f"drained {node}: no step was lost, and it saved again after {time.monotonic() - began:.0f} s")


def _power_loss(run, node):
    has_claim, began = _node_of(running_server(run)) == node, time.monotonic()
    has_worker = node in map(_node_of, run.pods(attempt := run.status["attempt"]))
    with outage("stop", node):
        if has_claim:
            run.wait(lambda status: "which another node holds" in status["message"])
            assert has_worker or (run.status["phase"], run.status["attempt"]) == ("Running", attempt)
            kubectl("taint", "node", node, _FENCED)  # as an admin or a cloud would, or it takes six minutes
        _saves_again(run)
        seconds = time.monotonic() - began
        if has_claim:
            kubectl("taint", "node", node, f"{_FENCED}-")
    print(
        f"lost {node} (claim: {has_claim}, worker: {has_worker}): saved again after {seconds:.0f} s",
        flush=True,
    )


def soak(folder):
    namespace = Namespace(f"soak-{secrets.token_hex(3)}")
    kubectl("delete", "storageclass", "folders")
    run = _example(namespace, "example")
    print(run.wait(lambda status: "no default storage class" in status["message"])["message"], flush=True)
    assert not run.pods()
    kubectl("annotate", "storageclass", "disks", _DEFAULT)

    run.has_checkpoint()
    _slow_down(run)
    assert sorted(map(_node_of, run.pods())) == NODES
    _drain(run)
    for node in NODES:
        _power_loss(run, node)
    _slow_down(run, None)
    status = run.wait(lambda status: status["phase"] == "Succeeded", 600)
    until(lambda: not servers(run), "end of the server")
    print(status["message"], status["restartsByCause"], status["resume"], flush=True)
    assert status["restarts"] == 0

    calm = _example(namespace, "undisturbed").wait(lambda status: status["phase"] == "Succeeded", 600)
    Plugin(namespace, folder)("fetch", run.name)
    fetched = json.loads((folder / "example/result.json").read_text())
    assert fetched["weightsSha256"] == calm["result"]["weightsSha256"]
    assert torch.load(folder / "example/model.pt", weights_only=True)
    assert {each["spec"]["storageClassName"] for each in get("pv")["items"]} == {"disks"}
    namespace.close()
    return "it ended with the undisturbed weights"
