"""Runs that want more GPUs than there are."""

import pytest

from tests.cluster.kube import ungate, until
from tests.cluster.node import GPU
from tests.cluster.recipes import GATED, brief, paced

pytestmark = pytest.mark.usefixtures("three_gpus")
# The GPUs are fake, so a worker holds one and trains on the CPU.
ONE_GPU = {"limits": {GPU: 1}}


@pytest.mark.long
def test_six_two_worker_runs_share_three_gpus(namespace):
    """From the worst start: three runs hold one GPU each, so that none of them can begin."""
    spec = paced(0, steps=3, resources=ONE_GPU, storage={"none": {}})
    gated = spec | {"podTemplate": GATED}
    holders = [namespace.run(f"run-{number}", gated) for number in range(3)]
    for run in holders:
        ungate(run.all_pods(2)[0])
        until(lambda run=run: "nodeName" in run.pods()[0]["spec"], "GPU for the first worker")
    runs = holders + [namespace.run(f"run-{number}", spec) for number in range(3, 6)]

    def all_have_ended():
        for pod in namespace.get("pods")["items"]:
            if pod["spec"].get("schedulingGates"):
                ungate(pod)
        return all("completionTime" in run.status for run in runs)

    until(all_have_ended, "end of all six", seconds=400, every=2)  # the start timeout is 900 s
    assert [(run.status["phase"], run.status["restarts"]) for run in runs] == 6 * [("Succeeded", 0)]
    assert {cause for run in runs for cause in run.status["restartsByCause"]} == {"Yielded"}
    assert runs[0].status["attempt"] == 0  # the oldest never yields


def test_younger_run_makes_way_for_an_older_one(namespace):
    older = namespace.run("a-older", brief(workers=2, resources=ONE_GPU, suspend=True))
    younger = namespace.run("b-younger", brief(workers=4, resources=ONE_GPU))  # would hold all three for good
    younger.reaches(reason="Unschedulable")
    older.edit(suspend=False)
    assert "make way for the older run a-older" in younger.reaches(reason="Yielded")["message"]
    older.succeeds()
    assert younger.status["restarts"] == 0


def test_partly_placed_run_gives_its_gpus_back_and_tries_again(namespace):
    spec = brief(workers=2, resources={"limits": {GPU: 2}}, recovery={"startTimeoutSeconds": 5})
    run = namespace.run("too-big", spec)
    status = run.reaches(reason="StartTimeout")
    assert (status["phase"], status["restarts"]) == ("Pending", 0)
    until(lambda: all(pod["status"]["phase"] == "Failed" for pod in run.pods(attempt=0)), "free GPUs")
    # The unplaced pod lingers until the pod collector's next round, which can outlast the second attempt.
    until(lambda: any(each["attempt"] == 1 and "jobName" in each for _, each in run.history), "new attempt")


def test_gpu_run_never_quietly_trains_on_the_cpu(namespace):
    run = namespace.run("no-gpu", brief(gpusPerWorker=1, recovery={"maxRestarts": 0}))
    assert run.reaches(phase="Failed")["reason"] == "GpuUnavailable"
    assert run.pods()[0]["spec"]["containers"][0]["resources"]["limits"] == {GPU: "1"}


def test_runs_that_a_quota_leaves_half_created_do_not_wait_for_each_other(namespace):
    spec = brief(workers=2)
    namespace.create("ResourceQuota", "pods", spec={"hard": {"pods": "1"}})
    until(lambda: namespace.get("resourcequota", "pods").get("status"), "quota")
    older, younger = namespace.run("a-older", spec | {"suspend": True}), namespace.run("b-younger", spec)
    younger.reaches(reason="PodsRefused")
    older.edit(suspend=False)
    assert "fit into the quota, and they make way for" in younger.reaches(reason="Yielded")["message"]
    older.all_pods(1)
