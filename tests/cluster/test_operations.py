"""The installed chart: its rights, and what its operator's deaths and upgrades do to a run."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.cluster.kube import ROOT, SYSTEM, get, kubectl, needs_native, until
from tests.cluster.node import leader, main_process, operator_is_back, operator_pods
from tests.cluster.recipes import brief, paced

CHART = ROOT / "charts/mnist-operator"
RELEASE = "mnist-operator"
CRD = "crd/mnisttrainings.training.mnist.dev"
OPERATOR = f"system:serviceaccount:{SYSTEM}:{RELEASE}"


def helm(*args, given=None):
    done = subprocess.run(
        ["helm", "-n", SYSTEM, *map(str, args)], input=given, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def holder():
    return get("lease", "-n", SYSTEM, RELEASE)["spec"].get("holderIdentity")


def settled():
    operator_is_back()
    until(
        lambda: len(get("pods", "-n", SYSTEM, "-l", "app.kubernetes.io/component=operator")["items"]) == 2,
        "rollout",
    )


@pytest.fixture
def upgrade():
    """Upgrades the release with more values, and puts the old ones back afterwards."""
    values = helm("get", "values", RELEASE, "-o", "json")

    def with_values(*options):
        helm("upgrade", "--install", RELEASE, CHART, "--force-conflicts", "-f", "-", *options, given=values)
        settled()

    yield with_values
    with_values()


@pytest.mark.alone
def test_run_is_untouched_by_a_killed_leader_an_api_restart_an_upgrade_and_an_uninstall(namespace, upgrade):
    needs_native()
    run = namespace.run("steady", paced(0.2, steps=100_000))
    run.passes_step(1)

    def identities():
        return [
            (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["state"]) for pod in run.pods()
        ]

    def goes_on():
        status = run.passes_step(namespace.get("mnist", "steady")["status"]["progress"]["step"] + 1)
        assert (status["reason"], status["readyWorkers"], status["restartsByCause"]) == ("Training", 2, {})
        assert identities() == before

    before, image = identities(), run.pods()[0]["spec"]["containers"][0]["image"]
    old = holder()
    os.kill(main_process(leader()), signal.SIGKILL)
    until(lambda: holder() != old, "takeover", seconds=20)
    goes_on()

    pid_file = Path(os.environ["KUBECONFIG"]).with_name("kube-apiserver.pid")
    server = pid_file.read_text()
    os.kill(int(server), signal.SIGKILL)
    until(lambda: pid_file.read_text() != server, "new API server")
    until(lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0, "API server")
    goes_on()

    columns = "/spec/versions/0/additionalPrinterColumns"
    kubectl("patch", CRD, "--type=json", "-p", json.dumps([{"op": "remove", "path": columns}]))
    old_pods = {pod["metadata"]["uid"] for pod in operator_pods()}
    upgrade("--set=defaults.image=localhost/absent:2")
    assert not old_pods & {pod["metadata"]["uid"] for pod in operator_pods()}
    assert get(CRD)["spec"]["versions"][0]["additionalPrinterColumns"]
    goes_on()
    assert {each["phase"] for _, each in run.history[-5:]} == {"Running"}

    helm("uninstall", RELEASE)
    until(lambda: not get("pods", "-n", SYSTEM)["items"], "removal of the operator")
    assert identities() == before
    assert any(run.path.glob("checkpoints/*/*.ckpt"))
    upgrade("--set=defaults.image=localhost/absent:2", f"--set=watchNamespaces={{{namespace.name}}}")
    goes_on()
    assert not may(OPERATOR, "list", "pods", "default")
    run.edit(workers=1)  # its next attempt keeps the image that it was created with
    assert run.all_pods(1, attempt=1)[0]["spec"]["containers"][0]["image"] == image


def may(user, verb, resource, namespace):
    resource, _, subresource = resource.partition("/")
    question = [
        "auth",
        "can-i",
        verb,
        resource,
        f"--subresource={subresource}",
        "-n",
        namespace,
        f"--as={user}",
    ]
    answer = kubectl(*question, check=False).stdout.split()[0]
    return {"yes": True, "no": False}[answer]


def test_operator_may_do_its_work_and_no_more():
    allowed = ["create jobs", "patch pods", "create networkpolicies", "update mnisttrainings/status"]
    denied = [
        *(
            "get secrets",
            "list secrets",
            "delete secrets",
            "delete networkpolicies",
            "get configmaps",
            "create pods/exec",
            "get pods/exec",
            "get pods/log",
        ),
        *(
            "create pods",
            "update jobs",
            "delete persistentvolumeclaims",
            "update mnisttrainings",
            "get leases",
        ),
        *("delete mnisttrainings", "create serviceaccounts/token", "create rolebindings"),
        *("patch nodes", "update nodes", "delete nodes", "get nodes/proxy"),
    ]
    assert [each for each in allowed + denied if may(OPERATOR, *each.split(), "default")] == allowed


def test_built_in_roles_cover_runs(namespace):
    for role in ("view", "edit", "admin"):
        namespace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    acts = [
        "list mnisttrainings",
        "create mnisttrainings",
        "patch mnisttrainings/scale",
        "update mnisttrainings/status",
    ]
    for role, count in (("view", 1), ("edit", 3), ("admin", 3)):
        assert [each for each in acts if may(role, *each.split(), namespace.name)] == acts[:count]


@pytest.mark.alone
def test_operator_leaves_alone_what_it_does_not_own_and_writes_nothing_when_idle(namespace):
    run = namespace.run("owner", brief(suspend=True))
    run.reaches(phase="Suspended")
    labels = {"training.mnist.dev/uid": run.uid, "training.mnist.dev/attempt": "7"}
    pod = {"restartPolicy": "Never", "containers": [{"name": "trainer", "image": "localhost/pause:1"}]}
    stranger = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "stranger", "labels": labels, "annotations": {"training.mnist.dev/shape": "x"}},
        "spec": {"suspend": True, "completions": 1, "template": {"spec": pod}},
    }
    namespace.kubectl("create", "-f", "-", given=stranger)
    run.edit(suspend=False, podRetentionSeconds=0)
    run.succeeds()
    until(
        lambda: [job["metadata"]["name"] for job in namespace.get("jobs")["items"]] == ["stranger"],
        "clean-up",
    )
    (policy,) = namespace.get("networkpolicies")["items"]
    assert policy["spec"]["podSelector"] == {"matchLabels": {"training.mnist.dev/uid": run.uid}}

    # A new leader looks at every run afresh, and must find nothing to write.
    version, old = namespace.get("mnist", "owner")["metadata"]["resourceVersion"], holder()
    began = time.monotonic()
    kubectl("delete", "pod", "-n", SYSTEM, leader()["metadata"]["name"], "--wait=false")
    until(lambda: holder() not in (old, None), "takeover")
    assert time.monotonic() - began < 12  # the Lease was handed back, not waited out
    namespace.run("later", brief(suspend=True)).reaches(phase="Suspended")
    assert namespace.get("mnist", "owner")["metadata"]["resourceVersion"] == version
    settled()


@pytest.mark.parametrize("values", sorted(CHART.glob("values*.yaml")), ids=lambda path: path.name)
def test_values_file_passes_a_server_side_dry_run(values):
    # The Prometheus Operator's kinds do not exist on this node.
    text = helm("template", RELEASE, CHART, "--skip-tests", "-f", values)
    known = "\n---\n".join(part for part in text.split("\n---\n") if "monitoring.coreos.com" not in part)
    options = ["--server-side", "--force-conflicts", "--dry-run=server", "--warnings-as-errors"]
    assert "deployment.apps/mnist-operator" in kubectl("apply", *options, "-f", "-", given=known).stdout


def test_helm_test_trains_in_the_restricted_namespace():
    labels = get("namespace", SYSTEM)["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    assert "Succeeded" in helm("test", RELEASE)
    until(lambda: not get("mnist", "-n", SYSTEM)["items"], "removal of the test's run")
