"""The Python client, sweeps, tracking and tidying up, against real runs."""

import json
import os
import re
import shutil
import subprocess
import tarfile

import nbformat
import pytest
from nbclient import NotebookClient

from mnist_client import Client
from tests.cluster.kube import PATIENCE, ROOT, Run, kubectl, needs_native, until
from tests.cluster.node import GATEWAY
from tests.cluster.plugin import Plugin
from tests.cluster.recipes import SHARED, helper_container, paced
from tests.installs import install_without_extras
from tests.mlflow_server import MlflowServer, pairs


@pytest.fixture
def plugin(namespace, tmp_path):
    return Plugin(namespace, tmp_path)


@pytest.fixture
def at_home(namespace, tmp_path, monkeypatch):
    """As a user whose context names the namespace. Their kubeconfig is not the test's."""
    shutil.copy(os.environ["KUBECONFIG"], config := tmp_path / "kubeconfig")
    kubectl("config", f"--kubeconfig={config}", "set-context", "--current", f"--namespace={namespace.name}")
    monkeypatch.setenv("KUBECONFIG", str(config))
    monkeypatch.chdir(tmp_path)


def names(namespace, kind):
    found = namespace.get(kind)["items"]
    return {each["metadata"]["name"] for each in found if "deletionTimestamp" not in each["metadata"]}


@pytest.mark.long
def test_notebook_sweeps_plots_and_fetches_the_best(namespace, at_home, tmp_path):
    notebook = nbformat.read(ROOT / "examples/sweep.ipynb", as_version=4)
    NotebookClient(notebook, timeout=PATIENCE, kernel_name="python3").execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    (board,) = [
        each["text/plain"]
        for each in shown
        if "rates-3" in each.get("text/html", "") and "step" in each["text/plain"]
    ]
    assert board.count("Succeeded") == 4
    assert sum("image/png" in each for each in shown) == 1
    results = [versions[-1][1]["status"].get("result") for versions in namespace.versions.values()]
    best = max(filter(None, results), key=lambda result: result["validationAccuracy"])
    assert json.loads((tmp_path / "best/result.json").read_text()) == best
    assert names(namespace, "mnist") == names(namespace, "pvc") == set()


def test_examples_of_the_manual_run(namespace, at_home, tmp_path, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks, variables = re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.S), {}
    assert len(blocks) == 5
    for block in blocks:
        exec(block, variables)
    printed = capsys.readouterr().out
    assert variables["history"].step.tolist() == list(range(1, 129))
    assert variables["best"].values == {"--lr": 0.01}
    assert ("'weights.pt'" in printed, "\n[]\n" in printed, "\n50 " in printed) == (True, True, True)
    assert names(namespace, "mnist") == names(namespace, "pvc") == set()
    assert not any(name.startswith("mnist-code") for name in names(namespace, "configmaps"))


IN_A_POD = """
import os, pathlib, shutil, time
from mnist_client import Client, MnistError

assert shutil.which("kubectl") is None
pathlib.Path("project").mkdir()
pathlib.Path("project/large").write_bytes(large := os.urandom(3_000_000))
pathlib.Path("project/train.py").write_text('''
import time, mnist_runtime
print("hello", flush=True)
mnist_runtime.log(answer=42)
time.sleep(20)
''')
client = Client()
run = client.submit("inside", code="project", command=["python", "train.py"])
assert next(line.text for line in run.lines(follow=True) if "hello" in line.text) == "hello"
while not (rows := run.history()):
    time.sleep(1)
assert (rows[0]["answer"], run.status.phase) == (42, "Running")
assert run.wait().result.metrics == {"answer": 42}
assert "[worker 0] hello" in run.logs()
assert (run.fetch() / "work/large").read_bytes() == large
for wrong in (lambda: client.submit("inside"), lambda: client.get("insid"), Client("default").list):
    try:
        wrong()
    except MnistError as error:
        print(error)
run.delete(files=True)
print(client.list())
"""


def test_client_works_in_a_pod_with_a_service_account_and_no_kubectl(namespace, tmp_path):
    _, site = install_without_extras(tmp_path / "venv")
    with tarfile.open(tmp_path / "site.tar", "w", dereference=True) as archive:
        archive.add(site, "site")
    namespace.kubectl("create", "serviceaccount", "user")
    namespace.kubectl(
        "create", "rolebinding", "user", "--clusterrole=edit", f"--serviceaccount={namespace.name}:user"
    )
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    pod = {"serviceAccountName": "user", "securityContext": security, "terminationGracePeriodSeconds": 0}
    namespace.create("Pod", "notebook", spec=pod | {"containers": [helper_container("main")]})
    namespace.kubectl("wait", "--for=condition=Ready", "pod/notebook", f"--timeout={PATIENCE}s")
    with (tmp_path / "site.tar").open("rb") as packed:
        unpack = "exec", "-i", "notebook", "--", "tar", "x", "-m", "-C", "/tmp"
        subprocess.run(["kubectl", "-n", namespace.name, *unpack], stdin=packed, check=True)
    python = "env", "PYTHONPATH=/tmp/site", "python", "-S", "-"  # so only with what the wheel requires
    said = namespace.kubectl("exec", "-i", "notebook", "--", *python, given=IN_A_POD).stdout.splitlines()
    assert "exists already" in said[0]
    assert said[1].endswith("did you mean inside?")
    assert ("(Forbidden)" in said[2], said[3]) == (True, "[]")


