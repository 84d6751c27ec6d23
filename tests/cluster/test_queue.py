"""The test makes the changes to a reservation that Kueue makes. `hack/soak kueue` runs Kueue itself.

Its Workload is a stand-in with the few fields that the operator reads.
"""

import json

from tests.cluster.kube import kubectl, manifest, until
from tests.cluster.node import NODES
from tests.cluster.recipes import paced, slow_at_first

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
TIME_LIMIT_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"


def in_queue(run):
    return run.namespace.get("jobs", "-l", f"{run.selector},{QUEUE_LABEL}")["items"]


def patch(run, spec):
    [job] = in_queue(run)
    body = json.dumps({"spec": spec})
    run.namespace.kubectl("patch", "job", job["metadata"]["name"], "--type=merge", "-p", body)


def preempt(run):
    """Suspends the Job and restores its template. The quota is free once it has no active pods."""
    template = {"metadata": {"labels": {"kueue.x-k8s.io/podset": None}}, "spec": {"nodeSelector": None}}
    patch(run, {"suspend": True})
    patch(run, {"template": template})
    until(lambda: not in_queue(run)[0]["status"].get("active"), "release of the quota")
    assert {pod["status"]["phase"] for pod in run.pods()} == {"Failed"}


def admit(run, attempt, **fields):
    """One update adds the flavor's nodes and the workload's marks, and lifts the suspension."""
    run.reaches(reason="Queued", attempt=attempt)
    [job] = in_queue(run)
    assert (job["metadata"]["labels"][QUEUE_LABEL], job["spec"]["suspend"]) == ("gpus", True)
    assert not run.pods(attempt)
    marked = "wait", "--for=condition=Suspended", f"job/{job['metadata']['name']}"
    run.namespace.kubectl(*marked)
    template = {
        "metadata": {"labels": {"kueue.x-k8s.io/podset": "main"}},
        "spec": {"nodeSelector": {"kubernetes.io/hostname": NODES[0]}},
    }
    patch(run, {"suspend": False, "template": template} | fields)
    return job["metadata"]


def test_queued_run_is_admitted_in_part_and_resumes_after_preemption(namespace, undisturbed_weights):
    spec = paced(workers=3, minWorkers=2, recovery={"maxRestarts": 0}, checkpoint={"everySeconds": 0})
    resource = manifest("queued", spec)
    resource["metadata"]["labels"] = {QUEUE_LABEL: "gpus"}
    run = namespace.apply(resource)
    assert "queue gpus" in run.reaches(reason="Queued", phase="Pending")["message"]

    first = admit(run, attempt=0, parallelism=2)
    step = run.passes_step(10)["progress"]["step"]
    assert [pod["spec"]["nodeName"] for pod in run.pods()] == [NODES[0]] * 2
    preempt(run)
    assert admit(run, attempt=1, parallelism=2)["uid"] == first["uid"]  # its age is its place
    status = run.succeeds()
    assert (status["restarts"], status["restartsByCause"]) == (0, {"Evicted": 1})
    assert status["result"]["resumedFromStep"] >= step
    assert status["result"]["weightsSha256"] == undisturbed_weights
    until(lambda: not in_queue(run), "removal of the reservation")
    assert len(run.pods(1)) == 2  # they stay for their logs


def define_workloads():
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Workload", "plural": "workloads"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    kubectl("apply", "-f", "-", given=crd | {"metadata": {"name": "workloads.kueue.x-k8s.io"}})
    kubectl("wait", "--for=condition=Established", "crd/workloads.kueue.x-k8s.io")


def test_deactivated_run_stays_out_of_the_queue_and_keeps_its_time_limit(namespace):
    define_workloads()
    resource = manifest("aside", slow_at_first(workers=1))
    resource["metadata"]["labels"] = {QUEUE_LABEL: "gpus", TIME_LIMIT_LABEL: "1000"}
    run = namespace.apply(resource)
    job = admit(run, attempt=0)
    assert job["labels"][TIME_LIMIT_LABEL] == "1000"
    run.passes_step(2)

    evicted = {"type": "Evicted", "status": "True", "reason": "Deactivated", "message": "by an admin"}
    workload = {
        "apiVersion": "kueue.x-k8s.io/v1beta1",
        "kind": "Workload",
        "metadata": {"name": "job-aside", "labels": {"kueue.x-k8s.io/job-uid": job["uid"]}},
        "spec": {"active": False},
        "status": {"conditions": [evicted]},
    }
    namespace.kubectl("create", "-f", "-", given=workload)
    preempt(run)
    status = run.wait(lambda status: "Workload job-aside (by an admin)" in status["message"])
    assert (status["reason"], status["phase"]) == ("Deactivated", "Pending")
    assert status["progress"]["step"] >= status["checkpoint"]["step"] >= 2
    assert [each["metadata"]["uid"] for each in in_queue(run)] == [job["uid"]]

    namespace.kubectl("label", "--overwrite", "mnist", "aside", f"{TIME_LIMIT_LABEL}=2000")
    labels = admit(run, attempt=1)["labels"]
    assert int(labels[TIME_LIMIT_LABEL]) == 2000 - status["activeSeconds"] < 2000
    assert run.succeeds()["result"]["resumedFromStep"] >= 2
