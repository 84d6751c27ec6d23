"""A run that began under the last release goes on under this operator, in pods that keep their old image.

The code of a4f7adc wrote `released/a4f7adc.json`: a status in the middle of training, what the workers then
say, and the containers that its operator made after their crash. Never write it anew with later code.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mnist_api.names import ASSIGNMENT_VARIABLE
from mnist_api.resume import Resume
from mnist_api.worker import Heartbeat, Report
from mnist_operator.manifests import children
from mnist_operator.observed import read_untrusted
from mnist_operator.settings import Defaults
from tests.unit.operator.builders import decide, exited, job, running, training

RELEASED = json.loads(Path(__file__).with_name("released").joinpath("a4f7adc.json").read_text())
UPGRADED = Defaults(image="trainer:new", supervisor_image="supervisor:new", image_has_supervisor=True)

pytestmark = pytest.mark.parametrize("old", RELEASED.values(), ids=RELEASED)


def upgraded_pass(old, *workers, **observed):
    run = training(**old["run"], defaults=UPGRADED)
    return decide(run, *workers, jobs=[job(run, shape=old["shape"])], **observed)


def ended_with(report):
    worker = exited(0)
    return replace(worker, exit=replace(worker.exit, report=read_untrusted(Report, json.dumps(report))))


def holds(new, old):
    """Whether `new` says all that `old` does. A worker of a4f7adc skips the fields that it does not know."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return new == old


def test_pods_are_left_alone_and_still_heard(old):
    heartbeat = read_untrusted(Heartbeat, json.dumps(old["heartbeat"]))
    decided = upgraded_pass(old, running(0), running(1), heartbeat=heartbeat)
    status = decided.status
    assert (decided.actions, status.reason, status.attempt) == ([], "Training", 0)
    assert (status.progress.step, status.restarts, status.resume) == (120, 1, None)


@pytest.mark.parametrize("resume", [None, Resume(verdict="Exact", step=100)])
def test_restart_gives_the_old_image_all_that_its_own_operator_did(old, resume):
    status = upgraded_pass(old, ended_with(old["crashReport"]), exited(1, "PeerLost")).status
    assert (status.phase, status.attempt, status.restarts) == ("Restarting", 1, 2)
    run = training(old["run"]["spec"], status.replace(resume=resume).to_json(), UPGRADED)
    pod = children.job(run, 1, one_node=False)["spec"]["template"]["spec"]
    containers = [*pod.get("initContainers", []), *pod["containers"]]
    for new, before in zip(containers, old["containersAfterCrash"], strict=True):
        assert holds(new, {key: value for key, value in before.items() if key != "env"})
        assert new.get("command") == before.get("command")
        assert holds(variables(new), variables(before))


def variables(container):
    found = {each["name"]: each for each in container.get("env", [])}
    found.pop("PYTHONPATH", None)  # it was for older images: mnist-train of a4f7adc takes it off its path
    if assignment := found.get(ASSIGNMENT_VARIABLE):
        found[ASSIGNMENT_VARIABLE] = json.loads(assignment["value"])
    return found


@pytest.mark.parametrize(("least", "reason"), [(0.9, "Completed"), (0.999, "AccuracyTooLow")])
def test_result_is_read_and_held_to_a_min_accuracy_that_the_pods_never_heard_of(old, least, reason):
    old = old | {"run": old["run"] | {"spec": old["run"]["spec"] | {"minAccuracy": least}}}
    status = upgraded_pass(old, ended_with(old["finalReport"]), exited(1, "Completed", code=0)).status
    assert (status.reason, status.result.to_json()) == (reason, old["finalReport"]["result"])
