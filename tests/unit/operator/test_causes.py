from dataclasses import replace

import pytest

from mnist_api.worker import Heartbeat
from mnist_operator.actions import DeleteJob, HaltWorker, StartAttempt
from mnist_operator.observed import InitContainer, NodeState, Note, Workload
from tests.unit.operator.builders import (
    RUNNING,
    at,
    claim,
    decide,
    exited,
    job,
    pending,
    placed,
    running,
    training,
)
from tests.unit.samples import RESULT

EVICTED = {"disruption": Note(reason="EvictionByEvictionAPI"), "deleted_by": at(50)}
OVER_ITS_LIMIT = Note(reason="Evicted", message="Pod ephemeral local storage usage exceeds the limit")
HALTED = {"halted_at": at(10)}


def blames(culprit):
    return {"report": {"culprit": culprit}}


@pytest.mark.parametrize(
    ("workers", "reason", "worker", "charged"),
    [
        ([exited(0, "PeerLost", second=19), exited(1, "Exception")], "Exception", 1, True),
        ([exited(0, "Exception", second=21), exited(1, "Exception")], "Exception", 1, True),
        ([exited(0, "PeerLost", second=19), exited(1, code=137)], "Killed", 1, True),
        ([exited(0, "PeerLost"), exited(1, "Killed", oom=True)], "OutOfMemory", 1, True),
        ([exited(0, "PeerLost"), exited(1, code=137, oom=True, **HALTED)], "OutOfMemory", 1, True),
        ([exited(0, "Stalled", **blames(1)), exited(1, code=137, **HALTED)], "Stalled", 1, True),
        ([exited(0, "PeerLost"), exited(1, "PeerLost", second=21)], "PeerLost", 0, True),
        ([exited(0, "PeerLost"), exited(1, "SomethingNew")], "Exception", 1, True),
        ([exited(0, "PeerLost"), exited(1, "Evicted")], "Exception", 1, True),  # no pod talks itself free
        ([exited(0, "PeerLost"), exited(1, code=137, **EVICTED)], "Evicted", 1, False),
        ([exited(0, "Interrupted"), exited(1, "Interrupted", **EVICTED)], "Evicted", 1, False),
        ([exited(0, "PeerLost"), exited(1, code=137, deleted_by=at(20))], "Interrupted", 1, False),
        ([exited(0, "PeerLost")], "Interrupted", 1, False),
        ([exited(0, "Exception"), placed(1, deleted_by=at(30))], "Exception", 0, True),  # in a long pull
        ([exited(0, "Interrupted"), exited(1, "Interrupted", end_reason=OVER_ITS_LIMIT)], "Killed", 1, True),
        ([exited(0, "PeerLost"), placed(1, ended=True)], "NodeLost", 1, False),  # a reboot
        ([exited(0, "Stalled", **blames(1)), running(1, **HALTED)], "NodeLost", 1, False),
        (
            [exited(0, "Interrupted", **HALTED), placed(1, ended=True, end_reason=Note(reason="OutOfcpu"))],
            "NodeRefused",
            1,
            False,
        ),
    ],
)
def test_first_failure_is_told_from_its_echoes(workers, reason, worker, charged):
    status = decide(training(status=RUNNING), *workers, second=60).status
    assert (status.reason, status.last_failure.worker, status.restarts) == (reason, worker, int(charged))
    assert status.restarts_by_cause == {reason: 1}


@pytest.mark.parametrize(
    ("reason", "report", "outcome"),
    [
        ("Interrupted", {"checkpoint": {"step": 7}}, ("Evicted", 7)),
        ("Completed", {"result": RESULT}, ("Completed", None)),
    ],
)
def test_kill_after_the_report_changes_nothing(reason, report, outcome):
    """A worker removes its temporary files last, which can outlast the grace period."""

    def status_after(code):
        first = exited(0, reason, code=code, report=report, **EVICTED)
        return decide(training(status=RUNNING), first, exited(1, reason, code=code), second=60).status

    killed = status_after(137)
    assert (killed.reason, killed.saved_step, killed.restarts) == (*outcome, 0)
    assert killed == status_after(0)


def test_eviction_is_free_even_when_its_pod_is_gone_and_no_restart_is_left():
    run = training({"recovery": {"maxRestarts": 0}}, RUNNING)
    status = decide(run, jobs=[job(run, failure=Note(reason="PodFailurePolicy"))]).status
    assert (status.phase, status.reason, status.attempt) == ("Restarting", "Evicted", 1)


