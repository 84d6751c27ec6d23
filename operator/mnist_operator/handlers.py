"""The only module that imports kopf. Its watches feed the cache, which queues the run."""

import asyncio
from typing import Any

import kopf

from mnist_api.names import UID_LABEL
from mnist_operator.cache import WATCHED, Cache
from mnist_operator.cluster import ApiKind, Cluster


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """No handler asks what changed, so kopf need not copy every object to find out."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


async def watch(cluster: Cluster, cache: Cache, namespaces: list[str], stop: asyncio.Event) -> None:
    """Runs until `stop` is set, and sets it on a signal. Raises if a watch cannot go on."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True  # needs no right to list CRDs or namespaces
    settings.watching.chunk_size = 500
    # A connection that died silently would otherwise look like a quiet cluster.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.networking.error_backoffs = (1, 1, 2, 3, *[5] * 24)
    settings.networking.enforce_retry_after = True
    settings.queueing.idle_timeout = 0.5  # kopf keeps a task for each object that it lately saw

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        return kopf.ConnectionInfo(**await cluster.credentials())

    @kopf.on.cleanup(registry=registry)
    async def announce_end(**_: Any) -> None:
        stop.set()  # kopf is about to wait for every task of the loop, ours too

    async def on_event(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        """`param` is the kind that it was registered for."""
        cache.hear(param, dict(event["object"]), deleted=event["type"] == "DELETED")

    for kind in (*WATCHED, ApiKind.NODE) if cache.nodes.readable else WATCHED:
        prefix, plural = kind.value
        group, _, version = prefix.split("/", 2)[2].rpartition("/")
        if kind in (ApiKind.JOB, ApiKind.POD):
            settings.watching.label_selectors[group, version, plural] = UID_LABEL
        # Only event handlers: the others would add a finalizer, or keep their state in the resource.
        kopf.on.event(group, version, plural, id=plural, param=kind, registry=registry)(on_event)
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )
