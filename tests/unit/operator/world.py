"""A cluster in memory: an API server, a Job controller and a kubelet that move one step at a time."""

import copy
import itertools
import json
from collections import defaultdict
from datetime import datetime, timedelta

from mnist_api.names import ASSIGNMENT_VARIABLE, ATTEMPT_LABEL, INDEX_ANNOTATION, SPARE_LABEL
from mnist_api.rounds import FailedRound, Rounds
from mnist_api.worker import Assignment, Heartbeat, Report
from mnist_operator.cache import WATCHED, Cache
from mnist_operator.cluster import ApiKind, Contact
from mnist_operator.heartbeats import Listener
from mnist_operator.listing import Resync
from mnist_operator.reconcile import Reconciler
from mnist_operator.settings import ChartSettings
from tests.unit.operator.builders import DEFAULTS, EPOCH, UID, resource
from tests.unit.samples import RESULT

GRACE = timedelta(seconds=30)
JOB_NAME = "batch.kubernetes.io/job-name"


def attempt_of(child):
    return int(child["metadata"]["labels"][ATTEMPT_LABEL])


def index_of(pod):
    return int(pod["metadata"]["annotations"][INDEX_ANNOTATION])


def has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_spare(child):
    return SPARE_LABEL in child["metadata"]["labels"]


