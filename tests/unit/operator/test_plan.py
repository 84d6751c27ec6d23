from dataclasses import replace

import pytest

from mnist_api.worker import CheckpointState, Heartbeat, Progress
from mnist_operator.actions import DeleteJob, DeleteWorker, HaltWorker, StartAttempt
from mnist_operator.observed import Rival
from mnist_operator.settings import Defaults
from tests.unit.operator.builders import (
    RUNNING,
    S3,
    at,
    claim,
    decide,
    exited,
    finished,
    job,
    pending,
    placed,
    running,
    training,
)


def true_conditions(status):
    return {each.type for each in status.conditions if each.status == "True"}


def test_new_run_starts_attempt_zero():
    decided = decide(training(), jobs=[])
    assert decided.status.phase == "Pending"
    assert decided.actions == [StartAttempt(0, one_node=False)]


@pytest.mark.parametrize(
    ("workers", "phase", "conditions"),
    [
        ([], "Pending", {"Reconciling"}),
        ([placed(0), pending(1)], "Pending", {"Reconciling"}),
        ([placed(0), placed(1)], "Starting", {"Reconciling"}),
        ([running(0), running(1, ready=False)], "Starting", {"Reconciling"}),
        ([running(0), running(1)], "Running", {"Reconciling", "Running"}),
        ([finished(0), running(1)], "Succeeded", {"Succeeded"}),
        ([exited(0, "InvalidData"), exited(1, "InvalidData")], "Failed", {"Failed", "Stalled"}),
    ],
)
def test_phase_follows_the_workers(workers, phase, conditions):
    status = decide(training(), *workers).status
    assert (status.phase, true_conditions(status)) == (phase, conditions)


def test_nothing_is_written_while_nothing_changes():
    run = training()
    run = replace(run, status=decide(run, running(0), running(1)).status)
    again = decide(run, running(0), running(1), second=500)
    assert (again.status, again.actions) == (run.status, [])


def test_run_keeps_the_defaults_that_it_started_with():
    status = decide(training(), jobs=[]).status.to_json()
    assert training(status=status, defaults=Defaults(image="trainer:2")).defaults.image == "trainer:1"


def test_live_progress_is_rounded_for_people():
    progress = Progress(
        epoch=1, total_epochs=2, step=120, total_steps=470, loss=0.083129, accuracy=0.98512, eta_seconds=125.4
    )
    heartbeat = Heartbeat(stage="Training", progress=progress.replace(samples_per_second=21034.6))
    status = decide(training(), running(0), running(1), heartbeat=heartbeat).status
    assert status.display.to_json() == {
        "ready": "2/2",
        "epoch": "1/2",
        "step": "120/470",
        "stepsPerSecond": "2.8",
        "loss": "0.0831",
        "accuracy": "98.51%",
        "eta": "2m5s",
        "throughput": "21,035/s",
    }


def test_unreachable_worker_only_makes_progress_stale():
    decided = decide(training(status=RUNNING), running(0), running(1), unreachable=True, second=10**6)
    assert (decided.status.phase, decided.actions) == ("Running", [])
    assert "progress is stale" in decided.status.message


def test_run_without_storage_says_what_it_would_lose():
    assert "begins at step 0" in decide(training(), running(0), running(1)).status.message
    assert "not kept" in decide(training(), finished(0), finished(1)).status.message


def test_failing_saves_show_and_clear():
    saved = {"checkpoint": {"step": 40}}
    full = Heartbeat(stage="Training", checkpoint=CheckpointState(error="the volume is full"))
    status = decide(training({"storage": S3}, RUNNING | saved), running(0), running(1), heartbeat=full).status
    assert "the volume is full" in status.message
    assert (status.checkpoint.step, "CheckpointHealthy" in true_conditions(status)) == (40, False)

    mended = Heartbeat(stage="Training", checkpoint=CheckpointState(step=80))
    run = training({"storage": S3}, status.to_json())
    assert "CheckpointHealthy" in true_conditions(
        decide(run, running(0), running(1), heartbeat=mended).status
    )


def test_run_below_its_accuracy_fails_and_keeps_its_result():
    status = decide(training({"minAccuracy": 0.995, "storage": S3}), finished(0), finished(1)).status
    assert (status.phase, status.reason, status.result.accuracy) == ("Failed", "AccuracyTooLow", 0.9921)
    assert "recipe.initFrom: team/example-" in status.message


def test_survivors_are_stopped_before_the_restart_is_counted():
    survivor, unstarted = running(1), placed(2)
    decided = decide(training({"workers": 3}), exited(0, "Exception", "worker 0: boom"), survivor, unstarted)
    assert decided.actions == [HaltWorker(survivor), DeleteWorker(unstarted)]
    assert (decided.status.phase, decided.status.reason, decided.status.restarts) == (
        "Restarting",
        "Exception",
        0,
    )


