"""Whatever holds a run up or ends it is named in one line, and in one Event, within 15 s."""

import json
import time
from datetime import datetime

import pytest

from tests.cluster.kube import kubectl, manifest, needs_native, until
from tests.cluster.recipes import APART, brief, helper_container, paced, slow_at_first

SECONDS = 15


def is_named(run, reason, *words, seconds=SECONDS):
    status = run.wait(
        lambda status: status["reason"] == reason and all(word in status["message"] for word in words),
        seconds,
    )
    row = run.namespace.kubectl("get", "mnist", run.name, "-o", "wide", "--no-headers").stdout
    assert reason in row.split()
    events = until(lambda: [event for event in run.events() if event["reason"] == reason], "Event")
    assert [event["type"] for event in events] == ["Warning"]
    return status


def clears(run):
    run.wait(lambda status: status["reason"] in ("StartingWorkers", "Training", "Completed"))


@pytest.mark.usefixtures("three_gpus")
def test_too_many_gpus(namespace):
    run = namespace.run("gpus", brief(gpusPerWorker=4))
    is_named(run, "Unschedulable", "worker 0", "Insufficient nvidia.com/gpu", "gpusPerWorker")


@pytest.mark.alone
def test_selector_and_taint(namespace):
    run = namespace.run("placed", brief(nodeSelector={"pool": "gpu"}))
    is_named(run, "Unschedulable", "worker 0", "spec.nodeSelector")
    try:
        kubectl("taint", "node", "--all", "reserved=yes:NoSchedule")
        is_named(namespace.run("tainted", brief()), "Unschedulable", "untolerated taint", "spec.tolerations")
        namespace.kubectl("delete", "mnist", "tainted")
        run.edit(nodeSelector=None, tolerations=[{"key": "reserved", "operator": "Exists"}])
        run.succeeds()
    finally:
        kubectl("taint", "node", "--all", "reserved-")


def test_image_that_cannot_be_pulled(namespace):
    run = namespace.run("image", brief(image="localhost/absent:1"))
    is_named(run, "ImagePullFailed", "worker 0", "localhost/absent:1", "spec.image")
    run.edit(image=None)
    assert run.succeeds()["restarts"] == 0


def test_missing_secret_and_config_map(namespace):
    variable = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}
    secret = namespace.run("secret", brief(env=[variable]))
    config_map = namespace.run(
        "config-map", brief(recipe={"maxSteps": 3, "code": {"configMapName": "absent"}})
    )
    is_named(secret, "SecretMissing", "worker 0", '"absent"', "create it")
    is_named(config_map, "ConfigMapMissing", "worker 0", '"absent"', "create it")
    namespace.create("Secret", "absent", stringData={"a": "b"})
    namespace.create("ConfigMap", "absent")
    clears(secret)
    clears(config_map)


def test_claims_that_are_missing_unbound_or_not_shared(namespace):
    unbound = namespace.run("unbound", brief(storage={"claimTemplate": {"storageClassName": "absent"}}))
    missing = namespace.run("missing", brief(storage={"claimName": "runs"}))
    private = {"claimTemplate": {"accessModes": ["ReadWriteOncePod"]}}
    is_named(namespace.run("private", brief(workers=2, storage=private)), "ClaimNotShared", "ReadWriteMany")
    is_named(missing, "ClaimMissing", "no claim runs")
    is_named(unbound, "ClaimUnbound", '"absent" not found')
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create("PersistentVolumeClaim", "runs", spec=claim)
    clears(missing)


def test_workers_that_need_a_node_each_cannot_mount_a_read_write_once_claim(namespace):
    needs_native()  # kind's nodes share every volume
    mounted = {"claimTemplate": {"accessModes": ["ReadWriteOnce"]}}
    run = namespace.run("spread", brief(workers=2, storage=mounted, podTemplate=APART))
    is_named(run, "ClaimNotShared", "keeps all workers on one node", "ReadWriteMany claim or S3")


def test_run_whose_claim_is_gone_never_starts_from_step_0(namespace):
    run = namespace.run("bereft", slow_at_first(workers=1))
    run.has_checkpoint()
    name = run.status["storage"]["claimName"]
    namespace.kubectl("delete", "pvc", name, "--wait=false")
    run.edit(env=None)
    step = is_named(run, "ClaimMissing", f"claim {name} is being deleted")["checkpoint"]["step"]
    namespace.kubectl("delete", "pods", "--all")
    is_named(run, "ClaimMissing", f"no claim {name}", f"checkpoint of step {step}")
    assert not namespace.get("pvc")["items"]

    empty = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create("PersistentVolumeClaim", name, spec=empty)
    status = run.reaches(phase="Failed")
    assert (status["reason"], f"had saved step {step}" in status["message"]) == ("CheckpointRefused", True)