class World:
    def __init__(self, spec):
        self.now = EPOCH
        self.objects = {kind: {} for kind in ApiKind}
        self.log = defaultdict(list)
        self.version = 0
        self.serial = itertools.count()
        self.lost = set()  # pods whose node is dead
        self.crashed_attempts = set()
        self.room = 99  # pods that the nodes hold
        self.rounds = defaultdict(Rounds)  # by attempt
        self.restarts_left = {}
        self.drops_managed_by = False  # as before Kubernetes 1.32
        self.contact = Contact(lambda: self.now.timestamp())
        self.before_call = lambda: None
        self.after_change = lambda: None
        self.store(ApiKind.TRAINING, resource(spec))

    @property
    def run(self):
        return self.objects[ApiKind.TRAINING]["example"]

    def pods(self, where=lambda pod: True):
        return [pod for pod in self.objects[ApiKind.POD].values() if where(pod)]

    def running(self):
        return self.pods(
            lambda pod: (
                pod["status"]["phase"] == "Running"
                and pod["metadata"]["uid"] not in self.lost
                and not is_spare(pod)
            )
        )

    def has_room(self):
        holders = self.pods(lambda pod: "nodeName" in pod["spec"] and not has_ended(pod))
        return sum(pod["metadata"]["uid"] not in self.lost for pod in holders) < self.room

    def store(self, kind, item):
        self.version += 1
        metadata = item["metadata"]
        metadata.setdefault("uid", f"uid-{next(self.serial)}")
        metadata.setdefault("creationTimestamp", self.now.isoformat())
        metadata["resourceVersion"] = str(self.version)
        self.objects[kind][metadata["name"]] = item
        self.log[kind].append(("put", json.dumps(item)))
        self.after_change()
        return copy.deepcopy(item)

    def drop(self, kind, item):
        self.version += 1
        del self.objects[kind][item["metadata"]["name"]]
        self.log[kind].append(("remove", json.dumps(item)))

    # The calls of mnist_operator.cluster.Cluster.

    async def get(self, kind, namespace, name):
        self.before_call()
        return copy.deepcopy(self.objects[kind].get(name))

    async def pages(self, kind, namespace, **query):
        self.before_call()
        items = [] if kind is ApiKind.EVENT else copy.deepcopy(list(self.objects[kind].values()))
        yield {"metadata": {"resourceVersion": str(self.version)}, "items": items}

    async def create(self, kind, item, *, dry_run=False):
        self.before_call()
        if dry_run:
            return item | {"spec": {}} if self.drops_managed_by else item
        name = item["metadata"].setdefault("name", f"event-{next(self.serial)}")
        if name in self.objects[kind]:
            return None
        assert kind is not ApiKind.JOB or self.run["status"].get("phase") not in ("Succeeded", "Failed")
        if kind is ApiKind.JOB and not is_spare(item) and "managedBy" not in item["spec"]:
            variables = item["spec"]["template"]["spec"]["containers"][0]["env"]
            assignment = next(each["value"] for each in variables if each["name"] == ASSIGNMENT_VARIABLE)
            self.restarts_left.setdefault(attempt_of(item), Assignment.parse(assignment).restarts_left)
        return self.store(kind, copy.deepcopy(item) | {"status": {}})

    async def replace(self, kind, item, subresource):
        self.before_call()
        if item["metadata"]["resourceVersion"] != self.run["metadata"]["resourceVersion"]:
            return None
        return self.store(kind, self.run | {"status": item["status"]})

    async def patch(self, kind, namespace, name, patch):
        self.before_call()
        if (pod := self.objects[kind].get(name)) is None:
            return None
        pod["metadata"]["annotations"] |= patch["metadata"]["annotations"]
        pod["spec"] |= patch["spec"]
        return self.store(kind, pod)

    async def delete(self, kind, namespace, name, uid, *, grace=None):
        self.before_call()
        if item := self.objects[kind].get(name):
            ways = {ApiKind.JOB: self.delete_job, ApiKind.POD: self.delete_pod, ApiKind.SERVICE: self.collect}
            ways[kind](item)

    # What users and controllers do.

    def edit(self, **fields):
        self.run["spec"] |= fields
        self.run["metadata"]["generation"] += 1
        self.store(ApiKind.TRAINING, self.run)

    def delete_job(self, job):
        self.drop(ApiKind.JOB, job)
        for pod in self.pods_of(job):
            self.delete_pod(pod)

    def collect(self, service):
        """Deletes it with what it owns."""
        self.drop(ApiKind.SERVICE, service)
        for kind in (ApiKind.SECRET, ApiKind.NETWORK_POLICY):
            for item in list(self.objects[kind].values()):
                if item["metadata"]["ownerReferences"][0]["uid"] == service["metadata"]["uid"]:
                    self.drop(kind, item)

    def delete_pod(self, pod):
        if "deletionTimestamp" not in pod["metadata"]:
            pod["metadata"]["deletionTimestamp"] = (self.now + GRACE).isoformat()
            self.store(ApiKind.POD, pod)

    def evict(self, pod):
        condition = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
        pod["status"]["conditions"] = [condition]
        self.delete_pod(pod)

    def crash(self, pod):
        self.crashed_attempts.add(attempt_of(pod))
        self.end(pod, "Exception")

    def crash_rank(self, pod):
        """The workers restart in place if all of them run, and the operator has left them a restart."""
        attempt = attempt_of(pod)
        if self.rounds[attempt].count >= self.restarts_left[attempt] or self.peers(pod) != self.running():
            return self.crash(pod)
        failed = FailedRound(reason="Killed", message="worker", worker=index_of(pod), time=self.now)
        self.rounds[attempt] = self.rounds[attempt].after(failed)
        return self.after_change()

    def lose_node(self, pod):
        self.lost.add(pod["metadata"]["uid"])

    def set_node(self, name, *, ready):
        conditions = [{"type": "Ready", "status": "True" if ready else "Unknown"}]
        self.store(ApiKind.NODE, {"metadata": {"name": name}, "status": {"conditions": conditions}})

    def notice_lost_nodes(self):
        for pod in self.pods(lambda pod: pod["metadata"]["uid"] in self.lost):
            self.set_node(pod["spec"]["nodeName"], ready=False)

    def orphan_pods(self, job):
        for pod in self.pods_of(job):
            pod["metadata"]["ownerReferences"] = []
            self.store(ApiKind.POD, pod)
        self.drop(ApiKind.JOB, job)

    def end(self, pod, reason):
        result = RESULT if reason == "Completed" and index_of(pod) == 0 else None
        rounds = self.rounds[attempt_of(pod)]
        report = (
            Report(reason=reason, message="worker", time=self.now, result=result, rounds=rounds)
            .encode()
            .decode()
        )
        state = {
            "exitCode": int(reason != "Completed"),
            "finishedAt": self.now.isoformat(),
            "message": report,
        }
        if started := pod["status"].get("containerStatuses"):
            state["startedAt"] = started[0]["state"]["running"]["startedAt"]
            pod["status"]["containerStatuses"] = [{"name": "trainer", "state": {"terminated": state}}]
        pod["status"]["phase"] = "Succeeded" if reason == "Completed" else "Failed"
        self.store(ApiKind.POD, pod)

    def pods_of(self, job):
        return self.pods(
            lambda pod: job["metadata"]["uid"] in [each["uid"] for each in pod["metadata"]["ownerReferences"]]
        )

    def chores(self):
        """Everything that a controller or a kubelet could do next."""
        for job in self.objects[ApiKind.JOB].values():
            taken = {index_of(pod) for pod in self.pods_of(job)} | set(self.failed_indexes(job))
            if not job["status"].get("conditions"):
                for index in set(range(job["spec"]["completions"])) - taken:
                    yield lambda job=job, index=index: self.make_pod(job, index)
        for pod in self.pods(lambda pod: pod["metadata"]["uid"] not in self.lost):
            deleted = "deletionTimestamp" in pod["metadata"]
            if has_ended(pod):
                if deleted or not pod.get("counted"):
                    yield lambda pod=pod: self.count(pod)
            elif deleted or "activeDeadlineSeconds" in pod["spec"]:
                yield lambda pod=pod: self.end(pod, "Interrupted")
            elif pod["status"]["phase"] == "Pending":
                if self.has_room():
                    yield lambda pod=pod: self.start(pod)
                elif "conditions" not in pod["status"]:
                    yield lambda pod=pod: self.refuse(pod)
            elif not is_spare(pod) and any(peer["metadata"]["uid"] in self.lost for peer in self.peers(pod)):
                yield lambda pod=pod: self.end(pod, "Stalled")

    def peers(self, pod):
        return self.pods(lambda peer: attempt_of(peer) == attempt_of(pod) and not is_spare(peer))

    def failed_indexes(self, job):
        return [int(index) for index in job["status"].get("failedIndexes", "").split(",") if index]

    def make_pod(self, job, index):
        template, owner = job["spec"]["template"], job["metadata"]
        metadata = {
            "namespace": "team",
            "name": f"{owner['name']}-{index}-{next(self.serial)}",
            "labels": template["metadata"]["labels"] | {JOB_NAME: owner["name"]},
            "annotations": {INDEX_ANNOTATION: str(index)},
            "ownerReferences": [{"name": owner["name"], "uid": owner["uid"], "controller": True}],
        }
        pod = {
            "metadata": metadata,
            "spec": {"containers": [{"name": "trainer"}]},
            "status": {"phase": "Pending"},
        }
        self.store(ApiKind.POD, pod)

    def refuse(self, pod):
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        pod["status"]["conditions"] = [
            condition | {"message": "0/3 nodes are available: 3 Insufficient cpu."}
        ]
        self.store(ApiKind.POD, pod)

    def start(self, pod):
        pod["status"].pop("conditions", None)
        state = {"running": {"startedAt": self.now.isoformat()}}
        pod["spec"]["nodeName"] = f"node-of-{pod['metadata']['name']}"
        self.set_node(pod["spec"]["nodeName"], ready=True)
        pod["status"] |= {
            "phase": "Running",
            "containerStatuses": [{"name": "trainer", "ready": True, "state": state}],
        }
        self.store(ApiKind.POD, pod)

    def count(self, pod):
        """The Job records a pod's end, and only then may the pod go."""
        job = self.objects[ApiKind.JOB].get(pod["metadata"]["labels"][JOB_NAME])
        if job and pod in self.pods_of(job) and not pod.get("counted") and pod["status"]["phase"] == "Failed":
            job["status"]["failedIndexes"] = ",".join(map(str, [*self.failed_indexes(job), index_of(pod)]))
            if "DisruptionTarget" in (each["type"] for each in pod["status"].get("conditions", [])):
                job["status"]["conditions"] = [
                    {"type": "FailureTarget", "status": "True", "reason": "PodFailurePolicy"}
                ]
                for peer in self.pods_of(job):
                    if not has_ended(peer):
                        self.delete_pod(peer)
            self.store(ApiKind.JOB, job)
        elif "deletionTimestamp" in pod["metadata"]:
            self.drop(ApiKind.POD, pod)
        pod["counted"] = True

    def pass_time(self, seconds):
        """A live kubelet ends a pod within its grace period."""
        self.now += timedelta(seconds=seconds)
        for pod in self.pods(lambda pod: not has_ended(pod) and pod["metadata"]["uid"] not in self.lost):
            metadata = pod["metadata"]
            halted = metadata["annotations"].get("training.mnist.dev/halted-at")
            limits = [datetime.fromisoformat(halted) + GRACE] if halted else []
            limits += (
                [datetime.fromisoformat(metadata["deletionTimestamp"])]
                if "deletionTimestamp" in metadata
                else []
            )
            if limits and self.now >= min(limits):
                self.end(pod, "Interrupted")