@pytest.mark.long
def test_sweep_shares_one_upload_and_nothing_is_left_after_tidying(plugin, namespace, tmp_path):
    rows = (f"{number % 2}," + ",".join([str(200 * (number % 2) + number % 7)] * 16) for number in range(200))
    (tmp_path / "data.csv").write_text(
        "label," + ",".join(f"p{each}" for each in range(16)) + "\n" + "\n".join(rows)
    )
    flags = "--dataset=data.csv", "--max-steps=3", f"--set=storage={json.dumps(SHARED)}"
    watched = plugin("submit", "s", *flags, "--sweep=seed=1,2", "--watch")
    assert watched.stderr.count("Sending 1 file") == 1
    assert {"s-0 Succeeded", "s-1 Succeeded"} <= {
        line.partition(":")[0] for line in watched.stdout.splitlines()
    }
    (claim,) = names(namespace, "pvc")
    assert plugin("compare", "s", "--sort-by=seed", "--reverse").stdout.split("\n")[1].split()[:2] == [
        "s-1",
        "2",
    ]

    plugin("submit", "more", "--init-from=s-1", "--dataset=data.csv", "--max-steps=1", "--watch")
    folder = Run(namespace, namespace.get("mnist", "s-0")).path
    assert "pass --yes" in plugin("delete", "s", "--files", code=1).stderr
    assert "Nothing was deleted" in plugin("delete", "s", "--files", given="n\n", code=1).stderr
    assert folder.exists()
    assert f"on claim {claim}" in plugin("delete", "s", "--files", given="y\n").stdout
    assert (folder.exists(), len(list(folder.parent.iterdir()))) == (False, 1)
    assert "nothing to delete" in plugin("prune").stderr

    plugin("submit", "plain", "--claim", claim, "--set=suspend=true")
    plugin("delete", "more", "--yes")
    (upload,) = json.loads(plugin("prune", "--yes", "-ojson").stdout)["items"]
    assert (upload["kind"], (folder.parents[1] / upload["name"]).exists()) == ("upload", False)

    # The claim still holds the model of `more`, so it does not go with another run's files.
    plugin("delete", "plain", "--files", "--yes")
    assert names(namespace, "pvc") == {claim}
    assert claim in plugin("prune", "--dry-run").stdout
    plugin("prune", given="yes\n")
    assert (names(namespace, "pvc"), "code" in names(namespace, "configmaps")) == (set(), True)


def test_deleted_run_is_resumed_by_its_name_and_a_live_one_is_deleted_from_s3(plugin, namespace, s3):
    first = namespace.run("first", paced(0.1, workers=1))
    saved = first.has_checkpoint()
    first.delete()
    until(lambda: not first.pods(), "end of the pods")
    client = Client(namespace.name)
    second = client.submit("second", spec=paced(0, workers=1), resume_from="first")
    assert second.wait(PATIENCE).result.resumed_from_step >= saved

    passing = {"claimTemplate": {"whenDeleted": "Delete"}}
    lender = client.submit("lender", max_steps=1, spec={"storage": passing}).wait(PATIENCE)
    borrower = client.submit("borrower", init_from="lender", spec={"suspend": True})
    owners = namespace.get("pvc", lender.status.storage.claim_name)["metadata"]["ownerReferences"]
    assert {each["name"] for each in owners} == {lender.name, borrower.name}

    live = namespace.run("live", paced(0.5, workers=1, storage=s3, checkpoint={"everySteps": 1}))
    live.has_checkpoint()
    assert client.get("live").history()[0]["step"] == 1
    stored = live.folder
    plugin("delete", "live", "--files", "--yes")
    until(lambda: not live.pods(), "end of the pods")
    assert stored.names("") == []


@pytest.mark.long
def test_tracking_outlasts_new_pods_and_an_outage_and_says_so(plugin, namespace, tmp_path):
    needs_native()
    server = MlflowServer(GATEWAY, tmp_path)
    namespace.create("Secret", "login", stringData={key: f"{value}\n" for key, value in server.login.items()})
    tracking = {"mlflow": {"uri": server.uri, "experiment": "e", "secretName": "login"}}

    def healthy(status):
        return (
            next(each["status"] for each in status["conditions"] if each["type"] == "TrackingHealthy")
            == "True"
        )

    try:
        run = namespace.run("tracked", paced(1, tracking=tracking, checkpoint={"everySteps": 3}))
        behind = run.wait(lambda status: not healthy(status) and status["phase"] == "Running")
        assert "tracking is behind" in behind["message"]
        run.has_checkpoint()
        namespace.kubectl("label", "mnist", "tracked", "team=vision")
        namespace.kubectl("delete", "pod", run.pods()[0]["metadata"]["name"], "--force", "--grace-period=0")
        server.start()
        run.wait(lambda status: healthy(status) and status["attempt"] == 1 and "runId" in status["tracking"])
        with server.frozen():
            run.edit(env=[])
            ended = run.succeeds()
        assert "`kubectl mnist track tracked` sends the rest" in ended["tracking"]["error"]
        assert plugin("track", "tracked").stdout.strip() == ended["tracking"]["url"]
        (found,) = server.runs("e")
        assert [step for step, _ in server.history(found, "loss")] == list(range(1, 201))
        assert (found["info"]["status"], pairs(found, "tags")["team"]) == ("FINISHED", "vision")
    finally:
        server.stop()
