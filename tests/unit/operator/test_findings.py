"""What the status, the Events and the metrics make of findings."""

import asyncio
import json

import pytest
from prometheus_client import generate_latest

from mnist_api.findings import Finding, RankTime
from mnist_api.goodput import TimeAccount
from mnist_api.names import NODE_NAME_VARIABLE
from mnist_api.resume import Resume
from mnist_api.worker import Heartbeat
from mnist_operator.cache import Cache
from mnist_operator.cluster import ApiKind
from mnist_operator.events import events
from mnist_operator.executor import Executor
from mnist_operator.manifests.environment import rendezvous_variables
from mnist_operator.metrics import Metrics
from mnist_operator.node_leases import NodeLeases
from mnist_operator.settings import ChartSettings
from mnist_operator.training import Training
from tests.unit.operator.builders import (
    DEFAULTS,
    RUNNING,
    at,
    decide,
    exited,
    finished,
    pending,
    resource,
    running,
    training,
)
from tests.unit.operator.world import World
from tests.unit.samples import RESULT

SLOW = Finding(kind="Straggler", rank=1, share=0.3, message="rank 1 computes slowly", remedy="check it")
LEAK = Finding(kind="MemoryGrowth", rank=0, message="memory grows")
INPUT = Finding(kind="SlowInput", share=0.1, message="all ranks wait for data")
DIFFERS = Resume(verdict="Differs", step=4, message="the loss of step 5")


def times(rank, **fields):
    parts = ("data", "compute", "peers", "evaluating", "saving", "other")
    return RankTime(rank=rank, steps=9, **{f"{part}_seconds": 1 for part in parts}, **fields)


def account(**lost):
    return TimeAccount(kept_seconds=70, lost_seconds=lost, step=9, until=at(30))


def run_with(status, spec=None):
    return training(spec, status if isinstance(status, dict) else status.to_json())


def hears(status=RUNNING, spec=None, **news):
    run = run_with(status, spec)
    workers = (running(index, attempt=run.status.attempt, node=f"node-{index}") for index in (0, 1))
    return decide(run, *workers, heartbeat=Heartbeat(stage="Training", **news)).status


def shown(status):
    return [(each.kind, each.rank, each.node) for each in status.findings]


def test_pod_is_told_its_node():
    variables = {each["name"]: each for each in rendezvous_variables(training(), 0, 30)}
    assert variables[NODE_NAME_VARIABLE]["valueFrom"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}


@pytest.mark.parametrize(
    ("told", "column"),
    [(None, None), ([], None), ([INPUT], "SlowInput"), ([LEAK, INPUT, SLOW], "Straggler on node-1")],
)
def test_column_names_the_most_costly_finding_and_its_node(told, column):
    assert hears(findings=told).display.finding == column


@pytest.mark.parametrize(
    ("told", "kept"),
    [
        pytest.param([SLOW.replace(node="other")], [("Straggler", 1, "node-0")], id="the pod's node"),
        pytest.param([SLOW.replace(rank=3)], [("Straggler", 3, "node-1")], id="the last rank"),
        pytest.param([SLOW.replace(rank=4, node="other")], [("Straggler", None, None)], id="no such rank"),
        pytest.param([SLOW.replace(rank=-1)], [("Straggler", None, None)], id="a negative rank"),
        pytest.param([INPUT.replace(node="other")], [("SlowInput", None, None)], id="a node and no rank"),
        pytest.param([SLOW.replace(kind="Kind123")], [], id="no such kind"),
        pytest.param([SLOW, SLOW.replace(share=0.1)], [("Straggler", 1, "node-0")], id="twice"),
        pytest.param([INPUT.replace(kind="Restarts")], [], id="what the operator knows better"),
    ],
)
def test_only_kinds_ranks_and_nodes_that_exist_are_shown(told, kept):
    assert shown(hears(spec={"processesPerWorker": 2}, findings=told)) == kept


def test_status_holds_eight_findings_and_the_times_of_eight_ranks():
    told = [SLOW.replace(rank=rank, share=rank / 100) for rank in range(16)]
    ranks = [times(rank, node="other") for rank in (99, 0, 0, *range(8, 16))]
    status = hears(spec={"processesPerWorker": 8}, findings=told, rank_times=ranks)
    assert [each.rank for each in status.findings] == list(range(15, 7, -1))
    placed = [(each.rank, each.node) for each in status.rank_times]
    assert placed == [(0, "node-0"), *((rank, "node-1") for rank in range(8, 15))]


def test_texts_are_one_short_line_without_secrets():
    spec = {"env": [{"name": "PASSWORD", "value": "MARKED-secret"}]}
    told = [
        SLOW.replace(message="a\n\x1b[0m" + "x" * 486 + "MARKED-secret" + "y" * 900, remedy="MARKED-secret")
    ]
    last = exited(0, "Completed", code=0, report={"result": RESULT.replace(findings=told)})
    ended = decide(training(spec, RUNNING), last, finished(1)).status
    for status in (hears(spec=spec, findings=told), ended):
        assert "MARK" not in json.dumps(status.to_json())
        assert len(status.findings[0].message) == 500
        assert status.findings[0].message.isprintable()
    assert ended.result.findings == ended.findings


