"""What the operator makes of restarts in place, and of the time that a run loses."""

import json

import pytest

from mnist_api.goodput import TimeAccount
from mnist_api.names import ASSIGNMENT_VARIABLE
from mnist_api.rounds import FailedRound, Rounds
from mnist_api.worker import Assignment, Heartbeat, Report
from mnist_operator.manifests.environment import rendezvous_variables
from mnist_operator.observed import NodeState
from tests.unit.operator.builders import RUNNING, S3, at, decide, exited, finished, running, training
from tests.unit.samples import RESULT

TAINTED = NodeState(ready=True, taints=("a",))
WORKERS = running(0), running(1, node="node-b")


def rounds(*reasons, worker=1, message="worker 1 (rank 1) was killed by SIGKILL", step=None):
    made = Rounds()
    for reason in reasons:
        made = made.after(FailedRound(reason=reason, message=message, worker=worker, step=step, time=at(5)))
    return made


def hears(status, heard, spec=None, **observed):
    run = training(spec, status if isinstance(status, dict) else status.to_json())
    return decide(run, *WORKERS, heartbeat=Heartbeat(stage="Training", rounds=heard), **observed).status


def test_restart_in_place_is_counted_once_and_keeps_the_attempt():
    status = hears(hears(RUNNING, rounds("Killed")), rounds("Killed"))
    assert (status.phase, status.attempt, status.restarts, status.restarts_in_place) == ("Running", 0, 1, 1)
    assert (status.restarts_by_cause, status.last_failure.node) == ({"Killed": 1}, "node-b")
    assert "restarted in place (1 of 3) after this: on node node-b, worker 1" in status.message


def test_operator_that_was_away_counts_all_from_the_reports():
    heard = rounds("Killed", "Stalled", "Killed", "Exception", "Killed")
    run = training({"recovery": {"maxRestarts": 9}}, RUNNING)
    last = exited(0, "Completed", code=0, report={"result": RESULT, "rounds": heard})
    status = decide(run, last, finished(1)).status
    assert (status.phase, status.restarts) == ("Succeeded", 5)
    assert status.restarts_by_cause == {"Killed": 3, "Stalled": 1, "Exception": 1}


def test_lowered_max_restarts_fails_the_run_at_its_next_crash():
    status = hears(RUNNING, rounds("Killed", "Stalled"), {"recovery": {"maxRestarts": 1}})
    assert (status.phase, status.reason, status.restarts) == ("Failed", "Stalled", 1)


@pytest.mark.parametrize("by_cause", [{"Evicted": 1}, {"<b>": 1}, {"Killed": -1}])
def test_pod_cannot_make_up_other_counts(by_cause):
    assert hears(RUNNING, Rounds(by_cause=by_cause)).restarts_by_cause == {}


def test_script_that_repeats_in_place_is_not_tried_a_third_time():
    message = "worker 1 (rank 1) raised KeyError: 'a' at train.py:7: see the traceback in its log"
    heard = {"rounds": rounds("Exception", message=message, step=4)}
    run = training({"script": {"command": ["python"]}}, RUNNING)
    status = decide(run, exited(0, "PeerLost"), exited(1, "Exception", message, step=4, report=heard)).status
    assert (status.phase, status.restarts) == ("Failed", 1)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (NodeState(ready=True), "Moved"),
        (NodeState(ready=False), "Training"),
        (TAINTED, "Training"),
    ],
)
def test_worker_leaves_a_node_that_was_blamed_twice_if_there_is_another(other, reason):
    status = hears(
        RUNNING,
        rounds("Killed", "Killed"),
        nodes={"node-b": NodeState(ready=True), "node-c": other, "node-a": TAINTED},
    )
    assert (status.reason, status.avoided_nodes, status.restarts) == (reason, ["node-b"], 2)


@pytest.mark.parametrize(("in_place", "left"), [(True, 2), (False, 0)])
def test_pods_are_told_how_many_restarts_are_left(in_place, left):
    variables = rendezvous_variables(training({"recovery": {"inPlace": in_place}}, {"restarts": 1}), 1, 30)
    text = next(each["value"] for each in variables if each["name"] == ASSIGNMENT_VARIABLE)
    assert Assignment.parse(text).restarts_left == left


def test_long_report_keeps_its_counts():
    heard = rounds("Killed", "Killed", "Killed", message="😀" * 600)
    encoded = Report(reason="Killed", message="😀" * 1000, time=at(0), rounds=heard).encode()
    assert (len(encoded) <= 4096, json.loads(encoded)["rounds"]["byCause"]) == (True, {"Killed": 3})


# 100 steps of a second each.
TRAINED = TimeAccount(step=0, until=at(0)).worked(100, at(100))


@pytest.mark.parametrize(
    ("cause", "first_step", "kept", "lost"),
    [
        pytest.param("Killed", 91, 91, {"Killed": 29}, id="ten steps are done again"),
        pytest.param("Evicted", 101, 101, {"Evicted": 19}, id="a clean stop"),
        pytest.param("Killed", 1, 1, {"Killed": 119}, id="no storage"),
        pytest.param("NodeLost", 110, 110, {"NodeLost": 10}, id="it was further than was known"),
        pytest.param("Suspended", 101, 101, {}, id="suspension aside"),
    ],
)
def test_account_of_a_restart_that_takes_20_seconds(cause, first_step, kept, lost):
    account = TRAINED.interrupted(cause, at(105)).resumed(first_step, at(120))
    assert (account.kept_seconds, account.lost_seconds, account.cause) == (kept, lost, None)


def test_status_carries_the_account_through_a_crash_and_a_suspension():
    heartbeat = Heartbeat(stage="Training", account=TRAINED.worked(110, at(111), saving=1))
    status = decide(training({"storage": S3}, RUNNING), *WORKERS, heartbeat=heartbeat, second=111).status
    assert status.goodput == round(110 / 111, 4)
    ended = exited(0, "Killed", second=112), exited(1, "PeerLost", second=112)
    status = decide(training({"storage": S3}, status.to_json()), *ended, second=113).status
    for second in (120, 9000):
        status = decide(training({"suspend": True}, status.to_json()), jobs=[], second=second).status
    account = status.time_spent.resumed(111, at(9100))
    assert (account.kept_seconds, account.lost_seconds) == (111, {"Saving": 1, "Killed": 9})
