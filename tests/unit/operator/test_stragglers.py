"""When a run leaves a node on which a rank stays slow."""

from dataclasses import replace

import pytest

from mnist_api.findings import Finding
from mnist_api.worker import CheckpointState, Heartbeat, Progress
from mnist_operator.actions import CreateSpares, DeleteJob, StartAttempt
from mnist_operator.events import events
from mnist_operator.manifests import children
from mnist_operator.manifests.spares import spare_job
from mnist_operator.observed import Job
from tests.unit.operator.builders import (
    RUNNING,
    S3,
    at,
    decide,
    exited,
    job,
    pending,
    placed,
    running,
    training,
)

SLOW = Finding(kind="Straggler", rank=1, share=0.3, message="rank 1 computes slowly", since=at(20))
# With the grace period, a move costs 40 s.
STARTED = RUNNING | {"startTime": at(0).isoformat(), "firstStepTime": at(10).isoformat()}
ASKS = [CreateSpares(0, 1, ("b",))]
ON_C = running(0, node="c")
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def look(*, status=None, spec=None, nodes="ab", spares=None, away_from=("b",), second=140, **changes):
    """`changes` are to the heartbeat, or with `job_` before their name to the Job."""
    run = training({"workers": len(nodes), "storage": S3} | (spec or {}), STARTED | (status or {}))
    of_job = {name.removeprefix("job_"): changes.pop(name) for name in list(changes) if "job_" in name}
    progress = Progress(step=50, total_steps=999, eta_seconds=changes.pop("left", 3600))
    news = {"findings": [SLOW], "progress": progress, "checkpoint": CheckpointState(step=40)} | changes
    workers = (running(index, node=node, attempt=run.status.attempt) for index, node in enumerate(nodes))
    return decide(
        run,
        *workers,
        jobs=[job(run, **of_job)],
        heartbeat=Heartbeat(stage="Training", **news),
        spare_jobs=() if spares is None else (job(run, spare=True, away_from=away_from),),
        spares=tuple(spares or ()),
        second=second,
    )


@pytest.mark.parametrize(
    ("case", "actions"),
    [
        pytest.param({}, ASKS, id="two minutes"),
        pytest.param({"second": 139}, [], id="a second less"),
        pytest.param({"findings": [SLOW.replace(since=None)]}, [], id="nobody knows since when"),
        pytest.param({"findings": [SLOW.replace(since=at(-999))], "second": 119}, [], id="a clock is behind"),
        pytest.param({"findings": [SLOW.replace(kind="SlowInput")]}, [], id="another finding"),
        pytest.param({"findings": [SLOW.replace(rank=None)]}, [], id="no rank"),
        pytest.param({"nodes": "bb"}, [], id="its peers are on its node"),
        pytest.param({"nodes": "abb"}, [CreateSpares(0, 2, ("b",))], id="two workers must leave"),
        pytest.param({"checkpoint": None}, [], id="it does not save"),
        pytest.param({"checkpoint": CheckpointState(step=40, error="full")}, [], id="its saves fail"),
        pytest.param({"spec": {"storage": {"none": {}}}}, [], id="no storage"),
        pytest.param({"job_in_queue": True}, [], id="a queue"),
        pytest.param({"left": 401}, ASKS, id="it wins three times the cost"),
        pytest.param({"left": 399}, [], id="it wins less"),
        pytest.param({"left": None}, [], id="nobody knows the time left"),
        pytest.param({"spec": {"activeDeadlineSeconds": 500}}, [], id="its deadline is near"),
        pytest.param({"status": {"startTime": at(-900).isoformat()}}, [], id="it starts slowly"),
        pytest.param(
            {"status": {"startTime": at(-900).isoformat()}, "first_step_time": at(10)},
            ASKS,
            id="it only waited for nodes at first",
        ),
        pytest.param({"status": {"avoidedNodes": ["b"]}}, [], id="it is there although it avoids the node"),
        pytest.param(
            {"status": {"avoidedNodes": ["z"]}}, [CreateSpares(0, 1, ("b", "z"))], id="it avoids another"
        ),
        pytest.param({"status": {"restartsByCause": {"Moved": 1}}, "second": 259}, [], id="it has moved"),
        pytest.param({"status": {"restartsByCause": {"Moved": 1}}, "second": 260}, ASKS, id="twice as long"),
        pytest.param(
            {"spec": {"workers": 3, "minWorkers": 2}, "job_size": 2},
            [CreateSpares(0, 1)],
            id="it needs the room to grow",
        ),
    ],
)
def test_run_asks_for_room_only_where_a_move_pays(case, actions):
    decided = look(**case)
    assert (decided.actions, decided.status.reason) == (actions, "Training")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"spares": []}, id="no pod yet"),
        pytest.param({"spares": [pending(0, unschedulable="1 Insufficient cpu")]}, id="no room"),
        pytest.param({"spares": [placed(0, node="c")]}, id="it does not run yet"),
        pytest.param({"spares": [replace(ON_C, deleted_by=at(99))]}, id="it is leaving"),
        pytest.param({"spares": [replace(ON_C, created=at(-1))]}, id="it is of an earlier Job"),
        pytest.param({"spares": [running(0, node="b")]}, id="it is on the slow node"),
        pytest.param({"spares": [ON_C], "nodes": "abb"}, id="room for one of two"),
        pytest.param({"spares": [], "left": 300}, id="the gain has shrunk a little"),
        pytest.param(
            {"spares": [ON_C], "findings": None, "status": {"findings": [SLOW.replace(node="b").to_json()]}},
            id="the workers have restarted and not judged yet",
        ),
    ],
)
def test_run_keeps_its_pods_and_its_spares_until_room_is_proved(case):
    decided = look(**case)
    assert (decided.actions, decided.status.reason, decided.status.avoided_nodes) == ([], "Training", [])


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"findings": []}, id="the rank has recovered"),
        pytest.param({"left": 200}, id="the run is about to end"),
        pytest.param({"findings": [SLOW.replace(rank=0)]}, id="another node is slow now"),
    ],
)
def test_spares_go_when_their_move_is_no_longer_wanted(case):
    decided = look(spares=[ON_C], second=999, **case)
    assert ([type(each) for each in decided.actions], decided.status.reason) == ([DeleteJob], "Training")


