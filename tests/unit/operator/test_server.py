"""The pod that serves a claim, and a claim that is too small."""

import asyncio
from dataclasses import replace

import pytest

from mnist_api.names import SERVED_LABEL, SERVER_TOKEN_VARIABLE, UID_LABEL
from mnist_api.worker import CheckpointState, Heartbeat
from mnist_operator.actions import (
    CreateServer,
    DeleteJob,
    DeleteServerService,
    DeleteWorker,
    GrowClaim,
    StartAttempt,
)
from mnist_operator.cluster import ApiError, ApiKind
from mnist_operator.manifests import children
from mnist_operator.manifests.reservation import as_admitted, reservation
from mnist_operator.manifests.server import server_job, with_servers_share
from mnist_operator.observed import NodeState, Note
from mnist_operator.training import QUEUE_LABEL
from tests.unit.operator.builders import (
    DEFAULTS,
    RUNNING,
    UID,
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
from tests.unit.operator.world import Operator, World

CHART = DEFAULTS.replace(serves_claims=True, supervisor_image="supervisor:1")
OWN = {"storage": {"claimTemplate": {"size": "10Gi"}}}
SERVED = {"storage": {"folder": "f", "served": True}}
WORKERS = running(0), running(1)
SERVER = replace(running(0, node="node-s"), name="server", uid="server", claims=(training(OWN).claim_name,))
NODES = {"node-a": NodeState(ready=True), "node-s": NodeState(ready=False)}


def served(status=RUNNING, spec=None, **metadata):
    return training(OWN | (spec or {}), status | SERVED, CHART, **metadata)


def job_of_server(run, **fields):
    return replace(job(run, size=1, **fields), name=run.server_name, uid="server-job")


def decide_served(run, *workers, pods=(SERVER,), **observed):
    return decide(run, *workers, **{"server_job": job_of_server(run), "servers": pods} | observed)


def start(world):
    async def work():
        operator = Operator(world, CHART)
        for _ in range(2):
            await operator.work()

    asyncio.run(work())


@pytest.mark.parametrize(
    ("spec", "found", "defaults", "is_served", "one_node"),
    [
        (OWN, None, CHART, True, False),
        (OWN | {"workers": 1}, None, CHART, False, False),
        (OWN, None, DEFAULTS, False, True),  # a run of an earlier release
        ({"storage": {"claimTemplate": {"accessModes": ["ReadWriteOnce"]}}}, None, CHART, False, True),
        ({"storage": {"claimName": "old"}}, claim("ReadWriteOnce"), CHART, False, True),
        (
            {"storage": {"claimName": "a"}},
            replace(claim("ReadWriteOnce"), may_be_served=True),
            CHART,
            True,
            False,
        ),
        (
            {"storage": {"claimName": "b"}},
            replace(claim("ReadWriteMany"), may_be_served=True),
            CHART,
            False,
            False,
        ),
    ],
)
def test_claim_is_served_only_where_that_frees_the_workers(spec, found, defaults, is_served, one_node):
    plan = decide(training(spec, defaults=defaults), jobs=[], claim=found)
    assert (bool(plan.status.storage.served), plan.actions) == (is_served, [StartAttempt(0, one_node)])


def test_served_run_that_shrinks_to_one_worker_stays_served():
    plan = decide(served({"phase": "Restarting", "attempt": 1}, {"workers": 1}), jobs=[])
    assert plan.status.storage.served


def served_world(spec=None, *, refuses=()):
    """With a default class. It refuses to create the kinds that are in `refuses` at that time."""
    world = World(OWN | (spec or {}))
    create = world.create

    async def admitting(kind, item):
        if kind in refuses:
            raise ApiError(403, "exceeded quota")
        if kind is ApiKind.CLAIM:
            item["spec"]["storageClassName"] = "standard"
        is_server = kind is ApiKind.JOB and item["metadata"]["name"] == served().server_name
        return world.store(kind, item) if is_server else await create(kind, item)

    world.create = admitting
    return world


def parts_of_server(world):
    return {kind for kind, objects in world.objects.items() if served().server_name in objects}


def token_in(world):
    return world.objects[ApiKind.SECRET][served().server_name]["stringData"][SERVER_TOKEN_VARIABLE]


def test_new_run_gets_its_server_and_only_the_server_mounts_the_claim():
    world, run = served_world({"gpusPerWorker": 2}), served()
    start(world)
    jobs = world.objects[ApiKind.JOB]
    workers, server = (jobs[name]["spec"]["template"] for name in (run.job_name(0), run.server_name))
    assert ["persistentVolumeClaim" in str(each) for each in (workers, server)] == [False, True]
    assert "nvidia.com/gpu" not in str(server["spec"]["containers"])
    assert server["metadata"]["labels"][UID_LABEL] != UID
    assert world.objects[ApiKind.CLAIM][run.stem]["metadata"]["labels"][SERVED_LABEL] == "true"
    token = token_in(world)
    assert (len(token), token in str([jobs, world.run])) == (64, False)


def test_token_outlasts_a_suspension_and_a_full_quota_and_goes_when_the_run_has_ended():
    refuses = set()
    world = served_world(refuses=refuses)
    start(world)
    token, parts = token_in(world), parts_of_server(world)
    assert parts >= {ApiKind.JOB, ApiKind.SERVICE, ApiKind.SECRET}
    world.edit(suspend=True)
    start(world)
    assert parts_of_server(world) == parts - {ApiKind.JOB}
    refuses.add(ApiKind.SECRET)
    world.edit(suspend=False)
    start(world)
    assert (parts_of_server(world), token_in(world)) == (parts, token)
    world.run["status"]["phase"] = "Failed"
    start(world)
    assert parts_of_server(world) == set()


def test_server_goes_although_its_service_may_not_be_deleted():
    world = served_world()
    start(world)
    delete = world.delete

    async def refusing(kind, *others, **options):
        if kind is ApiKind.SERVICE:
            raise ApiError(403, "forbidden")
        await delete(kind, *others, **options)

    world.delete, world.run["status"]["phase"] = refusing, "Failed"
    start(world)
    assert parts_of_server(world) & {ApiKind.JOB, ApiKind.SERVICE} == {ApiKind.SERVICE}


def test_run_that_ends_while_it_has_no_server_removes_the_way_to_it_once():
    ending = decide_served(served(), finished(0), finished(1), server_job=None, pods=())
    after = decide_served(served(ending.status.to_json()), finished(0), finished(1), server_job=None, pods=())
    assert (ending.actions, after.actions) == ([DeleteServerService()], [])


def test_run_whose_secret_is_refused_says_so_and_starts_once_it_is_not():
    refuses = {ApiKind.SECRET}
    world = served_world(refuses=refuses)
    start(world)
    assert (world.run["status"]["reason"], parts_of_server(world)) == ("CreateRefused", set())
    assert "Secret example-" in world.run["status"]["message"]
    refuses.clear()
    start(world)
    assert token_in(world)


def test_server_is_replaced_with_its_token_after_someone_has_deleted_its_service():
    world, name = served_world(), served().server_name
    start(world)
    token, server = token_in(world), world.objects[ApiKind.JOB][name]["metadata"]["uid"]
    world.collect(world.objects[ApiKind.SERVICE][name])
    world.delete_job(world.objects[ApiKind.JOB][served().job_name(0)])
    start(world)
    start(world)
    assert token_in(world) != token
    assert world.objects[ApiKind.JOB][name]["metadata"]["uid"] != server


def test_without_a_default_class_the_run_names_the_choices_and_holds_no_node():
    world = World(OWN)
    start(world)
    status = world.run["status"]
    assert (status["reason"], world.objects[ApiKind.JOB]) == ("ClaimUnbound", {})
    assert all(word in status["message"] for word in ("no default storage class", "s3", "none", "claimName"))


def test_server_counts_in_the_reservation_and_goes_where_the_queue_has_found_room():
    spec = {"workers": 4, "resources": {"requests": {"cpu": "2"}}}
    run = served(spec=spec, labels={QUEUE_LABEL: "gpus"})
    asked = with_servers_share(run, reservation(run, children.job(run, 0, one_node=False)))
    pod = asked["spec"]["template"]["spec"]
    assert [each["resources"]["requests"] for each in pod["containers"]] == [{"cpu": "2"}, {"cpu": "25m"}]
    pod["nodeSelector"], asked["metadata"]["uid"] = {"flavor": "a"}, "reservation"
    server = server_job(run, as_admitted(children.job(run, 0, one_node=False, reserved=True), asked))
    assert (server["metadata"]["ownerReferences"][0]["uid"], server["spec"]["suspend"]) == (
        "reservation",
        False,
    )
    pod = server["spec"]["template"]["spec"]
    assert (pod["nodeSelector"], pod["containers"][0]["resources"]["requests"]) == (
        {"flavor": "a"},
        {"cpu": "100m"},
    )

    alone = server_job(run, children.job(run, 0, one_node=False))  # on a cluster without reservations
    assert (alone["metadata"]["labels"][QUEUE_LABEL], alone["spec"]["suspend"]) == ("gpus", True)


@pytest.mark.parametrize(
    ("status", "spec", "workers", "goes"),
    [
        (RUNNING, {}, WORKERS, False),
        ({"phase": "Restarting", "attempt": 1}, {}, (), False),
        (RUNNING, {}, (finished(0), running(1)), False),
        (RUNNING, {}, (finished(0), finished(1)), True),
        (RUNNING, {"suspend": True}, WORKERS, False),
        ({"phase": "Suspended", "attempt": 1}, {"suspend": True}, (), True),
    ],
)
def test_server_outlasts_attempts_and_goes_after_the_last_worker(status, spec, workers, goes):
    run = served(status, spec)
    plan = decide_served(run, *workers, jobs=None if workers else [])
    assert (DeleteJob(job_of_server(run)) in plan.actions) == goes


def test_server_that_has_failed_is_replaced_while_training_goes_on():
    run = served()
    failed = job_of_server(run, failure=Note(reason="BackoffLimitExceeded"))
    assert decide_served(run, *WORKERS, server_job=failed, pods=()).actions == [DeleteJob(failed)]
    plan = decide_served(run, *WORKERS, server_job=None, pods=())
    assert (plan.actions, plan.status.reason, plan.status.attempt) == ([CreateServer(0)], "Training", 0)
    assert "starting the server of claim" in plan.status.message


def test_server_on_a_node_that_is_not_ready_is_moved_even_if_no_save_has_failed():
    plan = decide_served(served(), *WORKERS, nodes=NODES, heartbeat=Heartbeat(stage="Preparing"))
    assert (plan.actions, plan.status.phase) == ([DeleteWorker(SERVER, grace=0)], "Running")


DISK, FOLDER = claim("ReadWriteOnce"), claim("ReadWriteMany")
NEXT_ATTEMPT = {"phase": "Restarting", "attempt": 1}


@pytest.mark.parametrize(
    ("status", "spec", "found", "mounts", "is_forced"),
    [
        (NEXT_ATTEMPT, {}, DISK, ["runs"], True),
        (NEXT_ATTEMPT, {}, replace(DISK, node="node-s"), ["runs"], False),  # it may be tied to that node
        (NEXT_ATTEMPT, {}, replace(claim("ReadWriteOncePod"), node="node-s"), ["runs"], True),
        ({"phase": "Failed"}, {}, replace(DISK, node="node-s"), ["runs"], True),
        (NEXT_ATTEMPT, {}, FOLDER, ["runs"], False),
        (NEXT_ATTEMPT, {}, FOLDER, ["runs", "data"], False),  # nothing fences a volume of the user's
        (NEXT_ATTEMPT | SERVED, {}, DISK, [], False),
        (NEXT_ATTEMPT | SERVED, {"workers": 2}, DISK, ["runs"], True),  # it had the claim to itself
        (NEXT_ATTEMPT, {"suspend": True}, DISK, ["runs"], True),
        ({"phase": "Failed"}, {}, DISK, ["runs"], True),  # or nothing could fetch its files
    ],
)
def test_lost_worker_that_mounts_a_disk_is_removed_so_that_the_disk_can_move(
    status, spec, found, mounts, is_forced
):
    run = training({"storage": {"claimName": "runs"}, "workers": 1} | spec, status, CHART)
    lost = running(0, node="node-s", claims=tuple(mounts), deleted_by=at(40), lost_with_node=True)
    ended = job(run, attempt=0, size=1)
    actions = decide(run, lost, jobs=[ended], claim=found, nodes=NODES).actions
    assert (DeleteWorker(lost, grace=0) in actions, DeleteJob(ended) in actions) == (is_forced, is_forced)


def test_disk_that_names_the_lost_node_is_freed_once_the_scheduler_has_placed_the_next_worker():
    run = training(OWN | {"workers": 1}, NEXT_ATTEMPT, CHART)
    lost = running(0, node="node-s", claims=(run.claim_name,), deleted_by=at(40), lost_with_node=True)
    scene = {"jobs": [job(run, attempt=0), job(run)], "claim": replace(DISK, node="node-s"), "nodes": NODES}
    assert DeleteWorker(lost, grace=0) not in decide(run, lost, pending(0, attempt=1), **scene).actions
    assert DeleteWorker(lost, grace=0) in decide(run, lost, placed(0, attempt=1), **scene).actions


@pytest.mark.parametrize(("deleted_by", "is_forced"), [(None, False), (at(10**6), False), (at(-100), True)])
def test_worker_whose_kubelet_still_reports_has_its_grace_period_to_save(deleted_by, is_forced):
    run = training({"storage": {"claimName": "runs"}, "workers": 1, "suspend": True}, NEXT_ATTEMPT, CHART)
    worker = running(0, node="node-s", claims=("runs",), deleted_by=deleted_by)
    sick = NodeState.parse({"status": {"conditions": [{"type": "Ready", "status": "False"}]}})
    actions = decide(run, worker, jobs=[job(run, attempt=0)], claim=DISK, nodes={"node-s": sick}).actions
    assert any(isinstance(each, DeleteWorker) and each.grace == 0 for each in actions) == is_forced


def test_worker_that_trains_out_of_kubernetes_sight_keeps_its_disk():
    run, unseen = training(OWN | {"workers": 1}, RUNNING, CHART), running(0, node="node-s", claims=("runs",))
    assert decide(run, unseen, nodes=NODES, answers={}, heartbeat=Heartbeat(stage="Training")).actions == []


@pytest.mark.parametrize(("mode", "is_forced"), [("ReadWriteOnce", True), ("ReadWriteMany", False)])
def test_claim_of_a_lost_worker_is_read_after_the_run_has_ended(mode, is_forced):
    world = World({"storage": {"claimName": "runs"}, "workers": 1})
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    world.store(ApiKind.CLAIM, {"metadata": {"name": "runs"}, "spec": spec})
    start(world)
    world.make_pod(*world.objects[ApiKind.JOB].values(), 0)
    [pod] = world.pods()
    pod["spec"]["volumes"] = [{"name": "runs", "persistentVolumeClaim": {"claimName": "runs"}}]
    world.start(pod)
    world.set_node(pod["spec"]["nodeName"], ready=False)
    world.run["status"]["phase"] = "Failed"
    world.delete_pod(pod)
    start(world)
    assert (not world.objects[ApiKind.JOB]) == is_forced


def test_workers_that_give_up_on_a_moving_claim_use_no_restart():
    moving = {
        "pods": (placed(0),),
        "warnings": {"uid-0-0": Note(reason="Failed", message="Multi-Attach error")},
    }
    run = served(spec={"recovery": {"maxRestarts": 0}})
    ended = exited(0, "StorageFailed", "no answer"), exited(1, "PeerLost")
    status = decide_served(run, *ended, **moving).status
    assert (status.attempt, status.restarts, "out-of-service" in status.message) == (1, 0, True)
    assert decide_served(run, *ended).status.phase == "Failed"


def test_no_attempt_starts_while_the_claim_is_tied_to_a_dead_node():
    stuck = pending(0, unschedulable="0/2 nodes are available: 1 node(s) had volume node affinity conflict.")
    tied = replace(claim("ReadWriteOnce"), node="node-s")
    plan = decide_served(
        served({"phase": "Restarting", "attempt": 1}), jobs=[], pods=(stuck,), claim=tied, nodes=NODES
    )
    assert (plan.actions, "is tied to node node-s" in plan.status.message) == ([], True)


@pytest.mark.parametrize(
    ("gib", "found", "refusal", "size", "words"),
    [
        (12, {}, None, "18Gi", "grows to 18Gi"),
        (12, {"size": "18Gi"}, None, None, "has asked for 18Gi"),
        (12, {}, "its class must support resize", None, "cannot grow (its class must support resize)"),
        (12, {"is_ours": False}, None, None, "give the run 18Gi"),
        (900, {}, None, None, "at most 1024Gi"),
    ],
)
def test_claim_that_is_too_small_grows_once_or_the_run_says_why_not(gib, found, refusal, size, words):
    beat = Heartbeat(stage="Training", checkpoint=CheckpointState(needed_bytes=gib * 2**30))
    small = replace(claim("ReadWriteOnce"), **{"size": "10Gi", "is_ours": True, "version": "7"} | found)
    plan = decide_served(served(), *WORKERS, heartbeat=beat, claim=small, growth_refusal=refusal)
    assert (plan.actions, words in plan.status.message) == ([GrowClaim(size, "7")] if size else [], True)
    [health] = (each for each in plan.status.conditions if each.type == "CheckpointHealthy")
    assert (health.status, health.reason) == ("False", "ClaimTooSmall")

    grown = served(RUNNING | {"checkpoint": plan.status.checkpoint.to_json()})
    plan = decide_served(grown, *WORKERS, heartbeat=beat.replace(checkpoint=CheckpointState()), claim=small)
    assert (plan.actions, "too small" in plan.status.message) == ([], False)


def test_finished_run_says_what_it_keeps_and_how_to_free_it():
    message = decide_served(served(), finished(0), finished(1)).status.message
    assert "its claim of 10Gi stays" in message
    assert "`kubectl mnist delete example --files`" in message


def test_server_has_the_users_labels_but_none_that_keep_pods_apart_and_admits_workers_on_hosts():
    apart = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"role": "trainer"}}}]
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
    labels = {"team": "vision", "role": "trainer"}
    template = {"metadata": {"labels": labels}, "spec": {"affinity": affinity, "hostNetwork": True}}
    run = served(spec={"podTemplate": template})
    pod = server_job(run, children.job(run, 0, one_node=False))["spec"]["template"]
    assert (pod["metadata"]["labels"].keys() & labels, "hostNetwork" in pod["spec"]) == ({"team"}, False)
    service = {"metadata": children.server_service(run)["metadata"] | {"uid": "service"}}
    rules = [children.server_policy(each, service)["spec"]["ingress"][0] for each in (served(), run)]
    assert ["from" in rule for rule in rules] == [True, False]
