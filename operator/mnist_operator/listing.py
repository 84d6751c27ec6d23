"""Brings the cache up to date by listing, where a watch cannot be relied on."""

import asyncio
import logging
import time
from http import HTTPStatus

from mnist_api.names import UID_LABEL
from mnist_operator.cache import WATCHED, Cache
from mnist_operator.cluster import ApiError, ApiKind, Cluster
from mnist_operator.observed import Job, Reservation, Workload
from mnist_operator.training import SERVER_SUFFIX, Training

logger = logging.getLogger(__name__)

_RESYNC_SECONDS = 60
_RETRY_SECONDS = 2
_WATCH_PATIENCE = 20


class Resync:
    """Lists everything at the start and then now and again, which also shows whether the watches work."""

    def __init__(self, cluster: Cluster, cache: Cache, namespaces: list[str]) -> None:
        self._cluster, self._cache, self._namespaces = cluster, cache, namespaces
        self.served: list[str] = []
        """The namespaces that could be listed, or none for the whole cluster."""
        self._listed = False
        self._overdue: dict[ApiKind, tuple[int, float]] = {}

    def health_problem(self, patience: float = _WATCH_PATIENCE) -> str | None:
        """A watch is dead if a listing has found changes, and the watch then still says nothing."""
        if not self._listed:
            return "the first listing is not done"
        for kind, (heard, since) in self._overdue.items():
            if self._cache.events_heard[kind] == heard and time.monotonic() >= since + patience:
                return f"the watch on {kind.value[1]} is dead"
        return None

    async def first(self) -> None:
        while await self._once() is None:
            await asyncio.sleep(_RETRY_SECONDS)
        self._listed = True

    async def repeat(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(max(_RESYNC_SECONDS, 100 * min(took, 10)))  # rarer in a large cluster
            began = time.monotonic()
            await self.check()
            took = time.monotonic() - began

    async def check(self) -> None:
        heard = self._cache.events_heard.copy()
        # A listing that fails proves nothing, and a restart would not bring the API server back.
        for kind in await self._once() or ():
            if kind not in self._overdue or self._overdue[kind][0] != heard[kind]:
                self._overdue[kind] = heard[kind], time.monotonic()

    async def _once(self) -> set[ApiKind] | None:
        """The kinds of which the cache was behind."""
        behind, served = set(), []
        for namespace in self._namespaces or [""]:
            try:
                for kind in WATCHED:
                    if await _list(self._cluster, self._cache, kind, namespace or None, run=None):
                        behind.add(kind)
                served.append(namespace)
            except ApiError as error:
                logger.warning("cannot list: %s", error)
                if error.code != HTTPStatus.FORBIDDEN:  # a deleted namespace takes its Role along
                    return None
        if not served or not await self._list_nodes():
            return None
        self.served = list(filter(None, served))
        self._cache.age_deletions()
        return behind

    async def _list_nodes(self) -> bool:
        """Whether that is settled. The right to them is found out once, as their watch then begins or not."""
        nodes, listed, version = self._cache.nodes, set(), 0
        if self._listed and not nodes.readable:
            return True
        try:
            async for page in self._cluster.pages(ApiKind.NODE, None):
                version = int(page["metadata"]["resourceVersion"])
                for resource in page["items"]:
                    listed.add(resource["metadata"]["name"])
                    nodes.put(resource)
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN and not self._listed:
                logger.info("may not read nodes, so a lost node is judged by its pods: see rbac.readNodes")
                return True
            logger.warning("cannot list: %s", error)
            return False
        nodes.keep_only(listed, version)
        nodes.readable = True
        return True


async def read_run(cluster: Cluster, cache: Cache, training: Training) -> Training | None:
    """The run as it is now, unless it is gone."""
    resource = await cluster.get(ApiKind.TRAINING, training.namespace, training.name)
    if resource is None or resource["metadata"]["uid"] != training.uid:
        cache.remove(training.uid)
    else:
        cache.put(ApiKind.TRAINING, resource)
    return cache.training(training.uid)


async def list_run(cluster: Cluster, cache: Cache, training: Training) -> None:
    if await read_run(cluster, cache, training) is None:
        return
    # Pods first: what a Job records of a pod, it records before the pod goes.
    for kind in (ApiKind.POD, ApiKind.JOB):
        await _list(cluster, cache, kind, training.namespace, run=training.uid)
    seen = cache.observe(training)
    for node in {worker.node for worker in (*seen.workers, *seen.servers) if not worker.done}:
        if node and seen.is_down(node) and (resource := await cluster.get(ApiKind.NODE, None, node)):
            cache.nodes.put(resource)


async def read_workload(cluster: Cluster, namespace: str, job: Job | Reservation) -> Workload | None:
    """None also where the queue is not Kueue."""
    for kind in (ApiKind.WORKLOAD, ApiKind.OLDER_WORKLOAD):
        try:
            pages = cluster.pages(kind, namespace, labelSelector=f"kueue.x-k8s.io/job-uid={job.uid}")
            workloads = [Workload.parse(item) async for page in pages for item in page["items"]]
        except ApiError as error:
            if error.code not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
        else:
            return min(workloads, key=lambda workload: workload.active, default=None)
    return None


async def _list(
    cluster: Cluster, cache: Cache, kind: ApiKind, namespace: str | None, *, run: str | None
) -> bool:
    """Whether it brought news."""
    selector = f"{UID_LABEL} in ({run},{run}{SERVER_SUFFIX})" if run else UID_LABEL
    query = {} if kind is ApiKind.TRAINING else {"labelSelector": selector}
    listed, version, news = set(), 0, False
    async for page in cluster.pages(kind, namespace, **query):
        version = int(page["metadata"]["resourceVersion"])
        for resource in page["items"]:
            listed.add(resource["metadata"]["uid"])
            news |= cache.put(kind, resource)
    cache.keep_only(kind, listed, version, namespace, run)
    return news
