"""Wires the operator together: watches → cache → queue → passes."""

import asyncio
import logging
import socket
import uuid

import aiohttp
from pythonjsonlogger.json import JsonFormatter

from mnist_operator import handlers
from mnist_operator.cache import Cache
from mnist_operator.cluster import Cluster
from mnist_operator.election import Election
from mnist_operator.heartbeats import Heartbeats
from mnist_operator.listing import Resync
from mnist_operator.metrics import Metrics
from mnist_operator.reconcile import Reconciler
from mnist_operator.server import serving
from mnist_operator.settings import ChartSettings
from mnist_operator.work_queue import WorkQueue

logger = logging.getLogger(__name__)

_PARALLEL_PASSES = 16


async def run(settings: ChartSettings) -> None:
    """Until a signal comes or the Lease is lost. A standby keeps its cache warm, and writes nothing."""
    leading, stop = asyncio.Event(), asyncio.Event()
    cache: Cache = Cache(settings.defaults, lambda run: queue.add(run) if leading.is_set() else None)
    queue = WorkQueue(cache.is_new)
    metrics = Metrics(queue.__len__)
    async with Cluster.connect(metrics.count_call) as cluster, aiohttp.ClientSession() as session:
        heartbeats = Heartbeats(session, queue.add)
        reconciler = Reconciler(cluster, cache, heartbeats, settings)
        resync = Resync(cluster, cache, settings.namespaces)
        identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        election = Election(cluster, settings.lease, identity) if settings.lease else None

        async def timed_pass(key: str) -> float | None:
            with metrics.reconcile_duration.time():
                return await reconciler.reconcile(key)

        async def lead() -> None:
            if election:
                await election.win()
            leading.set()
            for training in cache.trainings():
                queue.add(training.uid)
            metrics.export_runs(cache)
            async with asyncio.TaskGroup() as passes:
                tasks = [passes.create_task(queue.work(timed_pass)) for _ in range(_PARALLEL_PASSES)]
                await (election.hold() if election else stop.wait())
                for task in tasks:
                    task.cancel()

        async with serving(settings.port, metrics.registry, resync.health_problem):
            await resync.first()  # a half-filled cache would show runs without their pods
            logger.info("watching %s", ", ".join(resync.served) or "all namespaces")
            others = [asyncio.create_task(job) for job in (lead(), resync.repeat(), stop.wait())]
            watching = asyncio.create_task(handlers.watch(cluster, cache, resync.served, stop))
            done, _ = await asyncio.wait([watching, *others], return_when=asyncio.FIRST_COMPLETED)
            stop.set()
            for task in others:
                task.cancel()
            await asyncio.wait(others)
            heartbeats.close()
            if election:
                await election.resign()
            for task in (watching, *done):
                await task


def configure_logging() -> None:
    """One JSON object a line."""
    handler = logging.StreamHandler()
    names = {"levelname": "level", "name": "logger"}
    formatter = JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("kopf").setLevel(logging.WARNING)  # it would log every event that it hands us
