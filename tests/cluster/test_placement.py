"""Runs that go on with the nodes that are left, and runs that keep away from a bad one."""

import json

import pytest

from mnist_api.names import SPARE_LABEL
from tests.cluster.kube import until
from tests.cluster.node import NODES, outage, without_the_leader
from tests.cluster.user import User


@pytest.mark.alone
@pytest.mark.long
def test_run_of_three_loses_a_node_goes_on_with_two_and_grows_back(namespace, tmp_path):
    user = User(namespace, tmp_path)
    run = user.script("counting.py", workers=3, minWorkers=2, checkpoint={"everySteps": 4})
    run.has_checkpoint()
    with outage("stop", without_the_leader()[0]):
        status = run.wait(lambda status: status["phase"] == "Running" and status.get("size") == 2)
        assert status["message"].startswith("training on 2 of 3 workers: no node has room")
        assert status["display"]["ready"].endswith("/3")
        [spare] = until(lambda: namespace.get("pods", "-l", SPARE_LABEL)["items"], "spare pod")
        assert spare["status"]["phase"] == "Pending"
    run.wait(lambda status: status["message"] == "training on 3 workers")
    (run.path / "work/hurry").touch()

    counts = json.loads((user.work_of(run) / "counts.json").read_text())
    assert [set(epoch) for epoch in counts["seen"]] == [{1}, {1}]
    assert min(counts["steps_by_size"][2:]) > 0
    assert (run.status["restarts"], run.status["restartsByCause"]) == (0, {"NodeLost": 1, "Resized": 2})
    assert not namespace.get("jobs", "-l", SPARE_LABEL)["items"]


def test_run_whose_worker_always_crashes_on_the_node_that_the_scheduler_prefers_succeeds_elsewhere(
    namespace, tmp_path
):
    bad = NODES[-1]
    # Other tests run beside this one, so a preference stands in for being the emptiest.
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [bad]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
    fields = {
        "workers": 1,
        "podTemplate": {"spec": {"affinity": {"nodeAffinity": preferred}}},
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    }
    run = User(namespace, tmp_path).script("allergic.py", bad, **fields)
    status = run.succeeds()
    assert (status["avoidedNodes"], status["lastFailure"]["node"]) == ([bad], bad)
    assert status["restartsByCause"]["Killed"] == status["restarts"] >= 2
    assert run.pods(status["attempt"])[0]["spec"]["nodeName"] != bad
    assert [bad in each["message"] for each in run.events() if each["reason"] == "NodeAvoided"] == [True]