class Heartbeats:
    """Worker 0 answers only once there has been a restart in place."""

    def __init__(self, world):
        self.world = world

    def follow(self, run, worker):
        if worker is None or worker.done or not (rounds := self.world.rounds[worker.attempt]).count:
            return None
        if worker.uid in self.world.lost:
            return Listener(worker.uid, unreachable=True)
        return Listener(worker.uid, latest=Heartbeat(stage="Training", rounds=rounds))


class Operator:
    """Hears of each kind of object as late as the test likes."""

    def __init__(self, world, defaults=DEFAULTS):
        self.world = world
        self.cache = Cache(defaults, lambda run: None)
        self.heard = {kind: len(world.log[kind]) for kind in (*WATCHED, ApiKind.NODE)}
        self.reconciler = Reconciler(
            world, self.cache, Heartbeats(world), ChartSettings(defaults=defaults), lambda: world.now
        )
        self.listed = False

    def hear(self, kind, count):
        for change, text in self.world.log[kind][self.heard[kind] :][:count]:
            self.cache.hear(kind, json.loads(text), deleted=change == "remove")
            self.heard[kind] += 1

    async def begin(self):
        await Resync(self.world, self.cache, []).first()
        self.listed = True

    async def work(self):
        if not self.listed:
            await self.begin()
        await self.reconciler.reconcile(UID)