def test_init_container_that_never_ends_is_named_and_timed_out(namespace):
    template = {"spec": {"initContainers": [helper_container("wait")], "terminationGracePeriodSeconds": 1}}
    run = namespace.run("init", brief(podTemplate=template))
    run.wait(lambda status: "worker 0 waits for its init container wait" in status["message"])
    run.edit(recovery={"startTimeoutSeconds": 5})
    status = is_named(run, "StartTimeout", "init container wait", "5 s")
    assert (status["attempt"], status["restarts"]) == (1, 0)
    until(
        lambda: run.pods(attempt=0)[0]["status"]["phase"] == "Failed", "end of the pod, which keeps its log"
    )


def test_pods_that_an_admission_rule_refuses(namespace):
    run = namespace.run("root", brief(podTemplate={"spec": {"securityContext": {"runAsNonRoot": False}}}))
    is_named(run, "PodsRefused", "violates PodSecurity", "runAsNonRoot")
    run.edit(podTemplate=None)
    clears(run)


def test_misspelt_pod_template(namespace):
    run = namespace.run("misspelt", brief(podTemplate={"spec": {"nodeSelecter": {"a": "b"}}}))
    is_named(run, "CreateRefused", "nodeSelecter")
    run.edit(podTemplate=None)
    clears(run)


def test_spec_too_deep_to_read_does_not_stop_the_operator(namespace):
    deep = '{"a": ' * 2000 + "1" + "}" * 2000
    body = json.dumps(manifest("deep", {"podTemplate": "DEEP"})).replace('"DEEP"', deep)
    path = f"/apis/training.mnist.dev/v1/namespaces/{namespace.name}/mnisttrainings"
    namespace.stop_recording()  # which could not read it either
    kubectl("create", "--raw", path, "-f", "-", given=body)
    namespace.kubectl("wait", "mnist/deep", "--for=jsonpath={.status.reason}=InvalidSpec", "--timeout=60s")


def test_rendezvous_that_never_completes(namespace):
    no_dns = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}}
    run = namespace.run("apart", brief(workers=2, podTemplate=no_dns, recovery={"maxRestarts": 0}))
    run.wait(lambda status: "activeSince" in status)
    is_named(run, "RendezvousPending", "worker 1", "DNS")
    run.edit(recovery={"startTimeoutSeconds": 5})
    assert run.reaches(phase="Failed")["reason"] == "RendezvousTimeout"
    run.holds_nothing()


@pytest.mark.parametrize(
    ("fault", "max_restarts", "restarts", "reason", "words"),
    [
        (
            "exception",
            0,
            0,
            "Exception",
            ["worker 1", "ValueError", "the model is <b>broken</b>", "models.py"],
        ),
        ("memory", 0, 0, "OutOfMemory", ["worker 1", "limit 1Gi", "spec.resources.limits.memory"]),
        ("gpu", 3, 1, "GpuOutOfMemory", ["worker 1", "twice at the same step"]),
    ],
)
def test_worker_that_failed_first_is_named(namespace, fault, max_restarts, restarts, reason, words):
    limits = {"resources": {"limits": {"memory": "1Gi"}}, "recovery": {"maxRestarts": max_restarts}}
    run = namespace.run("failing", paced(0, model_args={"fault": fault}, **limits))
    status = run.reaches(phase="Failed")
    seen = time.time()
    assert (status["reason"], status["restarts"], status["lastFailure"]["worker"]) == (reason, restarts, 1)
    assert [word for word in words if word not in status["message"]] == []
    assert "PeerLost" not in [each["reason"] for _, each in run.history]
    until(
        lambda: [event["reason"] for event in run.events()].count(reason) == restarts + 1,
        "Event for each failure",
    )

    run.holds_nothing()
    node = run.pods(attempt=restarts)[1]["spec"]["nodeName"]
    assert (status["lastFailure"]["node"], f"node {node}" in status["message"]) == (node, True)
    death = run.pods(attempt=restarts)[1]["status"]["containerStatuses"][0]["state"]["terminated"][
        "finishedAt"
    ]
    assert seen - datetime.fromisoformat(death).timestamp() <= SECONDS
