"""Dead nodes at moments that a cluster test cannot choose. A script stands in for a kubectl that hangs."""

import io
import json
import os
import tarfile
from contextlib import contextmanager

import pytest

from mnist_api.export import INVENTORY
from mnist_client.fetch.archive import unpack
from mnist_client.kube import connection
from mnist_client.kube import nodes as nodes_module
from mnist_client.kube.connection import ClusterError, ClusterTimeoutError
from mnist_client.kube.kubectl import Kubectl
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.objects import Pod
from tests.unit.cli.samples import node, pod, run
from tests.unit.cli.test_check import Pool, checked

NO_ROUTE = ClusterError(
    'Error from server: Get "https://node:10250/containerLogs/team/pod-0/trainer": dial tcp: no route to host'
)
FORBIDDEN = ClusterError('Error from server (Forbidden): nodes "a" is forbidden')
SILENCE = ClusterTimeoutError("no answer")


@pytest.mark.parametrize(
    ("kubelet", "api", "expected"),
    [
        ("x", None, "None"),
        (ClusterError("Error from server (BadRequest): container is waiting to start"), None, "None"),
        (SILENCE, node("a"), "node a does not answer"),
        (SILENCE, FORBIDDEN, "node a does not answer"),
        (NO_ROUTE, node("a", ready="Unknown"), "node a is not ready"),
        (NO_ROUTE, "", "node a has left the cluster"),
    ],
)
def test_node_is_down_only_if_its_kubelet_is_silent(cluster, kubelet, api, expected):
    cluster.answers = {"logs": kubelet, "get node": api}
    assert str(Kubelets(Kubectl()).outage(Pod(pod(0, "a")))) == expected


def test_slow_way_to_the_api_server_is_not_held_against_a_node(cluster, clock):
    def slowly(_):
        clock.now += 5
        return node("a")

    answers = iter([SILENCE, "x"])
    cluster.answers = {"logs": lambda _: next(answers), "get node": slowly}
    assert Kubelets(Kubectl()).outage(Pod(pod(0, "a"))) is None