def test_killed_worker_is_not_charged_before_the_kubelet_has_said_why():
    run, killed = training(status=RUNNING), exited(1, code=137, ended=False)
    assert decide(run, exited(0, "PeerLost"), killed, second=21).status.restarts == 0
    assert decide(run, exited(0, "PeerLost"), killed, second=25).status.restarts == 1


def test_most_witnesses_decide_who_stalled():
    workers = exited(0, "Stalled", **blames(2)), exited(1, "Stalled", **blames(2))
    cut_off = exited(2, "Stalled", second=19, **blames(0))
    assert decide(training({"workers": 3}, RUNNING), *workers, cut_off).status.last_failure.worker == 2


def test_echo_is_not_shown_while_the_culprit_has_not_spoken():
    assert decide(training(status=RUNNING), exited(0, "PeerLost"), running(1)).status.reason == "Training"


def test_image_that_does_not_run_the_trainer_fails_at_once():
    status = decide(training(), exited(0, code=0), exited(1, code=0)).status
    assert (status.phase, status.reason) == ("Failed", "InvalidConfig")


def unfit(why):
    text = f"0/2 nodes are available: {why}. preemption: 0/2 nodes are available: 2 No victims found."
    return {"workers": [pending(0), pending(1, unschedulable=text)]}


def waiting(reason, message):
    return {"workers": [placed(0), placed(1, waiting=Note(reason=reason, message=message))]}


def warning(uid, reason, message, workers):
    return {"workers": workers, "warnings": {uid: Note(reason=reason, message=message)}}


@pytest.mark.parametrize(
    ("scene", "reason", "words"),
    [
        (unfit("2 Insufficient nvidia.com/gpu"), "Unschedulable", "Insufficient nvidia.com/gpu): wait for"),
        (unfit("2 Insufficient cpu"), "Unschedulable", "Insufficient cpu): lower spec.resources"),
        (unfit("1 Insufficient cpu, 1 node(s) had untolerated taint"), "Unschedulable", "spec.tolerations"),
        (unfit("2 node(s) had untolerated taint {a: b}"), "Unschedulable", "spec.tolerations"),
        (unfit("2 node(s) didn't match Pod's node affinity/selector"), "Unschedulable", "spec.nodeSelector"),
        (
            waiting("ImagePullBackOff", 'Back-off pulling image "x"'),
            "ImagePullFailed",
            "worker 1 cannot pull",
        ),
        (waiting("CreateContainerConfigError", 'secret "keys" not found'), "SecretMissing", '"keys"'),
        (
            waiting("CreateContainerConfigError", "couldn't find key K in Secret a/b"),
            "SecretMissing",
            "key K",
        ),
        (waiting("CreateContainerConfigError", "will run as root"), "PodSetupFailed", "will run as root"),
        (
            warning("uid-0-0", "FailedAttachVolume", "Multi-Attach error for volume", [placed(0), placed(1)]),
            "ClaimNotShared",
            "out-of-service",
        ),
        (
            warning("uid-0-1", "FailedMount", 'configmap "code" not found', [placed(0), placed(1)]),
            "ConfigMapMissing",
            "worker 1",
        ),
        (
            warning("job-0", "FailedCreate", 'Error creating: pods "a-x1" is forbidden: exceeded quota', []),
            "PodsRefused",
            "(exceeded quota)",
        ),
        (
            {
                "workers": [running(0, ready=False), running(1, ready=False)],
                "heartbeat": Heartbeat(stage="Rendezvous", missing_workers=[1]),
            },
            "RendezvousPending",
            "worker 1 runs but has not reached worker 0",
        ),
    ],
)
def test_obstacle_is_named_with_its_fix_and_clears(scene, reason, words):
    observed = {key: value for key, value in scene.items() if key != "workers"}
    status = decide(training(), *scene["workers"], **observed).status
    assert status.reason == reason
    assert words in status.message
    assert decide(training(status=status.to_json()), running(0), running(1)).status.reason == "Training"


ON_CLAIM = {"storage": {"claimName": "runs"}}


