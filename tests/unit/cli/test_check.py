"""Pools of many nodes and GPUs, which the test cluster does not have."""

import json
from pathlib import Path
from typing import get_args

import pytest

from mnist_api.check import Message
from mnist_api.manifest import parse_spec
from mnist_cli.check import report
from mnist_client import Check
from mnist_client.check.assessment import Kind, assess
from mnist_client.kube.connection import ClusterError
from tests.unit.cli.samples import link, node, pod, reading, run


class Pool:
    """Plays the operator, the scheduler and the probe. `faults` says how a node spoils a round."""

    def __init__(self, cluster, nodes, faults=None, others=()):
        self.faults, self.rounds, self.pods, self.status = faults or {}, [], [], {}
        cluster.answers = {
            "get nodes": {"items": nodes},
            "get pods --output=json --all-namespaces": {"items": list(others)},
            "get pods": lambda _: {"items": self.pods},
            "get mnist": lambda _: run(**self.status),
            "create": self._create,
            "delete mnist": lambda _: self.pods.clear(),
            "logs": lambda _: "\n".join(message.line() for message in self._messages()),
        }

    def _create(self, resource):
        spec = parse_spec(resource["spec"])
        affinity = spec.pod_template["spec"]["affinity"]["nodeAffinity"]
        terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        names = [term["matchFields"][0]["values"][0] for term in terms]
        assert spec.workers == len(names)
        self.rounds.append(("".join(names), spec.gpus_per_worker))
        across = {"no link": "PeerLost" if len(names) > 1 else None}
        faults = [across.get(fault, fault) for fault in map(self.faults.get, names)]
        self.pods = [
            pod(worker, None if fault == "tainted" else name, None if fault == "dead" else "running")
            for worker, (name, fault) in enumerate(zip(names, faults, strict=True))
        ]
        self.status = {"phase": "Starting" if any(faults) else "Succeeded"}
        for reason in {"GpuUnavailable", "PeerLost", "InvalidConfig"} & set(faults):
            failure = {
                "reason": reason,
                "message": "so it said",
                "worker": faults.index(reason),
                "attempt": 0,
            }
            self.status = failure | {
                "phase": "Failed",
                "lastFailure": failure | {"time": "2026-01-01T00:00:00Z"},
            }
        return run(spec=resource["spec"])

    def _messages(self):
        names, gpus = self.rounds[-1]
        cut = [worker for worker, name in enumerate(names) if self.faults.get(name) == "cut off"]
        if cut:
            return [Message(missing_workers=list(range(1, len(names))) if 0 in cut else cut)]
        return [Message(reading=reading(name, gpu)) for name in names for gpu in range(gpus)]


def checked(plugin, *flags, code=1):
    verdict = json.loads(plugin("check", "-l", "pool=gpu", "-ojson", *flags, code=code).out)
    findings = [(each["kind"], each.get("node")) for each in verdict["findings"]]
    return findings, {each["name"]: len(each["devices"]) for each in verdict["nodes"]}


def test_every_gpu_of_a_mixed_pool_is_checked_and_all_nodes_train_together_once(plugin, cluster):
    pool = Pool(cluster, [node("a", 8), node("b", 2), node("c", 8), node("d", 4)])
    assert checked(plugin, "--expect-gpus=22", code=0) == ([], {"a": 8, "b": 2, "c": 8, "d": 4})
    assert pool.rounds == [("abcd", 2), ("d", 4), ("ac", 8)]


def test_what_cannot_be_checked_is_named_and_the_rest_is_checked(plugin, cluster):
    nodes = [
        node("a"),
        node("b", healthy=7),
        node("c", 0),
        node("d", cordoned=True),
        node("e", ready="Unknown"),
    ]
    Pool(cluster, nodes, others=[pod(0, "a", gpus=3)])
    findings = [
        ("GpusBusy", "a"),
        ("GpusMissing", "b"),
        ("GpusMissing", "c"),
        ("Cordoned", "d"),
        ("NeverJoined", "e"),
    ]
    assert checked(plugin) == (findings, {"a": 5, "b": 7})
    assert checked(plugin, "--include-cordoned")[1] == {"a": 5, "b": 7, "d": 8}
    assert {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"} in cluster.created[-1]["spec"][
        "tolerations"
    ]


@pytest.mark.parametrize("culprit", "ab")
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("dead", "NeverJoined"),
        ("tainted", "NeverJoined"),
        ("cut off", "NeverJoined"),
        ("GpuUnavailable", "Failed"),
    ],
)
def test_node_that_spoils_a_round_is_named_and_the_others_get_a_verdict(
    plugin, cluster, clock, culprit, fault, kind
):
    pool = Pool(cluster, [node(name) for name in "abc"], {culprit: fault})
    others = {name: 8 for name in "abc" if name != culprit}
    assert (checked(plugin, "--join-timeout=30s"), pool.pods) == (([(kind, culprit)], others), [])


def test_hanging_all_reduce_is_narrowed_down_by_halves(plugin, cluster):
    pool = Pool(cluster, [node(name) for name in "abcd"], {"c": "PeerLost"})
    assert checked(plugin) == ([("Failed", "c")], {"a": 8, "b": 8, "d": 8})
    assert [names for names, _ in pool.rounds] == ["abcd", "ab", "cd", "c", "d"]


def test_nodes_that_only_fail_together_are_named_together(plugin, cluster):
    Pool(cluster, [node(name) for name in "abcd"], {"c": "no link"})
    *_, finding, last = plugin("check", code=1).out.splitlines()
    assert finding.startswith("Failed: the pool: c, d fail together")
    assert last == "FAIL: 1 finding; 32 GPUs on 4 nodes checked"


