"""Asks a run's running workers through exec, so only those who may exec can."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from mnist_api.errors import MnistError
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.objects import Pod, list_pods
from mnist_client.kube.runs import RunResource


def running_workers(cluster: Connection, run: RunResource) -> dict[int, Pod]:
    """Those of the newest attempt that has any, in order."""
    pods = [pod for pod in list_pods(cluster, run.pod_selector) if pod.running]
    if not pods:
        raise MnistError(f"no worker of {run.name} is running: `{cluster.hint('why', run.name)}` says why")
    attempt = max(pod.attempt for pod in pods)
    return {pod.worker: pod for pod in sorted(pods, key=lambda pod: pod.worker) if pod.attempt == attempt}


@contextmanager
def ask_worker(cluster: Connection, pod: Pod, module: str, *arguments: str, what: str) -> Iterator[IO[bytes]]:
    """Runs a module of the supervisor, and yields its output. `what` names that output in an error."""
    try:
        with cluster.execute(pod.name, *pod.python, module, *arguments) as output:
            yield output
    except ClusterError as error:
        if error.forbidden:
            raise MnistError(
                f"you may not exec into pod {pod.name}: ask for the right to create pods/exec"
            ) from None
        if "No module named" in str(error):
            raise MnistError(
                f"the image of pod {pod.name} is too old to give {what}: start the run with a newer one"
            ) from None
        raise