def test_run_moves_once_its_spare_runs():
    before, decided = look().status, look(spares=[ON_C])
    status = decided.status
    assert (status.reason, status.attempt, status.avoided_nodes) == ("Moved", 1, ["b"])
    assert (status.restarts, status.last_failure, status.next_attempt_time) == (0, None, None)
    assert [type(each) for each in decided.actions] == [DeleteJob]
    moved, avoided = events(before, status)
    assert moved.message.startswith("leaving node b, on which rank 1 stayed slow and cost 30% of the run's")
    assert avoided.reason == "NodeAvoided"
    assert avoided.message.startswith("node b kept rank 1 slower than the others, so workers go there only")


@pytest.mark.parametrize(
    ("pods", "starts"),
    [
        pytest.param({}, True, id="all are gone"),
        pytest.param({"spares": (replace(ON_C, deleted_by=at(141)),)}, False, id="the spare is leaving"),
        pytest.param({"spares": (replace(ON_C, deleted_by=at(99)),)}, True, id="it is lost"),
        pytest.param({"spares": (replace(ON_C, orphaned=True),)}, True, id="nothing will remove it"),
        pytest.param({"workers": [exited(0, second=140, ended=False)]}, False, id="a worker's pod is ending"),
        pytest.param({"workers": [exited(0, second=99, ended=False)]}, True, id="it does not end"),
    ],
)
def test_new_workers_wait_until_the_room_is_free(pods, starts):
    run = training({"storage": S3}, look(spares=[ON_C]).status.to_json())
    decided = decide(run, *pods.get("workers", ()), spares=pods.get("spares", ()), jobs=[], second=141)
    assert (StartAttempt(1, one_node=False) in decided.actions) == starts


@pytest.mark.parametrize(
    ("nodes", "rank", "actions", "avoided"),
    [
        pytest.param("ac", 1, [], [], id="the rank is slow on its new node too"),
        pytest.param("ab", 1, [], ["b"], id="it is back on the same node"),
        pytest.param("ba", 0, [], ["b"], id="another rank is on that node"),
        pytest.param("ac", 0, [CreateSpares(1, 1, ("a", "b"))], ["b"], id="another rank on another node"),
    ],
)
def test_no_rank_and_no_node_moves_a_run_twice(nodes, rank, actions, avoided):
    status = look(spares=[ON_C]).status.to_json() | RUNNING | {"jobName": None}
    for _ in range(3):
        decided = look(status=status, nodes=nodes, findings=[SLOW.replace(rank=rank)], second=999)
        status = decided.status.to_json()
    assert (decided.actions, decided.status.avoided_nodes, decided.status.attempt) == (actions, avoided, 1)
    assert {each.count for each in decided.status.node_faults} == {2}


POOL = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
NOT_B, NOT_Z = ({"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in "bz")


@pytest.mark.parametrize(
    ("stated", "terms"),
    [
        (None, [{"matchFields": [NOT_B]}]),
        (
            [POOL, {}, {"matchFields": [NOT_Z]}],
            [POOL | {"matchFields": [NOT_B]}, {"matchFields": [NOT_Z, NOT_B]}],
        ),
    ],
)
def test_spare_is_placed_as_a_worker_but_never_on_the_slow_node(stated, terms):
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": stated}}} if stated else {}
    run = training({"podTemplate": {"spec": {"affinity": affinity}}})
    made = spare_job(children.job(run, 0, one_node=False), 1, ("b",))
    assert (
        made["spec"]["template"]["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] == terms
    )
    made["metadata"] |= {"uid": "spares", "creationTimestamp": at(0).isoformat()}
    assert Job.parse(made).away_from == ("b",)
