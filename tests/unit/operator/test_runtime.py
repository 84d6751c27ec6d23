"""The parts around the planner: queue, cache, health, heartbeats and the API client."""

import asyncio
import subprocess
import sys
import time

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from mnist_operator import heartbeats
from mnist_operator.cache import Cache
from mnist_operator.cluster import ApiError, ApiKind, Cluster
from mnist_operator.listing import Resync
from mnist_operator.observed import WorkerPod
from mnist_operator.work_queue import WorkQueue
from tests.unit.operator.builders import DEFAULTS, UID, resource, running
from tests.unit.operator.world import World


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def test_bad_run_is_retried_and_holds_up_no_other():
    async def scenario():
        queue, seen = WorkQueue(), []

        async def handle(key):
            seen.append(key)
            if key == "bad":
                raise RuntimeError

        for key in ("bad", "good", "good"):
            queue.add(key)
        worker = asyncio.create_task(queue.work(handle))
        await eventually(lambda: len(seen) >= 3)
        worker.cancel()
        return seen

    assert asyncio.run(scenario())[:3] == ["bad", "good", "bad"]


def test_run_that_changes_during_its_pass_gets_another_but_never_two_at_once():
    async def scenario():
        queue, steps = WorkQueue(), []

        async def handle(key):
            steps.append("begin")
            if len(steps) == 1:
                queue.add(key)
            await asyncio.sleep(0.01)
            steps.append("end")

        queue.add("run")
        workers = [asyncio.create_task(queue.work(handle)) for _ in range(2)]
        await eventually(lambda: len(steps) == 4)
        for worker in workers:
            worker.cancel()
        return steps

    assert asyncio.run(scenario()) == ["begin", "end", "begin", "end"]


def test_new_runs_go_first_but_starve_no_other():
    async def scenario():
        queue, seen = WorkQueue(lambda key: key.startswith("new")), []

        async def handle(key):
            seen.append(key)

        for key in ("known", *(f"new-{number}" for number in range(100))):
            queue.add(key)
        worker = asyncio.create_task(queue.work(handle))
        await eventually(lambda: len(seen) == 101)
        worker.cancel()
        return seen

    assert asyncio.run(scenario()).index("known") == 15


def test_cache_never_goes_back_in_time():
    cache = Cache(DEFAULTS, lambda run: None)
    cache.put(ApiKind.TRAINING, resource({"workers": 5}, resourceVersion="10"))
    cache.put(ApiKind.TRAINING, resource({"workers": 4}, resourceVersion="9"))
    assert cache.training(UID).spec.workers == 5
    cache.remove(UID)
    cache.put(ApiKind.TRAINING, resource(resourceVersion="11"))
    assert cache.training(UID) is None


def test_pod_with_an_absurd_grace_period_is_still_read():
    world = World({})
    template = {"metadata": {"labels": {"training.mnist.dev/attempt": "0"}}}
    world.make_pod({"metadata": {"name": "job", "uid": "job"}, "spec": {"template": template}}, 0)
    (pod,) = world.pods()
    pod["spec"]["terminationGracePeriodSeconds"] = 2**63 - 1
    pod["metadata"]["annotations"]["training.mnist.dev/halted-at"] = world.now.isoformat()
    assert WorkerPod.parse(pod).alive(world.now)


def test_namespace_that_is_gone_does_not_stop_the_others():
    class Confined(World):
        def pages(self, kind, namespace, **query):
            if namespace == "gone":
                raise ApiError(403, "forbidden")
            return super().pages(kind, namespace, **query)

    resync = Resync(Confined({}), Cache(DEFAULTS, lambda run: None), ["gone", "team"])
    asyncio.run(asyncio.wait_for(resync.first(), 30))
    assert resync.served == ["team"]


def test_health_fails_while_a_watch_misses_what_a_listing_finds():
    async def scenario():
        world, cache = World({}), Cache(DEFAULTS, lambda run: None)
        resync = Resync(world, cache, [])
        assert resync.health_problem()
        await resync.first()
        await resync.check()
        assert resync.health_problem(patience=0) is None  # a quiet cluster is no dead watch
        world.edit(workers=3)
        await resync.check()
        await resync.check()
        assert resync.health_problem(patience=0) == "the watch on mnisttrainings is dead"
        cache.events_heard[ApiKind.TRAINING] += 1
        assert resync.health_problem(patience=0) is None

        world.drop(ApiKind.TRAINING, world.run)  # a deletion that the watch missed
        await resync.check()
        assert cache.training(UID) is None

    asyncio.run(scenario())


def serving(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    return TestServer(app, host="127.0.0.1")


@pytest.mark.parametrize(
    ("answer", "believed"),
    [
        ({"text": '{"stage": "Training"}'}, True),
        ({"text": '{"stage": "Training"}' + " " * 20_000}, False),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, False),
    ],
    ids=["ordinary", "oversized", "redirect"],
)
def test_pod_cannot_flood_or_redirect_the_operator(monkeypatch, answer, believed):
    async def handler(request):
        return web.Response(**answer if request.path == "/progress" else {"text": '{"stage": "Training"}'})

    async def scenario():
        async with serving(handler) as server, aiohttp.ClientSession() as session:
            monkeypatch.setattr(heartbeats, "METRICS_PORT", server.port)
            monkeypatch.setattr(heartbeats.Heartbeats, "interval", 0.001)
            listening = heartbeats.Heartbeats(session, lambda run: None)
            listener = listening.follow(UID, running(0, address="127.0.0.1"))
            await eventually(lambda: listener.latest or listener.unreachable)
            listening.close()
            return listener.latest is not None

    assert asyncio.run(scenario()) == believed


def test_progress_is_asked_for_less_often_as_runs_multiply():
    async def scenario():
        listening = heartbeats.Heartbeats(None, lambda run: None)
        few = listening.interval
        for number in range(500):
            listening.follow(str(number), running(0, address="127.0.0.1"))
        many = listening.interval
        listening.close()  # before any of them has run
        return few, many

    assert asyncio.run(scenario()) == (2, 50)


def test_every_call_waits_after_a_429():
    arrivals, errors = [], []

    async def handler(request):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return web.json_response({"message": "slow down"}, status=429, headers={"Retry-After": "1"})
        return web.json_response({"kind": "Service"})

    async def scenario():
        async with serving(handler) as server:
            configuration = client.Configuration(host=f"http://127.0.0.1:{server.port}")
            async with client.ApiClient(configuration) as api:
                cluster = Cluster(api, lambda method, error: errors.append(error))
                with pytest.raises(ApiError, match="slow down"):
                    await cluster.get(ApiKind.JOB, "a", "b")
                assert await cluster.get(ApiKind.SERVICE, "a", "b") == {"kind": "Service"}

    asyncio.run(scenario())
    assert [error and error.code for error in errors] == [429, None]
    assert arrivals[1] - arrivals[0] >= 0.99


def test_install_without_the_operator_extra_is_told_to_add_it():
    script = "import sys; sys.modules['aiohttp'] = None; from mnist_operator.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr == "mnist-operator: aiohttp is not installed: pip install 'mnist-operator[operator]'\n"
    assert done.returncode == 1