def in_a_loop(restarts, *, since_last=1, saved=None):
    failure = {"reason": "Evicted", "message": "", "attempt": 0, "time": at(-since_last).isoformat()}
    checkpoint = None if saved is None else {"step": 7, "time": at(saved).isoformat()}
    before = RUNNING | {"restartsInARow": restarts, "lastFailure": failure, "checkpoint": checkpoint}
    return training({"storage": S3, "recovery": {"maxRestarts": 99}}, before)


@pytest.mark.parametrize(("restarts", "delay"), [(0, None), (1, 5), (2, 10), (3, 20), (40, 300)])
def test_delay_between_crashes_grows_to_a_cap(restarts, delay):
    decided = decide(in_a_loop(restarts), exited(0, "Exception"), exited(1, "PeerLost"))
    status = decided.status
    assert (status.attempt, status.restarts, decided.actions) == (1, 1, [])
    assert status.next_attempt_time == (delay and at(30 + delay))


@pytest.mark.parametrize(
    ("restarts", "since_last", "saved", "delay"),
    [
        pytest.param(2, 1, None, None, id="the third"),
        pytest.param(3, 1, None, 5, id="the fourth"),
        pytest.param(3, 200, None, 5, id="after a slow start"),
        pytest.param(50, 20, -1, None, id="saved since the last"),
        pytest.param(6, 20, -21, 40, id="saved only before the last"),
        pytest.param(50, 601, None, None, id="the last was long ago"),
    ],
)
def test_free_restart_waits_only_if_it_repeats_without_progress(restarts, since_last, saved, delay):
    status = decide(in_a_loop(restarts, since_last=since_last, saved=saved), jobs=[], second=0).status
    assert (status.reason, status.restarts) == ("Interrupted", 0)
    assert status.next_attempt_time == (delay and at(delay))


def test_run_whose_every_job_is_deleted_slows_down_to_the_cap():
    status, second, delays = decide(training(), jobs=[]).status, 0, []
    for _ in range(12):
        status = decide(training(status=status.to_json()), second=second).status
        status = decide(training(status=status.to_json()), jobs=[], second=second).status
        delays.append(((status.next_attempt_time or at(second)) - at(second)).total_seconds())
        second += delays[-1]
    assert delays == [0, 0, 0, 5, 10, 20, 40, 80, 160, 300, 300, 300]


def test_last_crash_fails_the_run_and_says_how_to_continue():
    run = training({"storage": {"claimName": "runs"}}, RUNNING | {"restarts": 3, "checkpoint": {"step": 7}})
    status = decide(run, exited(0, "Exception"), exited(1, "PeerLost")).status
    assert (status.phase, status.restarts) == ("Failed", 3)
    assert status.message.endswith(f"storage.claimName: runs and resumeFrom: {run.folder}")


@pytest.mark.parametrize(("second_step", "phase"), [(12, "Failed"), (13, "Restarting")])
def test_out_of_memory_again_at_the_same_step_fails_at_once(second_step, phase):
    first = decide(
        training(status=RUNNING), exited(0, "GpuOutOfMemory", step=12), exited(1, "PeerLost")
    ).status
    again = exited(0, "GpuOutOfMemory", step=second_step, attempt=1), exited(1, "PeerLost", attempt=1)
    assert decide(training(status=first.to_json()), *again).status.phase == phase


BETWEEN = {"phase": "Restarting", "reason": "SpecChanged", "attempt": 1}


def test_next_attempt_waits_for_the_old_pods():
    run = training(status=BETWEEN)
    old, halted = [job(run, attempt=0)], running(1, halted_at=at(20))
    assert decide(run, exited(0), running(1), jobs=old).actions == [HaltWorker(running(1))]
    assert decide(run, exited(0), halted, jobs=old).actions == []
    assert decide(run, exited(0), exited(1), jobs=old).actions == [StartAttempt(1, one_node=False)]


def test_pod_on_a_lost_node_does_not_block_the_next_attempt_for_good():
    run, stuck = training(status=BETWEEN), running(1, deleted_by=at(50))
    assert decide(run, stuck, jobs=[], second=59).actions == []
    assert decide(run, stuck, jobs=[], second=60).actions == [StartAttempt(1, one_node=False)]


def test_old_job_that_could_still_make_pods_is_deleted_first():
    run = training(status=BETWEEN)
    old = job(run, attempt=0)
    assert decide(run, exited(0), jobs=[old]).actions == [DeleteJob(old)]


