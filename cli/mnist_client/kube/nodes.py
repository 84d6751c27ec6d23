"""Whether a pod's node is down, found out in seconds and with no right to read Nodes.

Kubernetes takes most of a minute to mark a dead node, and a request to its kubelet hangs for minutes.
So this asks the kubelet for one byte of a log, and does not wait long.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from mnist_api.errors import MnistError
from mnist_client.kube.connection import ClusterError, ClusterTimeoutError, Connection
from mnist_client.kube.objects import KubeObject, Pod

_ANSWER_SECONDS = 4
_FRESH_SECONDS = 5


class NodeDownError(MnistError):
    def __init__(self, node: str, state: str) -> None:
        self.node, self.state = node, state
        super().__init__(f"node {node} {state}")


class Kubelets:
    """Asks the kubelets of pods. It remembers each answer for a moment, and may be shared between threads."""

    def __init__(self, cluster: Connection) -> None:
        self._cluster = cluster
        self._locks = defaultdict[str, threading.Lock](threading.Lock)
        self._known: dict[str, tuple[float, NodeDownError | None]] = {}
        self._gone: set[str] = set()
        self.may_read = True
        """Until the cluster has refused to show a Node."""

    def outage(self, pod: Pod) -> NodeDownError | None:
        if pod.node is None:
            return None
        with self._locks[pod.node]:
            if pod.node not in self._known or time.monotonic() > self._known[pod.node][0]:
                found = self._ask(pod, pod.node)
                self._known[pod.node] = time.monotonic() + _FRESH_SECONDS, found
            return self._known[pod.node][1]

    def outages(self, pods: Sequence[Pod]) -> list[NodeDownError]:
        with ThreadPoolExecutor(8) as pool:
            return [each for each in pool.map(self.outage, {pod.node: pod for pod in pods}.values()) if each]

    def marked(self, node: str) -> NodeDownError | None:
        """What Kubernetes says of it, if the user may ask."""
        try:
            resource = self._cluster.get("node", node)
        except ClusterError:
            self.may_read = False
            return None
        if resource is None:
            return NodeDownError(node, "has left the cluster")
        return None if KubeObject(resource).ready else NodeDownError(node, "is not ready")

    @contextmanager
    def reaching(self, pod: Pod) -> Iterator[Connection]:
        """A connection for requests to the pod, which raise NodeDownError where they would hang."""

        def check() -> None:
            if down := self.outage(pod):
                raise down
            if pod.name in self._gone:  # so its node can no longer be asked
                raise ClusterError(f"pod {pod.name} was deleted meanwhile: try again")

        try:
            yield self._cluster.checking(check)
        except ClusterError as error:
            if error.no_kubelet:
                self._known.pop(pod.node or "", None)
                check()
            raise

    def _ask(self, pod: Pod, node: str) -> NodeDownError | None:
        if self._answers(pod, _ANSWER_SECONDS):
            return None
        begun = time.monotonic()
        marked, delay = self.marked(node), time.monotonic() - begun
        # If that was slow too, the delay may lie on the way to the API server.
        if not marked and delay > _ANSWER_SECONDS / 4 and self._answers(pod, _ANSWER_SECONDS + 3 * delay):
            return None
        return marked or NodeDownError(node, "does not answer")

    def _answers(self, pod: Pod, seconds: float) -> bool:
        """To refuse is to answer, as a kubelet does for a container that has not started."""
        try:
            self._cluster.within(seconds).log(pod.name, tail=1, limit_bytes=1)
        except ClusterTimeoutError:
            return False
        except ClusterError as error:
            if f'pods "{pod.name}" not found' in str(error):
                self._gone.add(pod.name)
            return not error.no_kubelet
        return True