def test_requests_that_hang_are_ended(tmp_path, monkeypatch):
    (tmp_path / "kubectl").write_text('#!/bin/sh\n[ "$1" = get ] && exit 1\nprintf half\nexec sleep 600\n')
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(connection, "_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(nodes_module, "_ANSWER_SECONDS", 0.2)
    nodes, worker = Kubelets(Kubectl()), Pod(pod(0, "a"))
    with pytest.raises(NodeDownError, match="node a does not answer"), nodes.reaching(worker) as there:
        there.run("logs", "pod-0")
    with pytest.raises(NodeDownError), nodes.reaching(worker) as there, there.stream("exec") as stream:
        unpack(stream, tmp_path)


def test_logs_go_on_without_a_dead_node_and_fail_only_with_nothing_to_show(plugin, cluster):
    cluster.answers = {
        "get mnist": run(storage={"folder": "f"}),
        "get pods": {"items": [pod(0, "a"), pod(1, "b"), pod(2, "a", None)]},
        "get node": FORBIDDEN,
        "logs": NO_ROUTE,
        "logs pod-1": "2026-01-01T00:00:00.000000000Z alive\n",
    }
    printed = plugin("logs", "demo")
    assert printed.out == "[worker 1] alive\n"
    (warning,) = printed.err.splitlines()
    assert "node a does not answer, so the log of workers 0, 2 there" in warning
    assert "kubectl mnist fetch demo --all" in warning
    assert "no log of demo can be read" in plugin("logs", "demo", "--worker=0", code=1).err


@pytest.fixture
def stored(cluster):
    place = {"folder": "f", "claimName": "runs"}
    cluster.answers = {
        "get mnist": run(startTime="2026-01-01T00:00:00Z", storage=place, defaults={"image": "trainer:1"}),
        "get persistentvolumeclaim ": {"spec": {"accessModes": ["ReadWriteOnce"]}},
        "get pods": {"items": []},
        "get node ": FORBIDDEN,
        "logs": NO_ROUTE,
        "create": {},
        "delete": "",
    }


def test_fetch_begins_again_elsewhere_when_the_node_dies_in_the_transfer(
    plugin, cluster, stored, monkeypatch
):
    @contextmanager
    def stream(*_, write):
        dying = len(cluster.created) == 1
        with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as archive:
            files = {"half": b"", INVENTORY: b"{}"} if dying else {INVENTORY: b"{}"}
            for name, content in files.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
        try:
            yield io.BytesIO(whole.getvalue())
        finally:
            if dying:
                raise NodeDownError("a", "does not answer")

    monkeypatch.setattr(Kubectl, "stream", stream)
    cluster.answers["get pod "] = pod(0, "a")
    printed = plugin("fetch", "demo", "-ojson")
    assert (json.loads(printed.out)["files"], "node a does not answer" in printed.err) == ([], True)
    assert '"NotIn", "values": ["a"]' in json.dumps(cluster.created[1]["spec"]["affinity"])
    assert sum(call.line.startswith("delete pod") for call in cluster.calls) == 2


def user_of_claim(worker, where, phase):
    user = pod(worker, where)
    user["spec"] |= {"volumes": [{"persistentVolumeClaim": {"claimName": "runs"}}]}
    user["spec"] |= {"tolerations": [{"key": f"pool-{where}"}, {"key": "node.kubernetes.io/unreachable"}]}
    user["status"]["phase"] = phase
    return user


def test_fetch_joins_the_pod_that_has_the_claim_and_stops_if_its_node_is_dead(plugin, cluster, stored, clock):
    users = [user_of_claim(*each) for each in [(0, "a", "Pending"), (1, "b", "Running"), (2, "c", "Failed")]]
    cluster.answers |= {"get pods": {"items": users}, "get pod ": pod(9, "b", None)}
    assert "node b does not answer, and claim runs is tied to it" in plugin("fetch", "demo", code=1).err
    (made,) = cluster.created
    assert '"In", "values": ["b"]' in json.dumps(made["spec"]["affinity"])
    keys = {each["key"] for each in made["spec"]["tolerations"]}
    assert keys == {"nvidia.com/gpu", "pool-b", "node.kubernetes.io/unschedulable"}


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (FORBIDDEN, "node b seems to be down, and claim runs"),
        (node("b", ready="Unknown"), "node b is not ready, and claim runs"),
        (node("b"), "raise --timeout"),
    ],
)
@pytest.mark.parametrize("taint", ["taint {node.kubernetes.io/unreachable: }", "taint(s)"])
def test_claim_that_no_pod_uses_names_its_own_node(plugin, cluster, stored, clock, answer, words, taint):
    cluster.answers["get persistentvolumeclaim "]["metadata"] = {
        "annotations": {"volume.kubernetes.io/selected-node": "b"}
    }
    unplaced = pod(0, None)
    unplaced["status"]["conditions"][0]["message"] = (
        f"1 node(s) had untolerated {taint}, 2 node(s) didn't match PersistentVolume's node affinity."
    )
    cluster.answers |= {"get pod ": unplaced, "get node ": answer}
    assert words in plugin("fetch", "demo", code=1).err.splitlines()[-1]


@pytest.mark.parametrize(("fault", "kind"), [("dead", "NeverJoined"), ("PeerLost", "Failed")])
def test_check_leaves_out_a_dead_node_at_once(plugin, cluster, clock, fault, kind):
    pool, begun = Pool(cluster, [node(name) for name in "abc"], {"c": fault}), clock.now
    cluster.answers |= {"logs pod-2": SILENCE, "get node ": node("c")}
    assert checked(plugin) == ([(kind, "c")], {"a": 8, "b": 8})
    assert [names for names, _ in pool.rounds] == ["abc", "ab"]
    assert clock.now - begun < 30  # of the simulated clock, where --join-timeout is 600
