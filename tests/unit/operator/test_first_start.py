"""A run's first Job comes before its first status."""

import asyncio
import contextlib
from http import HTTPStatus

import pytest

from mnist_operator.cache import WATCHED
from mnist_operator.cluster import ApiError, ApiKind
from mnist_operator.observed import Job
from mnist_operator.policies.diagnosis import stuck_objects
from mnist_operator.settings import Defaults
from tests.unit.operator.builders import S3, UID, at
from tests.unit.operator.world import Operator, World


def passes(operator, count):
    for _ in range(count):
        for kind in WATCHED:
            operator.hear(kind, 99)
        asyncio.run(operator.work())


def test_new_run_costs_one_status_write_and_goes_first_only_until_it_has_a_job():
    world = World({})
    operator = Operator(world)
    passes(operator, 1)
    assert (len(world.objects[ApiKind.JOB]), world.run["status"]) == (1, {})
    assert not operator.cache.is_new(UID)
    passes(operator, 3)
    assert (world.run["status"]["phase"], world.run["status"]["reason"]) == ("Pending", "Scheduling")
    assert len(world.log[ApiKind.TRAINING]) == 2  # its creation, and that write


def test_upgrade_between_the_first_job_and_the_first_status_changes_no_default():
    world, old = World({}), Defaults.model_validate({"image": "trainer:old", "storage": S3})
    passes(Operator(world, old), 1)
    upgraded = Operator(world, Defaults(image="trainer:new"))
    passes(upgraded, 1)
    assert world.run["status"]["storage"]["url"].startswith("s3://bucket/runs/")
    world.edit(workers=3)
    passes(upgraded, 3)
    spec = list(world.objects[ApiKind.JOB].values())[-1]["spec"]
    assert (spec["completions"], spec["template"]["spec"]["containers"][0]["image"]) == (3, "trainer:old")


@pytest.mark.parametrize("change", [{"status": {"phase": "Succeeded"}}, {"spec": {"suspend": True}}])
def test_run_that_only_looks_new_to_a_lagging_watch_gets_no_job(change):
    world = World({})
    operator = Operator(world)
    asyncio.run(operator.begin())
    world.store(ApiKind.TRAINING, world.run | change)
    asyncio.run(operator.work())
    assert not world.objects[ApiKind.JOB]


def test_first_job_that_is_deleted_before_any_status_is_not_replaced_while_its_pods_run():
    world = World({})
    operator = Operator(world)
    passes(operator, 1)
    while chores := list(world.chores()):
        chores[0]()
    world.delete_job(*world.objects[ApiKind.JOB].values())
    operator.hear(ApiKind.JOB, 99)  # and nothing of the pods
    asyncio.run(operator.work())
    assert (len(world.running()), world.objects[ApiKind.JOB]) == (2, {})
    assert world.run["status"]["phase"] == "Pending"


@pytest.mark.parametrize(
    ("code", "reason"),
    [(HTTPStatus.FORBIDDEN, "CreateRefused"), (HTTPStatus.INTERNAL_SERVER_ERROR, "Creating")],
)
def test_first_start_that_fails_shows_in_status(code, reason):
    class Unwilling(World):
        async def create(self, kind, item):
            raise ApiError(code, "no")

    world = Unwilling({})
    operator = Operator(world)
    for _ in range(2):
        with contextlib.suppress(ApiError):  # the queue would try again
            passes(operator, 1)
    assert (world.run["status"]["phase"], world.run["status"]["reason"]) == ("Pending", reason)


@pytest.mark.parametrize(("status", "searched"), [({}, False), ({"startTime": at(1).isoformat()}, True)])
def test_events_of_a_job_without_pods_are_searched_only_once_its_controller_has_tried(status, searched):
    world = World({})
    passes(Operator(world), 1)
    (made,) = world.objects[ApiKind.JOB].values()
    job = Job.parse(made | {"status": status})
    assert stuck_objects(job, [], None, at(60)) == [job.uid] * searched
