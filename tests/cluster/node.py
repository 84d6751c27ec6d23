"""Reaches behind Kubernetes, into the processes and the network of the throwaway cluster's nodes."""

import json
import os
import signal
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from mnist_api.names import METRICS_PORT, PROGRESS_ROUTE
from tests.cluster.kube import DRIVER, ROOT, SYSTEM, get, kubectl, needs_native, until
from tests.programs import is_spare

GATEWAY = "10.244.0.1"
GPU = "nvidia.com/gpu"
NODES = sorted(
    node["metadata"]["name"]
    for node in (get("nodes")["items"] if DRIVER else [])
    if node["status"]["nodeInfo"]["kubeletVersion"]
    if "node-role.kubernetes.io/control-plane" not in {each["key"] for each in node["spec"].get("taints", [])}
)
"""Those that have a kubelet, and take pods."""


def switch(action, node, *args):
    """stop, cut, slow or start, as in `hack/cluster node`."""
    needs_native()
    subprocess.run([ROOT / "hack/node/switch", action, node, *args], check=True)


@contextmanager
def outage(action, node):
    switch(action, node)
    try:
        yield
    finally:
        switch("start", node)
        operator_is_back()


@contextmanager
def dropped(chain, *match):
    """In the router between the nodes, which is also where the API server listens."""
    needs_native()
    subprocess.run(["iptables", "-A", chain, *match, "-j", "DROP"], check=True)
    try:
        yield
    finally:
        subprocess.run(["iptables", "-D", chain, *match, "-j", "DROP"], check=True)


@contextmanager
def frozen_api_server():
    needs_native()
    server = int(Path(os.environ["KUBECONFIG"]).with_name("kube-apiserver.pid").read_text())
    os.kill(server, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server, signal.SIGCONT)


def main_process(pod):
    """Every node's processes are in sight. A container's first is the oldest in its cgroup."""
    needs_native()
    container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    starts = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if container in (process / "cgroup").read_text():
                starts[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[19])
    return min(starts, key=lambda pid: (starts[pid], pid))


def rank_process(pod):
    """A training process of the pod: the last leaf below its main process."""
    pid = main_process(pod)
    while children := [each for each in _children(pid) if not is_spare(each)]:
        pid = children[-1]
    return pid


def _children(pid):
    lists = (each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children"))
    return [int(each) for each in " ".join(lists).split()]


def throttle(pod, cores):
    """From outside, as a hot or crowded node would. The pod sees no limit of its own."""
    needs_native()
    container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    [group] = Path("/sys/fs/cgroup/cpu").resolve().rglob(container)
    (group.parent / "cpu.cfs_quota_us").write_text(str(round(100_000 * cores) if cores else -1))


def ip(pod, *args):
    subprocess.run(["nsenter", "--target", str(main_process(pod)), "--net", "ip", *args], check=True)


def drop_packets(pod, peer):
    """Silently, as a failed switch would: frames go to a hardware address that nobody has."""
    nobody = "02:00:00:00:00:99"
    ip(pod, "route", "replace", peer["status"]["podIP"], "dev", "eth0")  # also if it is on another node
    ip(
        pod,
        "neighbour",
        "replace",
        peer["status"]["podIP"],
        "lladdr",
        nobody,
        "dev",
        "eth0",
        "nud",
        "permanent",
    )


def page_of(pod, port, route, seconds=30):
    needs_native()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{pod['status']['podIP']}:{port}{route}", timeout=seconds) as answer:
        return answer.read()


def heartbeat(pod):
    """Straight from the pod, for tests that must act sooner than status would let them."""
    try:
        return json.loads(page_of(pod, METRICS_PORT, PROGRESS_ROUTE, seconds=2))
    except OSError:
        return {}


def first_step_time(pod):
    """Of its current round, or 0."""
    text = heartbeat(pod).get("firstStepTime")
    return datetime.fromisoformat(text).timestamp() if text else 0


def offer_gpus(count):
    capacity = {GPU: str(count) if count else None}
    patch = json.dumps({"status": {"capacity": capacity, "allocatable": capacity}})
    kubectl("patch", "node", NODES[0], "--subresource=status", "--type=merge", "-p", patch)


def operator_pods():
    pods = get("pods", "-n", SYSTEM, "-l", "app.kubernetes.io/component=operator")["items"]
    return [
        pod
        for pod in pods
        if pod["status"]["phase"] == "Running" and not pod["metadata"].get("deletionTimestamp")
    ]


def leader():
    def holder():
        name = (
            get("lease", "-n", SYSTEM, "mnist-operator")["spec"].get("holderIdentity", "").partition("_")[0]
        )
        return next((pod for pod in operator_pods() if pod["metadata"]["name"] == name), None)

    return until(holder, "leader")


def operator_is_back():
    kubectl("rollout", "status", "-n", SYSTEM, "deployment/mnist-operator", "--timeout=180s")
    return leader()


def without_the_leader():
    """One node that the leading operator is not on, and the others."""
    node = next(each for each in reversed(NODES) if each != leader()["spec"]["nodeName"])
    return node, [each for each in NODES if each != node]
