"""Faults on three nodes: in the pods of three runs at once, and meanwhile in the nodes and the operator."""

import contextlib
import random
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from mnist_api.pod import STORAGE_MOUNT
from tests.cluster.kube import Namespace, until
from tests.cluster.node import NODES, first_step_time, heartbeat, leader, main_process, outage, rank_process
from tests.cluster.recipes import APART, SHARED
from tests.soak.campaign import CODE, DURING_RECOVERY, KINDS, Counts, Folder, hit, spec_of

_STEPS, _PACE = 3000, 0.3
_HANG_SECONDS = 600  # a restart may wait 5 minutes
POD_FAULTS = {"rank killed": 5, "rank frozen": 2, "worker killed": 1, "worker evicted": 2}
NODE_FAULTS = ("power loss", "operator killed", "partition", "operator killed")
_SHARE_OF_NODE_FAULTS = 0.22


class ClusterRun:
    def __init__(self, namespace, kind, name, pace):
        spec = spec_of(kind, _STEPS, command=("python", "soaked.py"), stall_seconds=20, save_seconds=3)
        spec["script" if kind == "script" else "recipe"]["code"] = {"configMapName": "soaked"}
        variables = {"PACE": str(pace), "HURRY": f"{STORAGE_MOUNT}/hurry"}
        spec["env"] = [{"name": key, "value": value} for key, value in variables.items()]
        self.run = namespace.run(name, spec | {"storage": SHARED, "podTemplate": APART})
        self.run.wait(lambda status: "firstStepTime" in status)
        self._path, self._last_fault = self.run.path, 0
        self.folder = Folder(self._path)

    def disturb(self, fault, chance):
        """Whether it hit."""
        pods = [each for each in self._pods() if not each["metadata"].get("deletionTimestamp")]
        if not pods:
            return False
        pod, before = chance.choice(pods), time.time()
        try:
            main, rank = main_process(pod), rank_process(pod)
        except (ValueError, OSError):  # it has no process
            return False
        if fault == "worker evicted":
            name, namespace = pod["metadata"]["name"], self.run.namespace
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            route = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
            has_hit = not namespace.kubectl(
                "create", "--raw", route, "-f", "-", given=eviction, check=False
            ).returncode
        elif fault == "worker killed":
            has_hit = hit(main, signal.SIGKILL)
        else:
            has_hit = _is_rank(rank, main) and hit(
                rank, signal.SIGKILL if fault == "rank killed" else signal.SIGSTOP
            )
        self._last_fault = before if has_hit else self._last_fault
        return has_hit

    def recover(self):
        published = self.folder.published

        def has_stepped():
            assert "completionTime" not in self.run.status, f"it has ended: {self.run.status}"
            first = next((pod for pod in self._pods() if pod["spec"]["hostname"].endswith("-0")), None)
            if first is None or first_step_time(first) <= self._last_fault:
                return False
            step = heartbeat(first).get("progress", {}).get("step") or published
            assert step >= published, f"{self.run.name} went back behind the checkpoint of step {published}"
            return True

        until(has_stepped, f"step of {self.run.name}", seconds=_HANG_SECONDS, every=1)
        self.folder.check_checkpoints()

    def finish(self):
        (self._path.parents[1] / "hurry").touch()
        self.run.reaches(_HANG_SECONDS, phase="Succeeded")
        self.folder.check_checkpoints()
        return self.folder.final_weights()

    def _pods(self):
        pods = self.run.pods(self.run.status["attempt"])
        return [pod for pod in pods if pod["status"]["phase"] == "Running" and "podIP" in pod["status"]]


def _is_rank(pid, main):
    """Not the supervisor, nor a fork server that has no rank at the moment."""
    with contextlib.suppress(psutil.Error):
        return main not in (pid, psutil.Process(pid).ppid())
    return False


def soak(faults, *, seed=0):
    namespace, counts = Namespace(f"soak-{secrets.token_hex(3)}"), Counts()
    node_faults = round(faults * _SHARE_OF_NODE_FAULTS)

    def disturb_pods(kind, wanted):
        chance, run, is_recovering = random.Random(f"{seed} {kind}"), runs[kind], False
        while wanted:
            if not is_recovering:
                run.recover()
            time.sleep(chance.uniform(0, 3 if is_recovering else 6))
            [fault] = chance.choices(list(POD_FAULTS), list(POD_FAULTS.values()))
            if run.disturb(fault, chance):
                counts.fault(fault, kind, during_recovery=is_recovering)
                print(f"{counts.faults.total()}: {fault} in {kind}", flush=True)
                wanted -= 1
            is_recovering = chance.random() < DURING_RECOVERY
        run.recover()

    def disturb_nodes():
        chance = random.Random(seed)
        for number in range(node_faults):
            fault, node = NODE_FAULTS[number % len(NODE_FAULTS)], chance.choice(NODES)
            time.sleep(chance.uniform(5, 15))
            if fault == "operator killed":
                until(kill_leader, "live operator", every=2)
            else:
                # Some end before Kubernetes notices, which takes it 20 s here.
                with outage("stop" if fault == "power loss" else "cut", node):
                    time.sleep(chance.uniform(5, 40))
            counts.fault(fault, "nodes and operator")
            print(f"{counts.faults.total()}: {fault}", flush=True)

    def kill_leader():
        with contextlib.suppress(ValueError, KeyError):  # its container has not come back yet
            return hit(main_process(leader()), signal.SIGKILL)
        return False

    def undisturbed_weights(kind):
        return ClusterRun(namespace, kind, f"{kind}-undisturbed", 0).finish()

    try:
        namespace.kubectl("create", "configmap", "soaked", "--from-file", CODE / "soaked.py")
        with ThreadPoolExecutor(len(KINDS) + 1) as pool:
            undisturbed = list(pool.map(undisturbed_weights, KINDS))
            runs = {kind: ClusterRun(namespace, kind, kind, _PACE) for kind in KINDS}
            shares = [len(range(index, faults - node_faults, len(KINDS))) for index in range(len(KINDS))]
            nodes = pool.submit(disturb_nodes)
            list(pool.map(disturb_pods, KINDS, shares))
            nodes.result()
            assert list(pool.map(ClusterRun.finish, runs.values())) == undisturbed, "other weights"
        for each in runs.values():
            status = each.run.status
            counts.add(
                {"runs": 1, "restarts in place": status["restartsInPlace"], "new attempts": status["attempt"]}
            )
            counts.add(status["restartsByCause"])
    finally:
        namespace.stop_recording()  # the runs stay, to be looked at after a failure
    return counts