@pytest.mark.parametrize(("told", "kinds"), [(None, ["Straggler"]), ([], []), ([INPUT], ["SlowInput"])])
def test_findings_stand_until_the_worker_judges_anew(told, kinds):
    assert [each.kind for each in hears(hears(findings=[SLOW]), findings=told).findings] == kinds


def test_same_news_needs_no_second_write():
    news = {
        "findings": [SLOW.replace(message="a\nb")],
        "rank_times": [times(0)],
        "account": account(Killed=30),
    }
    status = hears(**news)
    assert hears(status, **news) == run_with(status).status


def test_next_attempt_keeps_only_what_follows_from_the_past():
    before = hears(findings=[SLOW], rank_times=[times(1)], account=account(Killed=10), resume=DIFFERS)
    between = decide(run_with(before), exited(0, "PeerLost"), exited(1, "Killed")).status
    assert [each.kind for each in between.findings] == ["Straggler", "Restarts", "ResumeDiffers"]
    status = decide(run_with(between), pending(0, attempt=1), pending(1, attempt=1)).status
    assert ([each.kind for each in status.findings], status.rank_times) == (["Restarts", "ResumeDiffers"], [])


def test_run_that_fails_keeps_its_last_findings():
    spec = {"recovery": {"maxRestarts": 0}}
    before = hears(spec=spec, findings=[LEAK], rank_times=[times(0)], account=account(Evicted=30))
    status = decide(run_with(before, spec), exited(0, oom=True, code=137), exited(1, "PeerLost")).status
    assert (status.phase, status.reason, status.rank_times) == ("Failed", "OutOfMemory", before.rank_times)
    assert shown(status) == [("Restarts", None, None), ("MemoryGrowth", 0, "node-0")]


@pytest.mark.parametrize(("in_result", "kept"), [(None, []), ([LEAK], [("MemoryGrowth", 0, "node-a")])])
def test_finished_run_has_the_findings_of_its_result(in_result, kept):
    last = exited(0, "Completed", code=0, report={"result": RESULT.replace(findings=in_result)})
    status = decide(run_with(hears(findings=[SLOW])), last, finished(1)).status
    assert (status.phase, shown(status)) == ("Succeeded", kept)


def test_suspended_run_is_not_written_again_as_time_passes_and_its_pods_go():
    spec, workers = {"suspend": True}, [exited(0, "Interrupted", report={"findings": [SLOW]})]
    workers.append(exited(1, "Interrupted", node="node-1"))
    status = decide(run_with(hears(account=account(Killed=10)), spec), running(0), running(1)).status
    run = run_with(decide(run_with(status, spec), *workers, jobs=[]).status, spec)
    assert shown(run.status) == [("Straggler", 1, "node-1"), ("Restarts", None, None)]
    for left in (workers, workers[:1], []):
        assert decide(run, *left, jobs=[], second=10**5).status == run.status


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_run_that_ended_under_an_earlier_release_is_left_alone(phase):
    past = {"timeSpent": account(Killed=30).to_json(), "resume": DIFFERS.to_json()}
    run = training(status={"phase": phase, "completionTime": at(0).isoformat()} | past)
    decided = decide(run, jobs=[])
    assert (decided.status, decided.actions) == (run.status, [])


def test_time_lost_that_is_negative_does_not_stop_the_planner():
    fault = {"step": 3, "passed": True}
    assert hears(account=account(NonFinite=-5), non_finite=fault).findings[0].share == 0


def test_finding_is_announced_once_however_it_flickers():
    world = World({})
    world.store(ApiKind.TRAINING, world.run | {"status": RUNNING})
    for told in ([SLOW], [SLOW.replace(share=0.5)], [], [SLOW, INPUT], [SLOW.replace(rank=0)], [], [INPUT]):
        # A new executor each time, as after a restart of the operator.
        executor = Executor(
            world, Cache(DEFAULTS, lambda run: None), ChartSettings(defaults=DEFAULTS), NodeLeases(world)
        )
        run = Training.parse(world.run, DEFAULTS)
        assert asyncio.run(executor.write_status(run, hears(run.status, findings=told), at(30)))
    slow = "Warning", "Straggler", "rank 1 computes slowly: check it"
    sent = [(each["type"], each["reason"], each["message"]) for each in world.objects[ApiKind.EVENT].values()]
    assert sent == [slow, ("Warning", "SlowInput", INPUT.message), slow]  # the last is of another node


def test_announcements_end_when_the_status_can_remember_no_more():
    before = run_with(RUNNING | {"announcedFindings": [f"Straggler on {each}" for each in range(32)]}).status
    status = hears(before, findings=[SLOW])
    assert (len(status.announced_findings), list(events(before, status))) == (32, [])


def test_metric_has_the_share_of_each_finding():
    cache, metrics = Cache(DEFAULTS, lambda run: None), Metrics(lambda: 0)
    cache.put(ApiKind.TRAINING, resource(status=hears(findings=[SLOW, INPUT]).to_json()))
    metrics.export_runs(cache)
    lines = generate_latest(metrics.registry).decode().splitlines()
    assert [each for each in lines if each.startswith("mnist_run_finding")] == [
        'mnist_run_finding{kind="Straggler",node="node-1",rank="1",run="example",run_namespace="team"} 0.3',
        'mnist_run_finding{kind="SlowInput",node="",rank="",run="example",run_namespace="team"} 0.1',
    ]
