"""Copies a run from its storage into an empty folder of this machine."""

import shutil
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO

from mnist_api.errors import MnistError
from mnist_api.export import ARCHIVES_MODULE, EXPORT_MODULE
from mnist_client.cluster.connection import Cluster
from mnist_client.cluster.nodes import NodeDownError, Nodes
from mnist_client.cluster.pods import Pod
from mnist_client.fetch.archive import unpack
from mnist_client.fetch.code import add_code
from mnist_client.fetch.reader import reader
from mnist_client.fetch.source import Source
from mnist_client.messages import warn

_MOST_NODES = 5


def copy_run(
    cluster: Cluster, source: Source, name: str, folder: Path, *, everything: bool, timeout: float
) -> None:
    """Begins again on another node if that of the reading pod is down."""
    down: list[NodeDownError] = []
    while len(down) < _MOST_NODES:
        try:
            with reader(cluster, source, timeout=timeout, down=down) as pod:
                run = f"{pod.resource['metadata']['namespace']}/{name}" if not source.folder else None
                which = f"--run={run}" if run else f"--folder={source.folder}"
                with Nodes(cluster).reaching(pod) as there:
                    python = partial(_python, there, pod, source)
                    with python(EXPORT_MODULE, which, *["--all"] * everything) as stream:
                        unpack(stream, folder)
                    return add_code(cluster, folder, partial(python, ARCHIVES_MODULE, "get", "--"))
        except NodeDownError as outage:
            warn(f"{outage}: looking for another node that can read the storage")
            down.append(outage)
            shutil.rmtree(folder)
            folder.mkdir()
    names = ", ".join(each.node for each in down)
    raise MnistError(f"nodes {names} do not answer: check that the API server can reach its kubelets")


def _python(
    cluster: Cluster, pod: Pod, source: Source, module: str, *arguments: str
) -> AbstractContextManager[IO[bytes]]:
    return cluster.execute_reading(pod.name, "python", "-m", module, f"--root={source.root}", *arguments)
