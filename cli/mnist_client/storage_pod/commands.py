"""Runs the commands of `mnist_store` where a run's storage can be reached."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from mnist_api.export import COMMANDS_MODULE
from mnist_api.names import SUPERVISOR_MODULE
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.pods import Pod
from mnist_client.kube.runs import RunResource, chart_defaults
from mnist_client.storage_pod.access import StorageAccess, source_of, storage_image
from mnist_client.storage_pod.pod import reader

POD_SECONDS = 300


@contextmanager
def python_at(cluster: Connection, source: StorageAccess) -> Iterator[Callable[..., str]]:
    """A short-lived pod. Yields a function that takes a module and its arguments, and gives its output."""
    if "supervisorImage" not in source.defaults:  # the run's image is older than these modules
        source = replace(source, image=storage_image({}, chart_defaults(cluster)))
    elif source.spec.get("image"):  # and so may this one be
        source = replace(source, image=source.defaults["supervisorImage"])
    with reader(cluster, source, timeout=POD_SECONDS) as pod, Kubelets(cluster).reaching(pod) as there:
        yield lambda module, *words: there.execute(
            pod.name, "python", "-m", module, f"--root={source.root}", *words
        )


def ask_storage(cluster: Connection, source: StorageAccess, verb: str, *paths: str) -> Any:
    with python_at(cluster, source) as python:
        return json.loads(python(COMMANDS_MODULE, verb, "--", *paths))


def ask_about(cluster: Connection, run: RunResource, verb: str) -> Any:
    """Of the run's own folder. While it trains, its first worker answers, which saves starting a pod."""
    source = source_of(run)
    assert source.folder
    pods = [] if run.status.finished else cluster.items("pods", selector=run.pod_selector)
    for pod in map(Pod, pods):
        if pod.running and pod.worker == 0 and not pod.deleted:
            # A script's image may have another Python than its supervisor's.
            python = pod.command[:-1] if pod.command[-1:] == [SUPERVISOR_MODULE] else ["python", "-m"]
            words = *python, COMMANDS_MODULE, f"--root={source.root}", verb, "--", source.folder
            with suppress(ClusterError, NodeDownError, ValueError), Kubelets(cluster).reaching(pod) as there:
                return json.loads(there.execute(pod.name, *words))
    return ask_storage(cluster, source, verb, source.folder)