def test_only_the_last_failure_keeps_its_pods():
    failure = {"reason": "Exception", "message": "", "attempt": 1, "time": at(0).isoformat()}
    run = training(status={"phase": "Restarting", "attempt": 2, "lastFailure": failure})
    jobs = [job(run, attempt=attempt) for attempt in range(3)]
    assert decide(run, exited(0, attempt=1), exited(1, attempt=1), jobs=jobs).actions == [DeleteJob(jobs[0])]


def test_run_that_finishes_while_it_is_being_stopped_succeeds():
    run = training(status=BETWEEN)
    assert decide(run, finished(0), finished(1), jobs=[job(run, attempt=0)]).status.phase == "Succeeded"


@pytest.mark.parametrize(
    ("edit", "restarts"),
    [
        ({"workers": 3}, True),
        ({"engine": "deepspeed"}, True),
        ({"image": "other"}, True),
        ({"resources": {"limits": {"cpu": 1}}}, True),
        ({"recovery": {"stallTimeoutSeconds": 9}}, True),
        ({"recovery": {"maxRestarts": 9, "startTimeoutSeconds": 9}}, False),
        ({"minAccuracy": 0.5, "activeDeadlineSeconds": 99, "podRetentionSeconds": 1}, False),
        ({"checkpoint": {"keep": 2}, "engine": "ddp"}, False),
    ],
)
def test_only_edits_that_pods_see_start_a_new_attempt(edit, restarts):
    status = decide(training(edit, RUNNING), running(0), running(1), jobs=[job(training())]).status
    assert (status.attempt, status.restarts, status.last_failure) == (int(restarts), 0, None)


def test_suspension_stops_the_clock_and_is_no_restart():
    status = decide(training({"suspend": True}, RUNNING), running(0), running(1)).status
    assert (status.phase, status.active_seconds, status.restarts_by_cause) == ("Suspended", 30, {})
    assert decide(training({"suspend": True}, status.to_json()), jobs=[]).actions == []
    assert decide(training({}, status.to_json()), jobs=[]).actions == [StartAttempt(1, one_node=False)]


def test_deadline_sums_over_attempts():
    run = training({"activeDeadlineSeconds": 100}, RUNNING | {"activeSeconds": 60})
    assert decide(run, running(0), running(1), second=39).wake_at == at(40)
    status = decide(run, running(0), running(1), second=40).status
    assert (status.phase, status.reason, status.active_seconds) == ("Failed", "DeadlineExceeded", 100)


def test_deadline_does_not_run_while_waiting_for_nodes():
    run = training({"activeDeadlineSeconds": 10})
    assert decide(run, pending(0), pending(1), second=800).status.phase == "Pending"


@pytest.mark.parametrize(
    ("workers", "reason", "restarts"),
    [
        ([placed(0), pending(1, unschedulable="0/1 nodes")], "StartTimeout", 0),
        ([running(0, ready=False), running(1, ready=False)], "RendezvousTimeout", 1),
        ([running(0, ready=False), placed(1)], "StartingWorkers", 0),  # a slow pull
        ([pending(0, unschedulable="0/1 nodes"), pending(1)], "Unschedulable", 0),  # holds nothing
    ],
)
def test_start_timeout(workers, reason, restarts):
    assert decide(training(), *workers, second=899).status.attempt == 0
    status = decide(training(), *workers, second=900).status
    assert (status.reason, status.restarts) == (reason, restarts)


def elder(spec=None, *, second=-1, **metadata):
    metadata = {"name": "old", "creationTimestamp": at(second).isoformat()} | metadata
    return Rival(run=training({"gpusPerWorker": 1} | (spec or {}), **metadata), holds_nodes=False)


ELDER = elder()


@pytest.mark.parametrize(
    ("rival", "yields"),
    [
        (ELDER, True),
        (elder(second=1), False),
        (elder({"gpusPerWorker": 0}), False),
        (elder({"nodeSelector": {"pool": "b"}}), False),
    ],
)
def test_partly_placed_run_yields_to_an_older_one_that_wants_its_room(rival, yields):
    run = training({"gpusPerWorker": 1, "nodeSelector": {"pool": "a"}})
    status = decide(
        run, placed(0), pending(1, unschedulable="1 Insufficient nvidia.com/gpu"), rivals=(rival,)
    ).status
    assert (status.reason == "Yielded", status.restarts) == (yields, 0)


