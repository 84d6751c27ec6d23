"""Carries out a plan: the status, its Events, and the actions."""

import logging
import secrets
from datetime import datetime, timedelta
from http import HTTPStatus

from mnist_api.model import Json
from mnist_api.names import API_VERSION, KIND, UID_LABEL
from mnist_api.status import Status
from mnist_operator import actions
from mnist_operator.cache import Cache
from mnist_operator.cluster import ApiError, ApiKind, Cluster
from mnist_operator.events import Event, events
from mnist_operator.manifests import children
from mnist_operator.manifests.reservation import as_admitted, reservation
from mnist_operator.manifests.server import server_job, with_servers_share
from mnist_operator.manifests.spares import spare_job
from mnist_operator.node_leases import NodeLeases
from mnist_operator.observed import HALTED_ANNOTATION, Claim, WorkerPod
from mnist_operator.policies.claims import without_class
from mnist_operator.settings import ChartSettings
from mnist_operator.training import Training

logger = logging.getLogger(__name__)

_GROWTH_RETRY = timedelta(minutes=2)
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class RefusedError(Exception):
    """The API server will not create a child until someone changes something."""


class Executor:
    def __init__(self, cluster: Cluster, cache: Cache, settings: ChartSettings, leases: NodeLeases) -> None:
        self._cluster, self._cache, self._settings, self._leases = cluster, cache, settings, leases
        self._has_podless_jobs = False
        self._growth_refusals: dict[str, tuple[str, datetime]] = {}

    def growth_refusal(self, run: str, now: datetime) -> str | None:
        """Forgets old ones, so that a class or a quota which has changed is noticed."""
        refusals = self._growth_refusals.items()
        self._growth_refusals = {uid: each for uid, each in refusals if now < each[1] + _GROWTH_RETRY}
        return self._growth_refusals.get(run, (None,))[0]

    async def write_status(self, training: Training, status: Status, now: datetime) -> bool:
        """False if the run has changed since it was read, and the plan is void."""
        metadata = {
            "namespace": training.namespace,
            "name": training.name,
            "uid": training.uid,
            "resourceVersion": training.resource_version,
        }
        resource = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status.to_json()}
        if (written := await self._cluster.replace(ApiKind.TRAINING, resource, "status")) is None:
            return False
        self._cache.put(ApiKind.TRAINING, written)
        if (status.phase, status.reason) != (training.status.phase, training.status.reason):
            run = {"namespace": training.namespace, "run": training.name, "attempt": status.attempt}
            logger.info("%s", status.message, extra=run | {"phase": status.phase, "reason": status.reason})
        for event in events(training.status, status):
            await self._emit_event(training, event, now)
        return True

    async def _emit_event(self, training: Training, event: Event, now: datetime) -> None:
        resource = {
            "metadata": {"namespace": training.namespace, "generateName": f"{training.stem}-"},
            "involvedObject": training.reference | {"namespace": training.namespace},
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "mnist-operator"},
            "firstTimestamp": _timestamp(now),
            "lastTimestamp": _timestamp(now),
            "count": event.times,
        }
        try:
            await self._cluster.create(ApiKind.EVENT, resource)
        except ApiError as error:  # the status says the same
            logger.warning("an Event was lost: %s", error, extra={"uid": training.uid})

    async def act(self, training: Training, action: actions.Action, now: datetime) -> None:
        match action:
            case actions.StartAttempt():
                await self._start(training, action, now)
            case actions.ReportToQueue():
                await self._report(training, action)
            case actions.CreateClaim():
                await self._claim(training)
            case actions.GrowClaim():
                await self._grow(training, action, now)
            case actions.CreateServer(attempt):
                if job := await self._cluster.get(
                    ApiKind.JOB, training.namespace, training.job_name(attempt)
                ):
                    await self._ensure_job(training, server_job(training, job))
            case actions.DeleteServerService():
                await self._delete_server_service(training)
            case actions.CreateSpares(attempt, count, away_from):
                name = training.job_name(attempt)
                if job := await self._cluster.get(ApiKind.JOB, training.namespace, name):
                    await self._ensure_job(training, spare_job(job, count, away_from))
            case actions.HaltWorker(worker):
                await self._halt(training, worker, now)
            case actions.DeleteWorker(pod, grace):
                await self._cluster.delete(ApiKind.POD, training.namespace, pod.name, pod.uid, grace=grace)
            case actions.DeleteJob(job):
                await self._cluster.delete(ApiKind.JOB, training.namespace, job.name, job.uid)

    async def _report(self, training: Training, report: actions.ReportToQueue) -> None:
        suspended = {"type": "Suspended", "status": str(not report.reservation.admitted)}
        patch = {"status": {"active": report.active, "ready": report.ready, "conditions": [suspended]}}
        path = f"{report.reservation.name}/status"
        if written := await self._cluster.patch(ApiKind.JOB, training.namespace, path, patch):
            self._cache.put(ApiKind.JOB, written)

    async def _halt(self, training: Training, worker: WorkerPod, now: datetime) -> None:
        # The kubelet ends a pod that is past its deadline as gently as a deleted one.
        metadata = {"uid": worker.uid, "annotations": {HALTED_ANNOTATION: _timestamp(now)}}
        patch = {"metadata": metadata, "spec": {"activeDeadlineSeconds": 1}}
        try:
            if pod := await self._cluster.patch(ApiKind.POD, training.namespace, worker.name, patch):
                self._cache.put(ApiKind.POD, pod)
        except ApiError as error:
            if not _is_refusal(error):
                raise
            await self.act(training, actions.DeleteWorker(worker), now)  # logs and all

    async def _claim(self, training: Training) -> Claim | None:
        # A claim that held checkpoints is never made anew, and a restored one need not look like ours.
        if (template := training.storage.claim_template) and not training.status.saved_step:
            return Claim.parse(
                await self._ensure(training, ApiKind.CLAIM, children.claim(training, template))
            )
        return None

    async def _grow(self, training: Training, growth: actions.GrowClaim, now: datetime) -> None:
        request = {"resources": {"requests": {"storage": growth.size}}}
        patch = {"metadata": {"resourceVersion": growth.version}, "spec": request}
        try:
            await self._cluster.patch(ApiKind.CLAIM, training.namespace, training.claim_name or "", patch)
        except ApiError as error:
            if not _is_refusal(error):
                raise
            self._growth_refusals[training.uid] = str(error).rpartition("is forbidden: ")[2], now

    async def _open_way_to_server(self, training: Training) -> None:
        """The Service owns the rest, so the operator needs no right to delete Secrets or policies."""
        is_new = not await self._cluster.get(ApiKind.SERVICE, training.namespace, training.server_name)
        if is_new and (job := self._cache.observe(training).server_job):  # its token went with the Service
            await self._cluster.delete(ApiKind.JOB, training.namespace, job.name, job.uid)
        service = await self._ensure(training, ApiKind.SERVICE, children.server_service(training))
        # The operator may not read Secrets, so it neither keeps the token nor knows whether there is one.
        secret = children.server_secret(training, service, secrets.token_hex(32))
        try:
            await self._cluster.create(ApiKind.SECRET, secret)
        except ApiError as error:
            if not _is_refusal(error):
                raise
            # A full quota refuses even a name that is taken. A Service stays only if its Secret was made.
            if is_new:
                await self._delete_server_service(training)
                fix = "ask the cluster's admin"
                raise RefusedError(f"Secret {training.server_name} was refused ({error}): {fix}") from None
        if self._settings.network_policy:
            await self._ensure(training, ApiKind.NETWORK_POLICY, children.server_policy(training, service))

    async def _delete_server_service(self, training: Training) -> None:
        where = ApiKind.SERVICE, training.namespace, training.server_name
        try:
            if (service := await self._cluster.get(*where)) and training.uid in _owners(service):
                await self._cluster.delete(*where, service["metadata"]["uid"])
        except ApiError as error:
            if not _is_refusal(error):  # a refusal must not keep the run from giving back its disk and quota
                raise
            logger.warning("a Service stays until its run is deleted: %s", error, extra={"uid": training.uid})

    async def _start(self, training: Training, start: actions.StartAttempt, now: datetime) -> None:
        if without_class(training, await self._claim(training)):  # the next pass says so
            return
        if training.is_served:
            await self._open_way_to_server(training)
        if policy := self._settings.network_policy:
            await self._ensure(training, ApiKind.NETWORK_POLICY, children.network_policy(training, policy))
        await self._ensure(training, ApiKind.SERVICE, children.service(training))
        if training.gpu_device_class:
            await self._gpu_template(training)
        job = children.job(
            training,
            start.attempt,
            one_node=start.one_node,
            watches_nodes=self._cache.nodes.readable,
            overdue_nodes=self._leases.overdue(now),
            reserved=start.reservation is not None,
        )
        if start.reservation:
            admitted = await self._cluster.get(ApiKind.JOB, training.namespace, start.reservation.name)
            if admitted is None or admitted["spec"].get("suspend"):  # its watch brings the next pass
                return
            job = as_admitted(job, admitted)
        elif training.queue and await self._accepts_podless(wanted := reservation(training, job)):
            job = with_servers_share(training, wanted) if training.is_served else wanted
        await self._ensure_job(training, job)

    async def _accepts_podless(self, job: Json) -> bool:
        """Before Kubernetes 1.32, the API server drops `managedBy` without a word."""
        if not self._has_podless_jobs:
            try:
                tried = await self._cluster.create(ApiKind.JOB, job, dry_run=True)
            except ApiError as error:
                if not _is_refusal(error):
                    raise
                return True  # the real call is refused too, and says why
            self._has_podless_jobs = tried is None or "managedBy" in tried["spec"]
        return self._has_podless_jobs

    async def _gpu_template(self, training: Training) -> None:
        try:
            await self._ensure(training, ApiKind.GPU_TEMPLATE, children.gpu_template(training))
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            raise RefusedError(
                f"device class {training.gpu_device_class} needs Dynamic Resource Allocation, from "
                "Kubernetes 1.34: on this cluster, set gpuResourceName in place of gpuDeviceClass"
            ) from None

    async def _ensure_job(self, training: Training, job: Json) -> None:
        self._cache.put(ApiKind.JOB, await self._ensure(training, ApiKind.JOB, job))

    async def _ensure(self, training: Training, kind: ApiKind, wanted: Json) -> Json:
        """Creates `wanted` unless we did so before. What exists is never edited, and never adopted."""
        name, refusal = wanted["metadata"]["name"], None
        what = f"{wanted['kind']} {name}"
        try:
            if created := await self._cluster.create(kind, wanted):
                return created
        except ApiError as error:
            if not _is_refusal(error):
                raise
            refusal = error  # a full quota refuses even a name that is taken
        present = await self._cluster.get(kind, training.namespace, name)
        if present is None and refusal:
            raise RefusedError(
                f"{what} was refused ({refusal}): correct the spec, or ask the cluster's admin"
            )
        if present is None:
            raise ApiError(HTTPStatus.CONFLICT, f"{what} was being deleted")
        labelled = (
            present["metadata"].get("labels", {}).get(UID_LABEL) == wanted["metadata"]["labels"][UID_LABEL]
        )
        if not (labelled and _owners(wanted) <= _owners(present)):
            raise RefusedError(f"{what} exists and is not this run's: delete it")
        return present


def _is_refusal(error: ApiError) -> bool:
    return error.code in _REFUSALS or "failed calling webhook" in str(error)


def _owners(resource: Json) -> set[str]:
    return {owner["uid"] for owner in resource["metadata"].get("ownerReferences") or []}


def _timestamp(time: datetime) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ")
