"""What the status and the Events say of a run's resumes."""

import asyncio
import json

import pytest

from mnist_api.names import ASSIGNMENT_VARIABLE
from mnist_api.resume import Resume
from mnist_api.worker import Heartbeat
from mnist_operator.cache import Cache
from mnist_operator.cluster import ApiKind
from mnist_operator.executor import Executor
from mnist_operator.manifests.environment import rendezvous_variables
from mnist_operator.node_leases import NodeLeases
from mnist_operator.settings import ChartSettings
from mnist_operator.training import Training
from tests.unit.operator.builders import DEFAULTS, RUNNING, at, decide, exited, finished, running, training
from tests.unit.operator.world import World
from tests.unit.samples import RESULT

EXACT, LATER_EXACT = Resume(verdict="Exact", step=10), Resume(verdict="Exact", step=90)
UNCHECKED = Resume(verdict="Unchecked", step=20, message="no step was taken twice")
ROUNDING = Resume(verdict="Rounding", step=30, message="the number of ranks changed")
DIFFERS = Resume(verdict="Differs", step=40, message="the batch of step 41 on rank 1")
LATER_DIFFERS = Resume(verdict="Differs", step=80, message="the loss of step 81 on rank 0")


def hears(run, resume):
    workers = (running(index, attempt=run.status.attempt) for index in (0, 1))
    return decide(run, *workers, heartbeat=Heartbeat(stage="Training", resume=resume)).status


def crashes(run, resume):
    attempt = run.status.attempt
    first = exited(0, "Killed", attempt=attempt, report={"resume": resume})
    return decide(run, first, exited(1, "PeerLost", attempt=attempt)).status


def test_status_has_no_verdict_until_the_run_has_resumed():
    run = training(status=RUNNING)
    ended = decide(run, finished(0), finished(1)).status
    for status in (hears(run, None), crashes(run, None), ended):
        assert "resume" not in status.to_json()
    assert hears(run, EXACT).to_json()["resume"] == {"verdict": "Exact", "step": 10, "message": ""}


@pytest.mark.parametrize("tell", [hears, crashes], ids=["in one attempt", "over attempts"])
@pytest.mark.parametrize(
    ("told", "kept"),
    [
        pytest.param([EXACT, None], EXACT, id="a start that has no verdict yet"),
        pytest.param([EXACT, LATER_EXACT], LATER_EXACT, id="the later of two alike"),
        pytest.param([EXACT, UNCHECKED, LATER_EXACT], UNCHECKED, id="unchecked"),
        pytest.param([UNCHECKED, ROUNDING, UNCHECKED], ROUNDING, id="rounding"),
        pytest.param([ROUNDING, DIFFERS, LATER_EXACT], DIFFERS, id="differs"),
        pytest.param([DIFFERS, LATER_DIFFERS], DIFFERS, id="the first that differs"),
    ],
)
def test_status_keeps_the_worst_verdict(tell, told, kept):
    run = training(status=RUNNING)
    for resume in told:
        run = training(status=tell(run, resume).to_json())
    assert (run.status.resume, run.status.attempt) == (kept, len(told) if tell is crashes else 0)


def test_next_attempt_is_told_the_verdict_so_far():
    run = training(status=crashes(training(status=RUNNING), DIFFERS).to_json())
    variables = {each["name"]: each.get("value") for each in rendezvous_variables(run, 1, 30)}
    assert json.loads(variables[ASSIGNMENT_VARIABLE])["resume"] == DIFFERS.to_json()


@pytest.mark.parametrize(("known", "in_result"), [(EXACT, DIFFERS), (DIFFERS, LATER_EXACT), (DIFFERS, None)])
def test_finished_run_has_the_worse_of_its_status_and_its_result(known, in_result):
    run = training(status=RUNNING | {"resume": known.to_json()})
    last = exited(0, "Completed", code=0, report={"result": RESULT.replace(resume=in_result)})
    status = decide(run, last, finished(1)).status
    assert (status.phase, status.resume) == ("Succeeded", DIFFERS)


def test_resume_that_differs_is_announced_once():
    world = World({})
    world.store(ApiKind.TRAINING, world.run | {"status": RUNNING})

    def warnings_after(tell, resume):
        # A new executor each time, as after a restart of the operator.
        executor = Executor(
            world, Cache(DEFAULTS, lambda run: None), ChartSettings(defaults=DEFAULTS), NodeLeases(world)
        )
        run = Training.parse(world.run, DEFAULTS)
        assert asyncio.run(executor.write_status(run, tell(run, resume), at(30)))
        return [each for each in world.objects[ApiKind.EVENT].values() if each["reason"] == "ResumeDiffers"]

    assert [warnings_after(hears, each) for each in (EXACT, UNCHECKED, ROUNDING)] == [[], [], []]
    (event,) = warnings_after(hears, DIFFERS)
    assert event["type"] == "Warning"
    assert event["message"].startswith("the resume from step 40 differs from the first time")
    assert "the batch of step 41 on rank 1: keep what decides the data" in event["message"]
    for tell, resume in ((hears, DIFFERS), (crashes, DIFFERS), (hears, LATER_DIFFERS), (hears, LATER_EXACT)):
        assert warnings_after(tell, resume) == [event]
