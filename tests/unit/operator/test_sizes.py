"""minWorkers: when a run shrinks and grows, and its spare pods."""

import pytest

from mnist_operator.actions import CreateSpares, DeleteJob, StartAttempt
from mnist_operator.observed import Note, Rival
from tests.unit.operator.builders import RUNNING, S3, at, decide, job, pending, placed, running, training

ELASTIC = {"workers": 4, "minWorkers": 2, "storage": S3}
NO_ROOM = {"unschedulable": "1 Insufficient nvidia.com/gpu"}
QUOTA = {"job-0": Note(reason="FailedCreate", message='pods "x" is forbidden: exceeded quota: gpus')}


def partly_placed(count):
    return [placed(index) if index < count else pending(index, **NO_ROOM) for index in range(4)]


def shrunk(*spares, spec=ELASTIC, second=100, resizes=1, has_spare_job=True):
    run = training(spec, RUNNING | {"size": 3, "restartsByCause": {"Resized": resizes}})
    jobs, spare_jobs = [job(run, size=3)], (job(run, size=1),) * has_spare_job
    workers = map(running, range(3))
    return decide(run, *workers, jobs=jobs, spare_jobs=spare_jobs, spares=spares, second=second)


def test_run_shrinks_to_the_workers_that_were_placed_in_30_seconds():
    assert decide(training(ELASTIC), *partly_placed(3), second=29).status.reason == "Unschedulable"
    status = decide(training(ELASTIC), *partly_placed(3), second=30).status
    assert (status.size, status.restarts, status.last_failure) == (3, 0, None)
    assert status.message.startswith("going on with 3 of 4 workers: no node has room")
    run = training(ELASTIC, status.to_json())
    assert (run.size, decide(run, jobs=[]).actions) == (3, [StartAttempt(1, one_node=False)])


def test_run_shrinks_to_its_quota():
    status = decide(training(ELASTIC), placed(0), placed(1), warnings=QUOTA).status
    assert (status.reason, status.size) == ("Resized", 2)


@pytest.mark.parametrize(
    ("run", "count"),
    [
        pytest.param(training(ELASTIC), 1, id="below minWorkers"),
        pytest.param(training({"workers": 4}), 3, id="no minWorkers"),
        pytest.param(training(ELASTIC, labels={"kueue.x-k8s.io/queue-name": "gpus"}), 3, id="a queue"),
    ],
)
def test_run_waits_for_all_where_it_may_not_shrink(run, count):
    status = decide(run, *partly_placed(count), second=800).status
    assert (status.reason, status.size) == ("Unschedulable", None)


def test_shrunk_run_says_so_and_shows_its_demand():
    decided = shrunk(has_spare_job=False)
    assert decided.status.message == "training on 3 of 4 workers: no node has room"
    assert decided.actions == [CreateSpares(0, 1)]
    assert shrunk(pending(0, **NO_ROOM), second=10**6).actions == []


def test_run_without_storage_does_not_grow():
    assert shrunk(spec={"workers": 4, "minWorkers": 2}, has_spare_job=False).actions == []


@pytest.mark.parametrize(
    ("resizes", "room_since", "due"), [(1, 100, 130), (1, 0, 60), (3, 0, 240), (9, 0, 600)]
)
def test_run_grows_once_the_room_and_its_size_have_lasted(resizes, room_since, due):
    spare = running(0, started_at=at(room_since))
    early = shrunk(spare, resizes=resizes, second=due - 1)
    assert (early.status.phase, early.wake_at) == ("Running", at(due))
    grown = shrunk(spare, resizes=resizes, second=due)
    assert (grown.status.reason, grown.status.size, grown.status.restarts) == ("Resized", None, 0)
    assert [type(action) for action in grown.actions] == [DeleteJob]  # the spare makes room


@pytest.mark.parametrize("spare", [placed(0), running(0, deleted_by=at(9)), running(0, marked_down=True)])
def test_only_a_spare_that_runs_proves_room(spare):
    assert shrunk(spare, second=10**6).status.phase == "Running"


@pytest.mark.parametrize(("least", "attempt"), [(3, 0), (4, 1)])
def test_raising_min_workers_restarts_only_a_run_that_is_below_it(least, attempt):
    assert shrunk(spec=ELASTIC | {"minWorkers": least}).status.attempt == attempt


@pytest.mark.parametrize(("age", "reason"), [(-1, "Yielded"), (1, "PodsRefused")])
def test_run_that_a_quota_leaves_half_created_yields_to_an_older_one(age, reason):
    other = training({"gpusPerWorker": 1}, name="other", creationTimestamp=at(age).isoformat())
    rivals = (Rival(run=other, holds_nodes=True, lacks_quota=True),)
    assert decide(training(), placed(0), warnings=QUOTA, rivals=rivals).status.reason == reason
