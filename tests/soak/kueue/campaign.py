"""Runs in Kueue's queues. Each worker asks for one unit of quota."""

import json

from tests.cluster.kube import manifest, until
from tests.cluster.node import outage, without_the_leader
from tests.cluster.recipes import APART, SHARED, paced
from tests.cluster.test_served_claim import parts_of_server

KUEUE = "kueue.x-k8s.io"
API = f"{KUEUE}/v1beta2"


def make_queue(namespace, units, flavor="any"):
    """Named default, so Kueue would also put every Job into it that names no queue."""
    flavors = [{"name": flavor, "resources": [{"name": "cpu", "nominalQuota": f"{units * 10}m"}]}]
    spec = {
        "namespaceSelector": {},
        "resourceGroups": [{"coveredResources": ["cpu"], "flavors": flavors}],
        "preemption": {"withinClusterQueue": "LowerPriority"},
    }
    namespace.create("ClusterQueue", namespace.name, api_version=API, spec=spec)
    namespace.create("LocalQueue", "default", api_version=API, spec={"clusterQueue": namespace.name})


def submit(namespace, name, *, queue="default", labels=None, annotations=None, **fields):
    ordinary = {"storage": SHARED, "resources": {"requests": {"cpu": "10m"}}, "steps": 100_000}
    resource = manifest(name, paced(0.2, **ordinary | fields))
    resource["metadata"]["labels"] = ({f"{KUEUE}/queue-name": queue} if queue else {}) | (labels or {})
    resource["metadata"]["annotations"] = annotations or {}
    return namespace.apply(resource)


def says(run, words):
    return run.wait(lambda status: words in status["message"], seconds=70)


def workload_of(run):
    workloads = run.namespace.get("workloads")["items"]
    [name] = [each["metadata"]["name"] for each in workloads if run.name in each["metadata"]["name"]]
    return name


def set_active(run, active):
    patch = json.dumps({"spec": {"active": active}})
    run.namespace.kubectl("patch", "workload", workload_of(run), "--type=merge", "-p", patch)


def never_went_back_to_0(run):
    return all(status["progress"]["step"] for _, status in run.history if "checkpoint" in status)


def test_run_that_cannot_be_admitted_says_why(namespace):
    make_queue(namespace, 2)
    typo, large = submit(namespace, "typo", queue="gpsu"), submit(namespace, "large", workers=3)
    gated = submit(namespace, "gated", annotations={f"{KUEUE}/admission-gated-by": "example.com/gate"})
    says(typo, "LocalQueue gpsu doesn't exist): correct the label")
    says(large, "ask for less, set minWorkers")
    says(gated, "example.com/gate")

    large.edit(minWorkers=2)
    says(large, "training on 2 of 3 workers: the queue had quota for no more")
    assert large.passes_step(3)["readyWorkers"] == 2
    namespace.kubectl("annotate", "mnist", "gated", f"{KUEUE}/admission-gated-by-")
    says(gated, "insufficient unused quota")


def test_failure_preemption_and_deactivation_cost_a_run_no_place_and_no_step(namespace):
    make_queue(namespace, 2)
    namespace.create("WorkloadPriorityClass", namespace.name, api_version=API, value=10)
    first = submit(namespace, "first")
    first.passes_step(3)
    later = submit(namespace, "later", workers=1)  # the quota of one failed pod would do for it
    says(later, "insufficient unused quota")

    namespace.kubectl("delete", "pod", first.pods()[1]["metadata"]["name"], "--wait=false")
    first.passes_step(first.status["progress"]["step"] + 3, attempt=1)
    urgent = submit(namespace, "urgent", labels={f"{KUEUE}/priority-class": namespace.name}, steps=3)
    urgent.succeeds()
    step = first.passes_step(first.status["progress"]["step"] + 3, attempt=2)["progress"]["step"]
    assert {status["reason"] for _, status in later.history} <= {"Creating", "Queued"}

    set_active(first, False)
    status = says(first, "set that Workload's spec.active to true")
    assert status["reason"] == "Deactivated"
    assert status["progress"]["step"] == status["checkpoint"]["step"] >= step
    later.reaches(phase="Running")
    later.delete()
    set_active(first, True)
    assert first.passes_step(step + 10, attempt=3)["restarts"] == 0
    assert never_went_back_to_0(first)


def test_run_that_the_default_queue_claims_unasked_keeps_its_step_when_deactivated(namespace):
    make_queue(namespace, 2)
    run = submit(namespace, "unasked", queue=None)
    step = run.passes_step(3)["progress"]["step"]
    set_active(run, False)
    assert run.reaches(reason="Deactivated")["progress"]["step"] >= step
    set_active(run, True)
    run.passes_step(step + 20, attempt=1)
    assert never_went_back_to_0(run)


def test_server_of_the_default_claim_counts_in_the_quota_and_goes_with_the_runs_end(namespace):
    make_queue(namespace, 12)  # ten of them for the server
    run = submit(namespace, "served", storage={"claimTemplate": {}}, steps=60)
    assert run.passes_step(1)["storage"]["served"]
    later = submit(namespace, "later", workers=1)
    says(later, "insufficient unused quota")
    assert workload_of(run)  # none of the server's own
    run.succeeds()
    until(lambda: not parts_of_server(run), "removal of what served the claim")
    later.reaches(phase="Running")


def test_run_does_without_a_node_and_grows_back_within_its_quota(namespace):
    make_queue(namespace, 3)
    node, _ = without_the_leader()
    namespace.kubectl("cordon", node)
    try:
        run = submit(namespace, "elastic", workers=4, minWorkers=2, podTemplate=APART)
        says(run, "training on 2 of 4 workers: no node has room")
    finally:
        namespace.kubectl("uncordon", node)
    run.wait(lambda status: "training on 3 of 4 workers: the queue had" in status["message"])
    assert workload_of(run)  # one, all along


def test_topology_holds_over_a_restart_and_a_lost_node_costs_no_place(namespace):
    host, name = "kubernetes.io/hostname", namespace.name
    dead, (left, right) = without_the_leader()
    namespace.create("Topology", name, api_version=API, spec={"levels": [{"nodeLabel": host}]})
    flavor = {"nodeLabels": {name: "true"}, "topologyName": name}
    namespace.create("ResourceFlavor", name, api_version=API, spec=flavor)
    namespace.kubectl("label", "node", dead, f"{name}=true")
    make_queue(namespace, 2, flavor=name)
    run = submit(namespace, "close", annotations={f"{KUEUE}/podset-required-topology": host})
    run.has_checkpoint()
    namespace.kubectl("label", "node", left, right, f"{name}=true")
    later = submit(namespace, "later", workers=1)

    def nodes(attempt):
        return {pod["spec"]["nodeSelector"][host] for pod in run.pods(attempt)}

    namespace.kubectl("delete", "pod", run.pods()[0]["metadata"]["name"], "--wait=false")
    step = run.passes_step(run.status["progress"]["step"] + 3, attempt=1)["progress"]["step"]
    assert nodes(1) == {dead}
    with outage("stop", dead):
        until(lambda: run.status["attempt"] > 1, "end of the attempt")
        status = run.wait(
            lambda each: each["phase"] == "Running" and each["progress"]["step"] > step + 30, 120
        )
        assert nodes(status["attempt"]) in ({left}, {right})
    assert {status["reason"] for _, status in later.history} <= {"Creating", "Queued"}