def test_bad_model_is_an_error_and_no_verdict_on_a_node(plugin, cluster):
    pool = Pool(cluster, [node("a")], {"a": "InvalidConfig"})
    printed = plugin("check", code=1)
    assert (printed.out, printed.err.splitlines()[-1], pool.pods) == (
        "",
        "error: the check cannot run: so it said",
        [],
    )


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["-l", "pool=none"], 1, "no node matches pool=none"),
        ([], 1, "no node offers nvidia.com/gpu"),
        (["--duration=soon"], 2, "not a duration like 30s"),
        (["--workers-per-node=2"], 2, "add --cpu"),
        (["--set=workers=2"], 1, "the check decides workers itself"),
    ],
)
def test_bad_request_gets_one_line(plugin, cluster, flags, code, words):
    Pool(cluster, [])
    (line,) = plugin("check", *flags, code=code).err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("complaint", "may_exist"),
    [
        ('no matches for kind "MnistTraining"', False),
        ("Error from server (Forbidden): no", False),
        ("Error from server (AlreadyExists): from kubectl's first try", True),
        ("Error from server (Timeout): perhaps", True),
    ],
)
def test_run_is_removed_only_if_it_may_have_been_created(plugin, cluster, complaint, may_exist):
    Pool(cluster, [node("a")])
    cluster.answers["create"] = ClusterError(complaint)
    plugin("check", code=1)
    assert any(call.line.startswith("delete") for call in cluster.calls) == may_exist


def test_check_passes_removals_on_to_the_operator(plugin, cluster):
    Pool(cluster, [node("a")])
    delete = "{$patch: delete}"
    spec = f"{{securityContext: {{fsGroup: {delete}}}, containers: {delete}}}"
    plugin("check", f"--set=podTemplate={{metadata: {delete}, spec: {spec}}}")
    template = cluster.created[0]["spec"]["podTemplate"]
    assert template["spec"]["securityContext"] == {"fsGroup": {"$patch": "delete"}}
    assert json.dumps(template).count("$patch") == 1


def findings_of(readings, **limits):
    return [
        (each.kind, each.node) for each in assess([readings], [], Check(max_slowdown=1.3, **limits)).findings
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"b": {"compute_seconds": 0.025}}, []),
        ({"b": {"compute_seconds": 0.03}}, [("Straggler", "b")]),
        ({name: {"compute_seconds": 0.03} for name in "bc"}, [("Straggler", "b"), ("Straggler", "c")]),
        ({"b": {"compute_seconds": 0.09, "device": "T4", "gradients": "other"}}, []),
        ({"a": {"weights": "other"}}, [("WeightsDiffer", "a")]),
        ({"c": {"gradients": "other"}}, [("WrongArithmetic", "c")]),
        ({"c": {"gradients": None}}, [("WrongArithmetic", "c")]),
        ({name: {"gradients": None} for name in "ab"}, []),
        ({name: {"non_finite_step": 7 if name == "b" else 8} for name in "abc"}, [("WrongArithmetic", "b")]),
    ],
)
def test_device_is_judged_against_its_peers(changes, expected):
    assert findings_of([reading(name, **changes.get(name, {})) for name in "abc"]) == expected


def test_two_that_disagree_are_both_named():
    assert findings_of([reading("a"), reading("b", weights="x")]) == [
        ("WeightsDiffer", "a"),
        ("WeightsDiffer", "b"),
    ]


def test_slow_link_is_held_against_its_node_and_not_the_neighbours():
    links = [link("ab", 40), link("bc", 3), link("cd", 3), link("ad", 41), link("abcd", 3)]
    assert findings_of([reading("a", links=links), *map(reading, "bcd")]) == [("SlowLink", "c")]


def test_pool_that_is_slow_all_over_fails_the_expectations():
    readings = [reading("a", links=[link("ab", 1)]), reading("b")]
    assert findings_of(readings) == []
    assert findings_of(readings, min_bandwidth=10) == [("SlowLink", "a"), ("SlowLink", "b")]
    assert findings_of(readings, expect_nodes=3, expect_gpus=3) == [
        ("TooFewNodes", None),
        ("TooFewGpus", None),
    ]
    assert findings_of(readings, max_step_ms=10) == [("SlowPool", None)]
    assert findings_of([reading("a")], min_bandwidth=10) == [("SlowPool", None)]


def test_report_has_each_gpu_each_link_and_the_findings_last():
    readings = [reading("a", links=[link("ab", 42.5)]), reading("b", compute_seconds=0.04)]
    *tables, finding, last = report(assess([readings], [], Check(max_slowdown=1.3)))
    assert tables == [
        "NODE  ID      DEVICE  DRIVER  COMPUTE/STEP  WEIGHTS",
        "a     GPU-a0  H100    580.1   20.0 ms       agree",
        "b     GPU-b0  H100    580.1   40.0 ms SLOW  agree",
        "",
        "ALL-REDUCE       RANKS  TRANSPORT  LATENCY  BANDWIDTH",
        "between a and b  4      NET/IB     20 µs    42.5 GB/s",
        "",
    ]
    assert finding.startswith("Straggler: b, GPU-b0: it computes a step in 40.0 ms, 2.0 times the 20.0 ms")
    assert last == "FAIL: 1 finding; 2 GPUs on 2 nodes checked"


def test_every_kind_of_finding_is_documented():
    manual = (Path(__file__).parents[3] / "docs/plugin.md").read_text()
    assert [kind for kind in get_args(Kind) if f"| `{kind}` |" not in manual] == []
