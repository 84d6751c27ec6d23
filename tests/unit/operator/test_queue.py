"""A run holds its place and its quota through a reservation. Kueue's messages are as 0.19.2 gave them."""

import asyncio
from dataclasses import replace

import pytest

from mnist_operator.actions import CreateSpares, DeleteJob, HaltWorker, ReportToQueue, StartAttempt
from mnist_operator.cluster import ApiKind
from mnist_operator.observed import Job, Reservation, Workload
from tests.unit.operator import builders
from tests.unit.operator.builders import (
    EPOCH,
    RUNNING,
    S3,
    UID,
    at,
    exited,
    pending,
    placed,
    running,
    training,
)
from tests.unit.operator.world import Operator, World

KUEUE = "kueue.x-k8s.io"
LABELS = {f"{KUEUE}/queue-name": "gpus"}


def queued(spec=None, status=None, **metadata):
    return training({"storage": S3} | (spec or {}), status, labels=LABELS, **metadata)


def waiting(run, **fields):
    ordinary = {"shape": run.shape, "request": run.queue_request, "created": EPOCH, "size": run.spec.workers}
    return Reservation(name="held", uid="held", owner_uid=UID, **ordinary | fields)


def admitted(run, **fields):
    return waiting(run, **{"admitted": True, "active": 2, "ready": 2} | fields)


def job(run, **fields):
    return builders.job(run, in_queue=False, **fields)


def decide(run, *workers, **scene):
    return builders.decide(run, *workers, **{"jobs": [job(run)]} | scene)


def workload(quota="False", message="", checks=()):
    conditions = [{"type": "QuotaReserved", "status": quota, "message": message}]
    status = {"conditions": conditions, "admissionChecks": list(checks)}
    return Workload.parse({"metadata": {"name": "w"}, "spec": {}, "status": status})


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (workload(message="LocalQueue gpus doesn't exist"), "doesn't exist): correct the label"),
        (workload(message="current podset request (8) > maximum capacity (4)"), "(4)): ask for less"),
        (
            workload(message="insufficient unused quota for cpu in flavor all, 1 more needed"),
            "1 more needed)",
        ),
        (workload("True", checks=[{"name": "nodes", "state": "Pending"}]), "admission check nodes: Pending"),
    ],
)
def test_waiting_run_gives_the_queues_reason(found, words):
    run = queued()
    decided = decide(run, jobs=[], reservations=(waiting(run),), workload=found, second=3)
    assert (decided.status.reason, decided.actions, decided.wake_at) == ("Queued", [], at(9))
    assert words in decided.status.message


def test_workers_start_only_once_the_queue_knows_to_wait_for_them_and_at_the_admitted_size():
    run = queued({"workers": 4, "minWorkers": 2})
    held = waiting(run, admitted=True, size=3)
    assert decide(run, jobs=[], reservations=(held,)).actions == [ReportToQueue(held, 3, 0)]
    decided = decide(run, jobs=[], reservations=(held := replace(held, active=3),))
    assert (decided.status.size, decided.actions) == (3, [StartAttempt(0, False, held)])

    run = queued({"workers": 4, "minWorkers": 2}, RUNNING | {"size": 3})
    decided = decide(run, *map(running, range(3)), jobs=[job(run, size=3)], reservations=(held,))
    assert decided.status.message == "training on 3 of 4 workers: the queue had quota for no more"
    assert decided.actions == [ReportToQueue(held, 3, 3)]  # and no spares, which have no quota


def test_run_shrinks_and_grows_within_what_was_admitted():
    spec = {"workers": 5, "minWorkers": 2}
    run = queued(spec, {"size": 4})
    held = admitted(run, size=4, active=4, ready=0)
    workers = placed(0), placed(1), *(pending(index, unschedulable="Insufficient cpu") for index in (2, 3))
    run = queued(spec, decide(run, *workers, jobs=[job(run, size=4)], reservations=(held,)).status.to_json())
    decided = decide(run, jobs=[], reservations=(held,))
    assert (decided.status.size, decided.actions) == (2, [StartAttempt(1, False, held)])
    run = queued(spec, RUNNING | {"size": 2})
    decided = decide(run, running(0), running(1), jobs=[job(run, size=2)], reservations=(held,))
    assert CreateSpares(0, 2) in decided.actions


def test_failure_keeps_the_quota():
    run = queued(status=RUNNING)
    held, workers = admitted(run), (exited(0, "Exception"), exited(1, "PeerLost"))
    decided = decide(run, *workers, reservations=(held,))
    assert decided.actions == [ReportToQueue(held, 2, 0)]
    run, held = queued(status=decided.status.to_json()), replace(held, ready=0)
    assert decide(run, *workers, jobs=[job(run, attempt=0)], reservations=(held,)).actions == [
        StartAttempt(1, False, held)
    ]


def test_preempted_run_gives_its_quota_back_once_it_has_saved_and_shows_that_step():
    run = queued(status=RUNNING)
    held, workers = waiting(run, active=2), (running(0), running(1))
    run = queued(status=decide(run, *workers, reservations=(held,)).status.to_json())
    assert (run.status.restarts, run.status.restarts_by_cause) == (0, {"Evicted": 1})
    scene = {"jobs": [job(run, attempt=0)], "reservations": (held,)}
    assert decide(run, *workers, **scene).actions == [HaltWorker(each) for each in workers]
    stopped = [exited(index, "Interrupted", step=57, halted_at=at(19)) for index in (0, 1)]
    for active, reason in ((True, "Queued"), (False, "Deactivated")):
        decided = decide(run, *stopped, **scene, workload=Workload(name="w", active=active))
        assert (decided.status.reason, decided.status.display.step) == (reason, "57/470")
        assert decided.actions == [ReportToQueue(held, 0, 0)]