@pytest.mark.parametrize(("holds_nodes", "reason"), [(False, "Unschedulable"), (True, "Yielded")])
def test_older_run_that_never_fits_does_not_starve_a_younger_run(holds_nodes, reason):
    run = training({"gpusPerWorker": 1}, {"phase": "Pending", "restartsByCause": {"Yielded": 2}})
    workers = placed(0), pending(1, unschedulable="1 Insufficient nvidia.com/gpu")
    assert decide(run, *workers, rivals=(replace(ELDER, holds_nodes=holds_nodes),)).status.reason == reason


def test_yielding_does_not_name_another_tenants_run():
    run, rivals = training({"gpusPerWorker": 1}), (elder(namespace="other", name="secret"),)
    status = decide(
        run, placed(0), pending(1, unschedulable="1 Insufficient nvidia.com/gpu"), rivals=rivals
    ).status
    assert (status.reason, "secret" in status.message) == ("Yielded", False)


def test_yielded_run_returns_as_soon_as_the_older_one_is_placed():
    waiting = {"phase": "Pending", "reason": "Yielded", "attempt": 1, "nextAttemptTime": at(99).isoformat()}
    run = training({"gpusPerWorker": 1}, waiting)
    assert decide(run, jobs=[], rivals=(ELDER,)).actions == []
    assert decide(run, jobs=[]).actions == [StartAttempt(1, one_node=False)]


def test_queued_run_is_not_timed_out():
    run = training({"activeDeadlineSeconds": 5}, labels={"kueue.x-k8s.io/queue-name": "gpus"})
    status = decide(run, jobs=[job(run, queued=True)], second=10**6).status
    assert (status.phase, status.reason, status.attempt) == ("Pending", "Queued", 0)


@pytest.mark.parametrize(("mode", "one_node"), [("ReadWriteOnce", True), ("ReadWriteMany", False)])
def test_unshared_claim_keeps_the_workers_on_one_node(mode, one_node):
    decided = decide(training({"storage": {"claimName": "runs"}}), jobs=[], claim=claim(mode))
    assert decided.actions == [StartAttempt(0, one_node=one_node)]


FAILED = {"phase": "Failed", "reason": "DeadlineExceeded", "completionTime": at(20).isoformat()}


def test_failed_run_holds_nothing_and_keeps_its_logs():
    run = training(status=FAILED)
    decided = decide(run, running(0), exited(1))
    assert (decided.status, decided.actions) == (run.status, [HaltWorker(running(0))])


def test_culprits_logs_stay_when_a_peer_is_stuck_terminating():
    assert decide(training(status=FAILED), exited(0), running(1, deleted_by=at(1))).actions == []


def test_sidecar_does_not_keep_a_finished_run_alive():
    run = training(status=decide(training(), finished(0), finished(1)).status.to_json())
    kept = finished(1, ended=False)
    assert decide(run, finished(0), kept, second=40).actions == [HaltWorker(kept)]


@pytest.mark.parametrize(
    ("spec", "reason", "second", "actions"),
    [
        ({"storage": S3}, "Exception", 24, []),
        ({"storage": S3}, "Exception", 25, [lambda pod: DeleteWorker(pod, grace=5)]),
        # The pod has the only copy of the log.
        ({}, "Completed", 25, [HaltWorker]),
        ({}, "Exception", 25, [HaltWorker]),
        ({"storage": S3}, "StorageFailed", 25, [HaltWorker]),
        ({"storage": S3}, None, 25, [HaltWorker]),
    ],
)
def test_sidecar_that_ignores_sigterm_does_not_get_the_grace_period(spec, reason, second, actions):
    kept = exited(1, reason, ended=False, sidecar_runs=True)
    decided = decide(training(spec, FAILED), exited(0), kept, second=second)
    assert decided.actions == [action(kept) for action in actions]


def test_grace_period_of_a_sidecar_does_not_begin_while_the_survivors_stop():
    kept = exited(1, "Exception", ended=False, sidecar_runs=True)
    assert decide(training(status=RUNNING), running(0), kept, second=40).actions == [HaltWorker(running(0))]


def test_pods_are_deleted_after_their_retention():
    run = training({"podRetentionSeconds": 60}, FAILED)
    early = decide(run, exited(0), exited(1), second=79)
    assert (early.actions, early.wake_at) == ([], at(80))
    assert decide(run, exited(0), exited(1), second=80).actions == [DeleteJob(job(run))]


def test_finished_run_never_runs_again():
    run = training({"workers": 5}, FAILED, generation=2)
    decided = decide(run, jobs=[])
    assert (decided.actions, decided.status) == ([], run.status.replace(observed_generation=2))


def test_unreadable_spec_is_reported_and_leaves_the_pods_alone():
    decided = decide(training({"workerz": 1}, RUNNING), running(0), running(1))
    assert (decided.status.reason, decided.actions) == ("InvalidSpec", [])
