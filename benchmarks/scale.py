"""The operator under 500 and 5,000 runs, against a script that creates the same objects itself."""

import asyncio
import os
import re
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.control_plane import control_plane, running
from benchmarks.table import REPEATS, Row
from mnist_api.model import Json
from mnist_api.names import API_VERSION, KIND
from mnist_operator.cluster import ApiKind, Cluster
from mnist_operator.manifests import children
from mnist_operator.settings import Defaults, NetworkPolicySettings
from mnist_operator.training import Training
from tests.programs import free_ports

TITLE = "Many runs"
SIZES = (500, 5000)
_DEFAULTS = Defaults(image="localhost/mnist-trainer:dev")
_POLICY = NetworkPolicySettings(metrics_from=[])
_PARALLEL = 16  # as many calls at once as the operator makes
_LIMIT_SECONDS = 900


class Outcome(NamedTuple):
    """Of one repeat, or as arrays of all."""

    seconds: Any
    status_seconds: Any
    calls: Any
    megabytes: Any
    restart_seconds: Any
    script_seconds: Any = None


def rows() -> Iterator[Row]:
    repeats = [[_both(size) for size in SIZES] for _ in range(REPEATS)]
    small, large = (Outcome(*each) for each in np.transpose(repeats, (1, 2, 0)))
    for size, each in zip(SIZES, (small, large), strict=True):
        usual = Outcome(*np.median(each, axis=1))
        yield Row.of_repeats(
            each.seconds / each.script_seconds,
            what=f"{size:,} runs, until all have Jobs",
            at_most=2,
            detail=f"{usual.seconds:.1f} s against {usual.script_seconds:.1f} s; all have a status "
            f"after {usual.status_seconds:.1f} s and {usual.calls / size:.1f} API calls a run",
        )
    yield Row.of_repeats(
        large.seconds / small.seconds,
        what="Ten times the runs, until all have Jobs",
        at_most=12,
        detail=f"{np.median(large.status_seconds / small.status_seconds):.1f} times until all have a status",
    )
    yield Row.of_repeats(
        large.megabytes.round(),
        what=f"Peak memory at {SIZES[1]:,} runs, scraped",
        unit="MB",
        at_most=400,
        detail=f"{np.median(small.megabytes):.0f} MB at {SIZES[0]}",
    )
    yield Row.of_repeats(
        large.restart_seconds,
        what=f"From a restart at {SIZES[1]:,} runs to a new run's Job",
        unit="s",
        detail=f"{np.median(small.restart_seconds):.1f} s at {SIZES[0]}",
    )


def _both(size: int) -> Outcome:
    with control_plane() as kubeconfig:
        plain = asyncio.run(_by_script(kubeconfig, size))
    with control_plane() as kubeconfig:
        return asyncio.run(_by_operator(kubeconfig, size))._replace(script_seconds=plain)


def _resource(number: int) -> Json:
    metadata = {"namespace": "default", "name": f"run-{number}"}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": {"workers": 2}}


async def _for_each(count: int, work: Callable[[int], Awaitable[object]]) -> None:
    numbers = iter(range(count))

    async def worker() -> None:
        for number in numbers:
            await work(number)

    await asyncio.gather(*(worker() for _ in range(_PARALLEL)))


async def _by_script(kubeconfig: Path, size: int) -> float:
    async with Cluster.connect(kubeconfig=str(kubeconfig)) as cluster:

        async def create(number: int) -> None:
            run = Training.parse(await cluster.create(ApiKind.TRAINING, _resource(number)), _DEFAULTS)
            await cluster.create(ApiKind.NETWORK_POLICY, children.network_policy(run, _POLICY))
            await cluster.create(ApiKind.SERVICE, children.service(run))
            await cluster.create(ApiKind.JOB, children.job(run, 0, one_node=False))

        began = time.monotonic()
        await _for_each(size, create)
        return time.monotonic() - began


async def _by_operator(kubeconfig: Path, size: int) -> Outcome:
    (port,) = free_ports("127.0.0.1", 1)
    environment = os.environ | {
        "KUBECONFIG": str(kubeconfig),
        "MNIST_OPERATOR_DEFAULTS": _DEFAULTS.model_dump_json(by_alias=True),
        "MNIST_OPERATOR_NETWORK_POLICY": _POLICY.model_dump_json(by_alias=True),
        "MNIST_OPERATOR_PORT": str(port),
    }
    command = sys.executable, "-m", "mnist_operator"
    async with Cluster.connect(kubeconfig=str(kubeconfig)) as cluster:
        with running(*command, env=environment) as operator:
            await cluster.create(ApiKind.TRAINING, _resource(-1))  # its Job shows that the operator is up
            await _until_jobs(cluster, 1)
            began = time.monotonic()
            await _for_each(size, lambda number: cluster.create(ApiKind.TRAINING, _resource(number)))
            await _until_jobs(cluster, size + 1)
            seconds = time.monotonic() - began
            await _until_statuses(cluster, last=size - 1)
            status_seconds = time.monotonic() - began
            calls, megabytes = _api_calls(port), _peak_megabytes(operator.pid)

        await cluster.create(ApiKind.TRAINING, _resource(size))
        began = time.monotonic()
        with running(*command, env=environment) as operator:
            await _until_jobs(cluster, size + 2)
            restart_seconds = time.monotonic() - began
            _api_calls(port)
            megabytes = max(megabytes, _peak_megabytes(operator.pid))
            return Outcome(seconds, status_seconds, calls, megabytes, restart_seconds)


async def _until_jobs(cluster: Cluster, count: int) -> None:
    async with asyncio.timeout(_LIMIT_SECONDS):
        while True:
            page = await anext(cluster.pages(ApiKind.JOB, "default", limit="1"))
            if len(page["items"]) + page["metadata"].get("remainingItemCount", 0) >= count:
                return
            await asyncio.sleep(0.2)


async def _until_statuses(cluster: Cluster, *, last: int) -> None:
    async def all_have_one() -> bool:
        # The last run is asked first, because listing them all would slow down what is measured.
        if "phase" not in (await cluster.get(ApiKind.TRAINING, "default", f"run-{last}"))["status"]:
            return False
        pages = cluster.pages(ApiKind.TRAINING, "default")
        return all(["phase" in run["status"] async for page in pages for run in page["items"]])

    async with asyncio.timeout(_LIMIT_SECONDS):
        while not await all_have_one():
            await asyncio.sleep(0.2)


def _api_calls(port: int) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{port}/metrics", timeout=120).read().decode()
    return sum(map(float, re.findall(r"(?m)^mnist_operator_api_requests_total\S* (\S+)$", page)))


def _peak_megabytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
