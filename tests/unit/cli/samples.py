"""Objects as the API server and the probe give them."""

from mnist_api.check import LinkReading, Reading
from mnist_client.kube.runs import manifest
from tests.unit.samples import RESULT

GPU = "nvidia.com/gpu"


def run(name="demo", spec=None, **status):
    metadata = {"name": name, "namespace": "team", "uid": "u", "creationTimestamp": "2026-01-01T00:00:00Z"}
    return manifest(metadata, spec or {}) | {"status": status}


def result(**fields):
    return RESULT.to_json() | fields


def node(name, gpus=8, *, healthy=None, ready="True", cordoned=False):
    status = {"conditions": [{"type": "Ready", "status": ready}]}
    status["capacity"] = {GPU: str(gpus)} if gpus else {}
    status["allocatable"] = status["capacity"] if healthy is None else {GPU: str(healthy)}
    return {"metadata": {"name": name}, "spec": {"unschedulable": cordoned}, "status": status}


def pod(worker, node, state="running", *, gpus=0, attempt=0):
    metadata = {
        "name": f"pod-{worker}",
        "labels": {"training.mnist.dev/attempt": str(attempt)},
        "annotations": {"batch.kubernetes.io/job-completion-index": str(worker)},
    }
    spec = {"nodeName": node, "containers": [{"resources": {"limits": {GPU: str(gpus)}}}]}
    status = {"containerStatuses": [{"name": "trainer", "state": {state: {}}}]} if node and state else {}
    if node is None:
        status["conditions"] = [
            {"reason": "Unschedulable", "message": "1 node(s) had untolerated taint {x: y}."}
        ]
    return {"metadata": metadata, "spec": spec, "status": status}


def reading(node, gpu=0, **fields):
    usual = {"device": "H100", "uuid": f"GPU-{node}{gpu}", "driver": "580.1", "steps": 100}
    usual |= {"compute_seconds": 0.02, "weights": "w", "gradients": "g"}
    return Reading(node=node, worker=0, local_rank=gpu, **usual | fields)


def link(nodes, speed):
    figures = {"latency_seconds": 2e-5, "bytes_per_second": speed * 1e9}
    return LinkReading(nodes=list(nodes), ranks=2 * len(nodes), transport="NET/IB", **figures)