def test_deactivated_run_says_that_it_is_stopping_until_it_shows_the_step_that_it_saved():
    known = {"progress": {"step": 36, "totalSteps": 470}, "checkpoint": {"step": 20}}
    run = queued(status={"phase": "Restarting", "attempt": 1} | known)
    scene = {"jobs": [job(run, attempt=0)], "reservations": (waiting(run, active=2),)}
    scene["workload"] = Workload(name="w", active=False)
    status = decide(run, running(0), running(1), **scene).status
    assert (status.reason, status.message.endswith("stopping the workers")) == ("Deactivated", True)

    saved = {"step": 39, "halted_at": at(19), "report": {"checkpoint": {"step": 39}}}
    stopped = [exited(index, "Interrupted", **saved) for index in (0, 1)]
    status = decide(queued(status=status.to_json()), *stopped, **scene).status
    assert (status.progress.step, status.checkpoint.step, "spec.active" in status.message) == (39, 39, True)


def test_deactivated_run_whose_reservation_kueue_has_deleted_stays_out():
    run = queued(status={"phase": "Pending", "reason": "Deactivated", "attempt": 1})
    decided = decide(run, exited(0), exited(1), jobs=[job(run, attempt=0)])
    assert (decided.status.reason, decided.actions) == ("Deactivated", [])


@pytest.mark.parametrize(
    ("spec", "status"),
    [({"suspend": True}, {}), ({"image": "other"}, {}), ({}, {"phase": "Failed"})],
    ids=["suspended", "edited", "ended"],
)
def test_reservation_goes_after_the_pods(spec, status):
    held, run = admitted(queued(), ready=0), queued(spec, {"phase": "Restarting", "attempt": 1} | status)
    assert DeleteJob(held) not in decide(run, running(0), jobs=[], reservations=(held,)).actions
    assert DeleteJob(held) in decide(run, exited(0), jobs=[], reservations=(held,)).actions


def test_edited_annotation_replaces_only_a_reservation_that_waits():
    run = queued(annotations={f"{KUEUE}/admission-gated-by": "example.com/gate"})
    held = waiting(run)
    assert decide(queued(), jobs=[], reservations=(held,)).actions == [
        DeleteJob(held),  # first, as a refusal of the next would end the pass
        StartAttempt(0, False),
    ]
    held = admitted(run, ready=0)
    assert decide(queued(), jobs=[], reservations=(held,)).actions == [StartAttempt(0, False, held)]


def applied(*, drops_managed_by=False):
    world = World({"workers": 4, "minWorkers": 2})
    annotations = {
        f"{KUEUE}/podset-required-topology": "rack",
        f"{KUEUE}/elastic-job": "true",
        f"provreq.{KUEUE}/maxRunDurationSeconds": "600",
        "example.com/note": "mine",
    }
    world.run["metadata"] |= {"labels": LABELS, "annotations": annotations}
    world.drops_managed_by = drops_managed_by
    asyncio.run((operator := Operator(world)).work())
    [created] = world.objects[ApiKind.JOB].values()
    return world, operator, created


def test_kueues_annotations_reach_the_reservation_and_its_decision_the_workers():
    world, operator, held = applied()
    assert {key: value for key, value in held["metadata"]["annotations"].items() if "mnist" not in key} == {
        f"{KUEUE}/podset-required-topology": "rack",
        f"{KUEUE}/job-min-parallelism": "2",
        f"provreq.{KUEUE}/maxRunDurationSeconds": "600",
    }
    template = held["spec"]["template"]
    assert template["metadata"]["annotations"][f"{KUEUE}/podset-required-topology"] == "rack"

    placement = {"nodeSelector": {"pool": "spot"}, "schedulingGates": [{"name": f"{KUEUE}/topology"}]}
    template["spec"] |= placement
    template["metadata"]["labels"] |= {f"{KUEUE}/podset": "main", "job-name": "held"}
    held["spec"] |= {"suspend": False, "parallelism": 3}
    world.store(ApiKind.JOB, held | {"status": {"active": 3}})
    operator.hear(ApiKind.JOB, 9)
    asyncio.run(operator.work())
    _, workers = world.objects[ApiKind.JOB].values()
    template = workers["spec"]["template"]
    assert placement.items() <= template["spec"].items()
    assert {f"{KUEUE}/podset", "job-name"} & template["metadata"]["labels"].keys() == {f"{KUEUE}/podset"}
    assert {"name": "WORLD_SIZE", "value": "3"} in template["spec"]["containers"][0]["env"]
    parsed = Job.parse(workers)
    assert (parsed.size, parsed.in_queue, parsed.queued, parsed.owner_uid) == (3, False, False, UID)


def test_cluster_that_would_run_a_reservations_pods_gets_the_workers_job_in_the_queue():
    parsed = Job.parse(applied(drops_managed_by=True)[2])
    assert (parsed.size, parsed.in_queue, parsed.queued) == (4, True, True)


def test_worker_that_is_stopped_before_it_has_resumed_does_not_take_the_run_back_to_step_0():
    known = {"progress": {"step": 57, "totalSteps": 470}, "checkpoint": {"step": 57}}
    run = queued(status={"phase": "Restarting", "attempt": 1} | known)
    stopped = exited(0, "Interrupted", step=0, halted_at=at(19))
    assert decide(run, stopped, jobs=[], reservations=(waiting(run),)).status.display.step == "57/470"
