"""Runs that train under the newest release outlive the upgrade of the chart, and faults after it."""

import random
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.cluster.kube import ROOT, SYSTEM, Namespace, until
from tests.cluster.node import operator_is_back, operator_pods
from tests.cluster.plugin import Plugin
from tests.soak.campaign import CODE, KINDS
from tests.soak.cluster import ClusterRun

_PACE = 0.3


def soak(folder, *, release):
    """The chart of `release` is installed, and the nodes have this checkout's images too."""
    namespace, chance = Namespace(f"upgrade-{secrets.token_hex(3)}"), random.Random(0)

    def undisturbed_weights(kind):
        return ClusterRun(namespace, kind, f"{kind}-undisturbed", 0).finish()

    def disturb(each):
        for fault in ("rank killed", "worker evicted"):
            until(lambda: each.disturb(fault, chance), f"pod of {each.run.name}")  # noqa: B023
            each.recover()
        assert _tags(each.run.pods()) == {release}

    try:
        namespace.kubectl("create", "configmap", "soaked", "--from-file", CODE / "soaked.py")
        with ThreadPoolExecutor(len(KINDS)) as pool:
            undisturbed = list(pool.map(undisturbed_weights, KINDS))
            runs = [ClusterRun(namespace, kind, kind, _PACE) for kind in KINDS]
            before = [_uids(each.run.pods()) for each in runs]
            _upgrade(release)
            for each, pods in zip(runs, before, strict=True):
                each.run.passes_step(each.run.status["progress"]["step"] + 10)
                assert (_uids(each.run.pods()), each.run.status["restarts"]) == (pods, 0)
            list(pool.map(disturb, runs))
            assert list(pool.map(ClusterRun.finish, runs)) == undisturbed, "other weights"
        for each in runs:
            assert (each.run.status["attempt"], each.run.status["restartsInPlace"]) == (1, 1), each.run.status
            Plugin(namespace, folder)("fetch", each.run.name)
            assert (folder / each.run.name / "result.json").exists()
    finally:
        namespace.stop_recording()  # the runs stay, to be looked at after a failure
    return f"{len(runs)} runs of {release} kept their pods, and ended with the undisturbed weights"


def _upgrade(release):
    assert _tags(operator_pods()) == {release}
    chart = "mnist-operator", ROOT / "charts/mnist-operator", f"--namespace={SYSTEM}"
    values = "--reset-then-reuse-values", "--set=image.tag=dev"
    subprocess.run(["helm", "upgrade", "--force-conflicts", *chart, *values], check=True, capture_output=True)
    operator_is_back()
    until(lambda: _tags(operator_pods()) == {"dev"}, "end of the earlier operator")


def _tags(pods):
    return {pod["spec"]["containers"][0]["image"].rpartition(":")[2] for pod in pods}


def _uids(pods):
    return [pod["metadata"]["uid"] for pod in pods]