@pytest.mark.parametrize(
    ("found", "reason"), [(None, "ClaimMissing"), (claim("ReadWriteOncePod"), "ClaimNotShared")]
)
def test_hopeless_claim_is_named_before_any_pod_exists(found, reason):
    decided = decide(training(ON_CLAIM), jobs=[], claim=found)
    assert (decided.status.reason, decided.actions) == (reason, [])


def test_unbound_claim_is_a_fault_only_after_a_moment():
    run, unbound = training(ON_CLAIM), claim("ReadWriteMany", bound=False)
    workers = [pending(i, unschedulable="pod has unbound immediate PersistentVolumeClaims") for i in (0, 1)]
    assert decide(run, *workers, claim=unbound, second=2).status.reason == "Scheduling"
    assert decide(run, *workers, claim=unbound, second=9).status.reason == "ClaimUnbound"


@pytest.mark.parametrize(
    "second",
    [
        pending(1, unschedulable="1 node(s) didn't match pod affinity rules"),
        pending(
            1, unschedulable="1 Insufficient cpu, 2 node(s) didn't match PersistentVolume's node affinity"
        ),
        pending(
            1, unschedulable="1 Insufficient nvidia.com/gpu, 2 node(s) had volume node affinity conflict"
        ),
        placed(1, node="node-b"),
    ],
)
def test_workers_that_cannot_share_their_claim_are_told_so(second):
    status = decide(training(ON_CLAIM), placed(0), second, claim=claim("ReadWriteOnce")).status
    assert status.reason == "ClaimNotShared"
    assert "ReadWriteMany claim or S3" in status.message


UNREACHABLE = "1 node(s) had untolerated taint {node.kubernetes.io/unreachable: }"
ELSEWHERE = "2 node(s) didn't match PersistentVolume's node affinity"
ONE_DOWN = {"a": NodeState(ready=True), "b": NodeState(ready=False, labels={"pool": "gpu"})}
CONTROL_PLANE = "node-role.kubernetes.io/control-plane"


def tainted(key):
    return ONE_DOWN | {"a": NodeState(ready=True, taints=(key,))}


@pytest.mark.parametrize(
    ("count", "nodes", "selector", "words", "tolerate"),
    [
        (UNREACHABLE, ONE_DOWN, {"pool": "gpu"}, "node b is down", False),
        ("1 node(s) had untolerated taint(s)", ONE_DOWN, {}, "node b is down", False),
        ("2 node(s) had untolerated taint(s)", tainted("gpu"), {}, "node b is down", True),
        ("2 node(s) had untolerated taint(s)", tainted(CONTROL_PLANE), {}, "node b is down", False),
        ("1 node(s) had untolerated taint(s)", None, {}, "shows none that is down", True),
        (
            f"{UNREACHABLE}, 1 node(s) had untolerated taint {{gpu: yes}}",
            ONE_DOWN,
            {},
            "node b is down",
            True,
        ),
        (UNREACHABLE, ONE_DOWN, {"pool": "other"}, "worker 0 (", False),
        (UNREACHABLE, None, {}, "a node is down", False),
    ],
)
def test_dead_nodes_taint_is_not_one_to_tolerate(count, nodes, selector, words, tolerate):
    message = decide(
        training(), pending(0, unschedulable=count, node_selector=selector), nodes=nodes
    ).status.message
    assert (words in message, "spec.tolerations" in message) == (True, tolerate)


@pytest.mark.parametrize(
    ("count", "nodes", "home", "tied"),
    [
        pytest.param(f"{UNREACHABLE}, {ELSEWHERE}", ONE_DOWN, "b", True, id="down"),
        pytest.param(f"{UNREACHABLE}, {ELSEWHERE}", ONE_DOWN, None, True, id="made by hand"),
        pytest.param(f"{UNREACHABLE}, {ELSEWHERE}", None, "b", True, id="no right to nodes"),
        pytest.param(ELSEWHERE, {"a": NodeState(ready=True)}, "b", True, id="deleted"),
        pytest.param(
            f"1 Insufficient cpu, {ELSEWHERE}", {"a": NodeState(ready=True)}, "b", False, id="a zone's disk"
        ),
        pytest.param(
            f"{UNREACHABLE}, 1 Insufficient cpu, {ELSEWHERE}", ONE_DOWN, None, False, id="on a full node"
        ),
        pytest.param(f"{UNREACHABLE}, 1 Insufficient cpu", ONE_DOWN, "a", False, id="another is down"),
    ],
)
def test_claim_on_a_dead_node_is_named_with_it(count, nodes, home, tied):
    found = replace(claim("ReadWriteOnce"), node=home)
    status = decide(training(ON_CLAIM), pending(0, unschedulable=count), claim=found, nodes=nodes).status
    assert ("claim runs is tied to node b" in status.message) == tied


