"""A silent worker is lost as soon as its node has missed one renewal, unless the API server was away."""

import asyncio

import pytest

from mnist_operator.actions import DeleteWorker, StartAttempt
from mnist_operator.cluster import ApiError, ApiKind, Contact
from mnist_operator.manifests import children
from mnist_operator.node_leases import NodeLeases
from mnist_operator.observed import Observed
from mnist_operator.policies import liveness
from tests.unit.operator.builders import RUNNING, at, decide, exited, job, placed, running, training
from tests.unit.operator.test_lost_nodes import FIRST, SECOND, down, hears, seen
from tests.unit.operator.world import Operator, World

SILENT = RUNNING | {"reason": "WorkerSilent"}


class Server:
    """Its clock is an hour ahead of the operator's, and the node's a day behind."""

    def __init__(self):
        self.second, self.renewed, self.reads, self.forbids, self.stamps = 0, 0, 0, False, True
        self.contact = Contact(lambda: self.second)
        self.leases = NodeLeases(self)

    def pass_until(self, second):
        while self.second < second:
            self.second += 1
            self.answer()

    def answer(self):
        self.contact.answered(at(3600 + self.second).strftime("%a, %d %b %Y %H:%M:%S GMT"))

    async def get(self, kind, namespace, name):
        self.reads += 1
        if self.forbids:
            raise ApiError(403, "forbidden")
        self.answer()
        stamps = [{"time": at(3600 + self.renewed).isoformat()}] if self.stamps else []
        return {
            "metadata": {"resourceVersion": str(self.renewed), "managedFields": stamps},
            "spec": {"leaseDurationSeconds": 40, "renewTime": at(self.renewed - 86400).isoformat()},
        }

    def first_overdue(self, start, end, *, renews=False):
        for second in range(start, end):
            self.pass_until(second)
            self.renewed = second - second % 10 if renews else self.renewed
            if asyncio.run(self.leases.check(["b"], at(second)))[0]:
                return second
        return None


def test_node_is_overdue_three_seconds_after_its_renewal_was_due_and_is_read_twice():
    server = Server()
    server.renewed = 100
    assert (server.first_overdue(106, 200), server.reads) == (113, 2)
    assert (server.leases.overdue(at(120)), server.leases.overdue(at(300))) == ({"b"}, set())


def test_node_that_renews_is_never_overdue_and_is_read_once_a_renewal():
    server = Server()
    assert (server.first_overdue(100, 200, renews=True), server.reads) == (None, 10)


def test_lease_without_the_servers_stamp_is_timed_from_its_first_reading():
    server = Server()
    server.stamps = False
    assert server.first_overdue(106, 200) == 119


@pytest.mark.parametrize("refuses", [False, True], ids=["hangs", "refuses"])
def test_nodes_get_time_to_reach_an_api_server_that_was_away(refuses):
    server = Server()
    server.pass_until(158 if refuses else 100)
    server.second, server.renewed = 160, 100
    if refuses:
        server.contact.broke()
    assert server.first_overdue(160, 300) == 180


def test_operator_without_the_right_to_leases_waits_for_kubernetes():
    server = Server()
    server.forbids = True
    assert (server.first_overdue(100, 220), server.reads) == (None, 2)


@pytest.mark.parametrize(
    ("overdue", "contact", "reason"),
    [
        pytest.param("b", seen(hears([1])), "NodeLost", id="both signs"),
        pytest.param("a", seen(None, {1: hears([0])}), "NodeLost", id="both signs for worker 0"),
        pytest.param("", seen(hears([1])), "WorkerSilent", id="it renews"),
        pytest.param("a", seen(hears([1])), "WorkerSilent", id="another node"),
        pytest.param("ab", seen(hears([])), "Training", id="heard again"),
    ],
)
def test_attempt_ends_before_the_node_is_not_ready(overdue, contact, reason):
    scene = {"nodes": down(), "overdue": frozenset(overdue), "recheck_at": at(37)}
    decided = decide(training(status=SILENT), FIRST, SECOND, **scene, **contact)
    assert (decided.status.reason, decided.wake_at) == (reason, at(37))
    deleted = [each.worker.node for each in decided.actions if isinstance(each, DeleteWorker)]
    assert deleted == ([overdue] if reason == "NodeLost" else [])


def test_no_lease_is_read_for_a_run_that_trains():
    observed = Observed(workers=(FIRST, SECOND), nodes=down(), **seen(hears([])))
    assert liveness.in_doubt(training(status=RUNNING).status, observed, at(30)) == []


def test_next_attempt_starts_at_once_and_keeps_off_the_node():
    scene = {"nodes": down(), "overdue": frozenset("b")}
    workers = exited(0, "Interrupted", halted_at=at(19)), running(1, node="b", deleted_by=at(60))
    run = training(status=RUNNING | {"phase": "Restarting", "reason": "NodeLost"})
    run = training(status=decide(run, *workers, **scene).status.to_json())
    assert decide(run, *workers, jobs=[job(run, attempt=0)], **scene).actions == [StartAttempt(1, False)]
    pod = children.job(run, 1, one_node=False, overdue_nodes={"b"})["spec"]["template"]["spec"]
    [term] = pod["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert term["preference"]["matchFields"] == [
        {"key": "metadata.name", "operator": "NotIn", "values": ["b"]}
    ]

    # Where the scheduler has no other choice, new attempts would only go round in circles.
    for node, attempt in (("b", 1), ("c", 2)):
        worker = placed(0, attempt=1, node=node, acknowledged=False)
        assert decide(run, worker, nodes=down(), overdue=frozenset("bc")).status.attempt == attempt


@pytest.mark.parametrize("reports_again", [True, False])
def test_node_that_is_not_ready_just_after_the_api_server_was_away_gets_time_to_report(reports_again):
    world = World({"workers": 1})
    operator = Operator(world)

    def reason():
        for kind in operator.heard:
            operator.hear(kind, 99)
        asyncio.run(operator.work())
        return world.run["status"].get("reason")

    reason()
    while chore := next(world.chores(), None):
        chore()
    assert reason() == "Training"
    world.contact.broke()
    world.pass_time(60)
    world.contact.answered("")
    [node] = world.objects[ApiKind.NODE]
    world.set_node(node, ready=False)
    world.pass_time(19)
    assert reason() == "Training"
    world.set_node(node, ready=reports_again)
    world.pass_time(1)
    assert reason() == ("Training" if reports_again else "NodeLost")


def test_server_that_gave_only_errors_for_a_while_was_away():
    second = 0
    contact = Contact(lambda: second)
    for second, was_away in ((2, False), (62, True)):  # noqa: B007
        contact.answered("")
        assert contact.was_just_away == was_away
