"""A default install on a cluster whose only class is ReadWriteOnce, through a drain and each node's loss."""

import json
import secrets
import time

import torch

from tests.cluster.kube import PATIENCE, Namespace, example, get, kubectl, until
from tests.cluster.node import NODES, outage, throttle
from tests.cluster.plugin import Plugin
from tests.cluster.recipes import CODE, GATED, paced, slow_at_first
from tests.cluster.test_lost_node import place
from tests.cluster.test_served_claim import parts_of_server, running_server

_DEFAULT = "storageclass.kubernetes.io/is-default-class=true"
_FENCED = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
_DETACH_PATIENCE = 480
_STEPS_BESIDE = 1000  # of half a second, so they outlast the detach


def _example(namespace, name):
    resource = example("mnisttraining.yaml")
    resource["metadata"]["name"] = name
    resource["spec"] |= {"workers": 3, "checkpoint": {"everySteps": 10}}
    return namespace.apply(resource)


def _node_of(pod):
    return pod["spec"]["nodeName"]


def _slow_down(run, cores=0.1):
    """Or the run would end before its faults."""
    for pod in run.pods(run.status["attempt"]):
        throttle(pod, cores)


def _saves_again(run, seconds=PATIENCE):
    """Waits for a checkpoint that was begun from now on."""
    now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() + 1))
    run.wait(
        lambda each: each["reason"] == "Training" and each.get("checkpoint", {}).get("time", "") > now,
        seconds,
    )


def _drain(run):
    """The node of the server, which has a worker too."""
    node, began = _node_of(running_server(run)), time.monotonic()
    kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data")
    _saves_again(run)
    _slow_down(run)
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
            kubectl("taint", "node", node, _FENCED)  # as an admin or a cloud would, to spare the six minutes
        _saves_again(run)
        seconds = time.monotonic() - began
        _slow_down(run)
        if has_claim:
            kubectl("taint", "node", node, f"{_FENCED}-")
    print(
        f"lost {node} (claim: {has_claim}, worker: {has_worker}): saved again after {seconds:.0f} s",
        flush=True,
    )


def _start_beside(namespace, node):
    """Two more runs with their disks on the node: one has only its server there, and one its only worker."""
    others = [each for each in NODES if each != node]
    kubectl("cordon", *others)
    served = namespace.run("served", paced(0.5, steps=_STEPS_BESIDE, podTemplate=GATED))
    lone = namespace.run("lone", slow_at_first(workers=1))
    assert _node_of(running_server(served)) == node
    lone.has_checkpoint()
    kubectl("uncordon", *others)
    place(served, *others)
    served.has_checkpoint()
    return served, lone


def _power_loss_without_help(run):
    """Of the node that has the claim. Nobody taints it, so Kubernetes detaches disks after six minutes."""
    node = _node_of(running_server(run))
    served, lone = _start_beside(run.namespace, node)
    has_worker = node in map(_node_of, run.pods(attempt := run.status["attempt"]))
    began, first_step = time.monotonic(), served.status["progress"]["step"]
    with outage("stop", node):
        for each in (run, served):
            print(each.wait(lambda status: "which another node holds" in status["message"])["message"])
        print(lone.reaches(reason="ClaimNotShared")["message"], flush=True)
        _saves_again(run, _DETACH_PATIENCE)
        seconds, steps = time.monotonic() - began, served.status["progress"]["step"] - first_step
        _slow_down(run, None)
        _saves_again(served)
        lone.succeeds()
    print(
        f"lost {node} (claim: True, worker: {has_worker}, no taint): saved again after {seconds:.0f} s, "
        f"in which a run with only its server there took {steps} steps",
        flush=True,
    )
    assert run.status["attempt"] == attempt + has_worker
    assert steps >= seconds  # half of its pace
    assert (served.succeeds()["attempt"], served.status["restartsByCause"]) == (0, {})
    assert lone.status["restartsByCause"] == {"NodeLost": 1}
    assert lone.status["result"]["resumedFromStep"] > 0
    for each, spec in ((served, paced(0, steps=_STEPS_BESIDE)), (lone, paced(0, workers=1))):
        twin = run.namespace.run(f"{each.name}-twin", spec).succeeds()
        assert each.status["result"]["weightsSha256"] == twin["result"]["weightsSha256"]


def soak(folder):
    namespace = Namespace(f"soak-{secrets.token_hex(3)}")
    namespace.kubectl("create", "configmap", "code", "--from-file", CODE / "models.py")
    kubectl("delete", "storageclass", "folders")
    run = _example(namespace, "example")
    print(run.wait(lambda status: "no default storage class" in status["message"])["message"], flush=True)
    assert not run.pods()
    kubectl("annotate", "storageclass", "disks", _DEFAULT)

    run.has_checkpoint()
    _slow_down(run)
    assert sorted(map(_node_of, run.pods())) == NODES
    _drain(run)
    _power_loss(run, first := _node_of(running_server(run)))
    [second] = set(NODES) - {first, _node_of(running_server(run))}
    _power_loss(run, second)
    _power_loss_without_help(run)
    status = run.wait(lambda status: status["phase"] == "Succeeded", 600)
    until(lambda: not parts_of_server(run), "removal of what served the claim")
    print(status["message"], status["restartsByCause"], status["resume"], flush=True)
    assert (status["restarts"], status["restartsByCause"].keys()) == (0, {"Evicted", "NodeLost"})

    calm = _example(namespace, "undisturbed").wait(lambda status: status["phase"] == "Succeeded", 600)
    Plugin(namespace, folder)("fetch", run.name)
    fetched = json.loads((folder / "example/result.json").read_text())
    assert fetched["weightsSha256"] == calm["result"]["weightsSha256"]
    assert torch.load(folder / "example/model.pt", weights_only=True)
    assert {each["spec"]["storageClassName"] for each in get("pv")["items"]} == {"disks"}
    namespace.close()
    return "it ended with the undisturbed weights"
