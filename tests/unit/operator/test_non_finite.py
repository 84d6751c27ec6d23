"""Going back after numbers that were not finite costs no restart, and blames a node only if it helped."""

import pytest

from mnist_api.findings import Finding, NonFinite
from mnist_api.names import ASSIGNMENT_VARIABLE
from mnist_api.rounds import FailedRound, Rounds
from mnist_api.worker import Assignment, Heartbeat
from mnist_operator.events import events
from mnist_operator.manifests.environment import rendezvous_variables
from tests.unit.operator.builders import RUNNING, at, decide, exited, finished, running, training
from tests.unit.samples import RESULT

FAULT = NonFinite(step=7, rank=1, node="made-up")
PASSED = FAULT.replace(passed=True)
MESSAGE = "worker 1 (rank 1) had numbers that were not finite at step 7"
NO_RESTARTS = {"recovery": {"maxRestarts": 0}}


def rounds(*reasons):
    made = Rounds()
    for reason in reasons:
        made = made.after(FailedRound(reason=reason, message=MESSAGE, worker=1, step=7, time=at(5)))
    return made


def run_with(status, spec=NO_RESTARTS):
    return training(spec, status if isinstance(status, dict) else status.to_json())


def hears(status, spec=NO_RESTARTS, node="node-b", **news):
    run = run_with(status, spec)
    workers = running(0, attempt=run.status.attempt), running(1, attempt=run.status.attempt, node=node)
    return decide(run, *workers, heartbeat=Heartbeat(stage="Training", **news)).status


def ends(status, fault=FAULT, message=MESSAGE):
    run = run_with(status)
    attempt, words = run.status.attempt, {"non_finite": fault, "culprit": fault.rank}
    first = exited(0, "NonFinite", message, attempt=attempt, step=7, report=words)
    return decide(run, first, exited(1, "PeerLost", attempt=attempt, node="node-b", second=19)).status


def assignment(status):
    variables = {each["name"]: each.get("value") for each in rendezvous_variables(run_with(status), 1, 30)}
    return Assignment.parse(variables[ASSIGNMENT_VARIABLE])


def test_going_back_in_place_is_counted_once_and_not_charged():
    news = {"rounds": rounds("NonFinite"), "non_finite": FAULT}
    status = hears(RUNNING, **news)
    assert (status.phase, status.attempt, status.restarts, status.restarts_in_place) == ("Running", 0, 0, 0)
    assert (status.restarts_by_cause, status.node_faults) == ({"NonFinite": 1}, [])
    assert (status.last_failure.reason, status.last_failure.node) == ("NonFinite", "node-b")
    assert status.message.endswith(f"restarted in place after this: on node node-b, {MESSAGE}")
    [event] = events(run_with(RUNNING).status, status)
    assert (event.reason, event.type, MESSAGE in event.message) == ("NonFinite", "Warning", True)
    assert hears(status, **news) == run_with(status).status
    assert (assignment(status).restarts, assignment(status).restarts_in_place) == (0, 1)


@pytest.mark.parametrize(
    ("reasons", "outcome"),
    [
        (["NonFinite", "Killed", "NonFinite"], ("Running", "Training", 1)),
        (["Killed", "Stalled", "NonFinite"], ("Failed", "Stalled", 1)),
        (["Killed", "Stalled", *["NonFinite"] * 3], ("Failed", "Stalled", 1)),
    ],
)
def test_only_the_other_restarts_use_up_max_restarts(reasons, outcome):
    status = hears(RUNNING, {"recovery": {"maxRestarts": 1}}, rounds=rounds(*reasons))
    assert (status.phase, status.reason, status.restarts) == outcome
    assert status.restarts_by_cause["NonFinite"] == reasons.count("NonFinite")


def test_pod_cannot_raise_the_count_without_bound():
    heard = rounds("NonFinite").replace(by_cause={"NonFinite": 10**14})
    status = hears(RUNNING, rounds=heard)
    assert status.restarts_by_cause == {"NonFinite": 10_000}
    assert hears(status, rounds=heard) == run_with(status).status


@pytest.mark.parametrize(("rank", "node"), [(1, "node-b"), (0, "node-a"), (None, None)])
def test_going_back_in_new_pods_is_not_charged_and_they_hear_of_the_fault(rank, node):
    status = ends(RUNNING, FAULT.replace(rank=rank))
    assert (status.phase, status.reason, status.attempt, status.restarts) == ("Restarting", "NonFinite", 1, 0)
    assert (status.last_failure.node, status.node_faults, status.findings) == (node, [], [])
    assert assignment(status).non_finite == NonFinite(step=7, rank=rank, node=node)


def test_attempts_that_keep_ending_so_back_off():
    status, delays = RUNNING, []
    for _ in range(9):
        status = ends(status)
        delays.append(((status.next_attempt_time or at(30)) - at(30)).total_seconds())
    assert delays == [0, 5, 10, 20, 40, 80, 160, 300, 300]


def test_fault_that_returns_fails_the_run_and_blames_no_node():
    run = run_with(hears(RUNNING, rounds=rounds("NonFinite"), non_finite=FAULT))
    last = exited(0, "NonFiniteLoss", MESSAGE, report={"non_finite": FAULT, "culprit": 1})
    status = decide(run, last, exited(1, "PeerLost", node="node-b")).status
    assert (status.phase, status.reason, status.node_faults) == ("Failed", "NonFiniteLoss", [])


@pytest.mark.parametrize(
    ("told", "blames", "reason"),
    [
        pytest.param([FAULT, FAULT], 0, "Training", id="not passed yet"),
        pytest.param([FAULT, PASSED, PASSED, FAULT, None, PASSED], 1, "Training", id="once for each count"),
        pytest.param([PASSED], 1, "Training", id="heard of only when it had passed"),
        pytest.param([PASSED.replace(rank=None)], 0, "Training", id="no rank had it first"),
        pytest.param([PASSED.replace(rank=2)], 0, "Training", id="no such rank"),
        pytest.param([PASSED, FAULT.replace(count=2)], 1, "Training", id="the second has yet to pass"),
        pytest.param(
            [PASSED.replace(passed=False), PASSED.replace(repeated=False, rank=None)],
            0,
            "Training",
            id="no repeat",
        ),
        pytest.param([PASSED, PASSED.replace(count=2)], 2, "Moved", id="two move the run"),
    ],
)
def test_node_is_blamed_when_the_fault_has_passed(told, blames, reason):
    status = RUNNING
    for fault in told:
        status = hears(status, non_finite=fault)
    faults = [(each.node, each.count) for each in status.node_faults]
    assert (faults, status.reason) == ([("node-b", blames)] if blames else [], reason)


def test_blame_goes_to_the_node_that_had_the_fault_although_the_rank_has_left_it():
    status = hears(ends(RUNNING), node="node-c", non_finite=PASSED)
    assert [each.node for each in (*status.node_faults, *status.findings)] == ["node-b", "node-b"]
    result = RESULT.replace(findings=[Finding(kind="NonFinite", rank=1, message="step 7")])
    last = exited(0, "Completed", code=0, attempt=1, report={"result": result, "non_finite": PASSED})
    status = decide(run_with(status), last, finished(1, attempt=1, node="node-c")).status
    assert [each.node for each in (*status.findings, *status.result.findings)] == ["node-b", "node-b"]