def test_volume_that_is_still_attached_names_the_lost_node():
    failure = {"reason": "NodeLost", "message": "", "attempt": 0, "node": "b", "time": at(0).isoformat()}
    run = training(ON_CLAIM, {"phase": "Restarting", "lastFailure": failure})
    warnings = {"uid-0-0": Note(reason="FailedAttachVolume", message="Multi-Attach error for volume")}
    message = decide(run, placed(0), placed(1), warnings=warnings).status.message
    assert "claim runs is still attached to node b" in message


@pytest.mark.parametrize("storage", [{"claimTemplate": {}}, {"claimName": "runs"}])
@pytest.mark.parametrize("found", [None, replace(claim("ReadWriteMany"), deleting=True)])
def test_claim_that_held_checkpoints_is_never_made_anew(storage, found):
    run = training({"storage": storage}, {"phase": "Restarting", "attempt": 1, "checkpoint": {"step": 40}})
    between = decide(run, jobs=[], claim=found)
    assert (between.status.reason, between.actions) == ("ClaimMissing", [])
    assert "checkpoint of step 40" in between.status.message
    refused = pending(0, attempt=1, unschedulable='persistentvolumeclaim "runs" not found')
    assert decide(run, refused, claim=found).status.message == between.status.message


def test_crash_names_its_node():
    workers = exited(0, "PeerLost"), exited(1, "Exception", "worker 1 raised", node="node-b")
    failure = decide(training(status=RUNNING), *workers).status.last_failure
    assert (failure.node, failure.message) == ("node-b", "on node node-b, worker 1 raised")


def test_init_container_has_the_start_timeout_from_when_it_started():
    stuck = placed(0, initializing=InitContainer(name="fetch", started_at=at(100)))
    run = training({"workers": 1})
    assert "init container fetch" in decide(run, stuck, second=999).status.message
    status = decide(run, stuck, second=1000).status
    assert (status.reason, status.restarts) == ("StartTimeout", 0)
    after = training({"workers": 1}, status.to_json())
    assert decide(after, stuck, jobs=[job(after, attempt=0)], second=1000).actions == [HaltWorker(stuck)]


def test_deactivated_run_waits_even_once_kueue_has_deleted_its_job():
    run = training(status={"phase": "Restarting", "reason": "Evicted", "attempt": 1})
    old = job(run, attempt=0, queued=True)
    assert decide(run, jobs=[old], workload=Workload(name="w", active=True)).actions == [DeleteJob(old)]
    held = decide(run, jobs=[old], workload=Workload(name="w", active=False))
    assert (held.status.reason, held.actions) == ("Deactivated", [])
    gone = decide(training(status=held.status.to_json()), jobs=[])
    assert (gone.status.reason, gone.actions) == ("Deactivated", [])
    suspended = decide(training({"suspend": True}, gone.status.to_json()), jobs=[]).status
    assert decide(training(status=suspended.to_json()), jobs=[]).actions == [StartAttempt(1, one_node=False)]


def test_run_that_is_deactivated_before_its_admission_says_so_and_stays_so():
    run, aside = training(), Workload(name="w", active=False)
    waiting = [job(run, queued=True)]
    assert decide(run, jobs=waiting).wake_at == at(90)
    run = training(status=decide(run, jobs=waiting, workload=aside).status.to_json())
    assert (run.status.reason, decide(run, jobs=waiting).status.reason) == ("Deactivated", "Queued")
    for _ in range(2):
        gone = decide(run, jobs=[])
        assert (gone.status.reason, gone.actions) == ("Deactivated", [])
        run = training(status=gone.status.to_json())


def test_init_container_is_named_after_a_restart_too():
    stuck = placed(0, initializing=InitContainer(name="fetch", started_at=at(1)))
    run = training({"workers": 1}, {"phase": "Restarting", "reason": "Evicted"})
    assert "init container fetch" in decide(run, stuck).status.message
