"""Reads and follows the output of a run's pods."""

import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_api.names import CONTAINER
from mnist_api.status import Status
from mnist_api.terminal import printable
from mnist_client.kube.connection import ClusterError, Connection, LogStream
from mnist_client.kube.nodes import Kubelets, NodeDownError
from mnist_client.kube.objects import Pod, list_pods
from mnist_client.kube.runs import OUTAGE_SECONDS, RunResource, find_run
from mnist_client.messages import tell, warn

_POLL_SECONDS = 1
# For a pod that goes on after its run has ended.
_AFTER_END_SECONDS = 40
# A run that stands still for so long has its nodes asked, and again at the longer interval.
_STILL_SECONDS, _ASK_SECONDS = 3, 6


@dataclass(frozen=True, order=True)
class LogLine:
    time: str
    """With all nine decimals, so that it sorts as text."""
    attempt: int
    worker: int
    text: str

    def __str__(self) -> str:
        attempt = f", attempt {self.attempt}" if self.attempt else ""
        return f"[worker {self.worker}{attempt}] {printable(self.text)}"


def last_lines(lines: list[str], tail: int) -> list[str]:
    """All of them if `tail` is negative, as with `kubectl logs`."""
    return lines if tail < 0 else lines[max(0, len(lines) - tail) :]


class PodLog:
    """Can be read again and again, and gives each line once."""

    def __init__(self, cluster: Connection, pod: Pod, kubelets: Kubelets) -> None:
        self._cluster, self._pod, self._kubelets = cluster, pod, kubelets
        self._newest = ""
        self._stream: LogStream | None = None
        self._reader: threading.Thread | None = None
        self._gone_at: float | None = None
        self.complete = False

    @property
    def following(self) -> bool:
        return self._reader is not None and self._reader.is_alive()

    def read(self, *, last: bool, tail: int = -1) -> list[LogLine]:
        """`last` says that the container had ended before this was asked. May raise NodeDownError."""
        text, seen = "", self._newest
        try:
            with self._kubelets.reaching(self._pod) as there:
                text = there.log(self._pod.name, **self._options(), tail=tail if tail < 0 else max(tail, 1))
        except ClusterError as error:
            warn(f"no log of worker {self._pod.worker}, attempt {self._pod.attempt}: {error}")
        self.complete = last
        lines = [line for raw in text.split("\n") if (line := self._parse(raw, seen))]
        return lines if tail else []

    def follow(self, lines: queue.SimpleQueue[LogLine]) -> None:
        def copy(stream: LogStream, seen: str) -> None:
            for raw in stream.lines:
                if line := self._parse(raw.decode(errors="replace").removesuffix("\n"), seen):
                    lines.put(line)

        self._stream = self._cluster.follow_log(self._pod.name, **self._options())
        self._reader = threading.Thread(target=copy, args=(self._stream, self._newest), daemon=True)
        self._reader.start()

    def close(self) -> None:
        if self._stream:
            self._stream.close()

    def stop_following(self) -> None:
        """The pod is gone. Its stream has a moment to end by itself, which one from a dead node will not."""
        self._gone_at = self._gone_at or time.monotonic()
        if time.monotonic() > self._gone_at + _STILL_SECONDS:
            self.close()

    def _options(self) -> dict[str, str | bool]:
        return {"container": CONTAINER, "timestamps": True, "since_time": self._newest}

    def _parse(self, raw: str, seen: str) -> LogLine | None:
        stamp, _, text = raw.partition(" ")
        # The server takes --since-time to the second, and so repeats lines.
        if not stamp[:4].isdecimal() or stamp <= seen:
            return None
        self._newest = max(self._newest, stamp)
        return LogLine(stamp, self._pod.attempt, self._pod.worker, text)


class RunLog:
    """The logs of a run's pods, less those on nodes that are down, which it names."""

    def __init__(self, cluster: Connection, run: RunResource, workers: tuple[int, ...]) -> None:
        self._cluster, self._run, self._workers = cluster, run, workers
        self._kubelets, self._pool = Kubelets(cluster), ThreadPoolExecutor(8)
        self._sources: dict[str, PodLog] = {}
        self._asked: dict[str, Future[NodeDownError | None]] = {}
        self._asked_at = self._moved_at = time.monotonic()
        self._position: object = None
        self._told: str | None = None
        self.down: set[str] = set()

    def pods(self) -> list[Pod]:
        pods = list_pods(self._cluster, self._run.pod_selector)
        return [pod for pod in pods if pod.node and (not self._workers or pod.worker in self._workers)]

    def read(self, pods: list[Pod], tail: int) -> list[LogLine]:
        def read_pod(pod: Pod) -> list[LogLine] | NodeDownError:
            try:
                if pod.started:
                    return self._source(pod).read(last=not pod.running, tail=tail)
            except NodeDownError as outage:
                return outage
            return self._kubelets.outage(pod) or []

        lines = []
        for found in self._pool.map(read_pod, pods):
            if isinstance(found, NodeDownError):
                self._mark_down(found, pods)
            else:
                lines += found
        return sorted(lines, key=lambda line: line.time)

    def follow(self) -> Iterator[LogLine]:
        lines = queue.SimpleQueue[LogLine]()
        answered = unfinished = time.monotonic()
        while True:
            try:
                current = find_run(self._cluster, self._run.name)
                over = current is None or current.uid != self._run.uid or current.status.finished
                pods, answered = self.pods(), time.monotonic()
                self._watch_nodes((current or self._run).status, pods)
            except ClusterError:
                if time.monotonic() > answered + OUTAGE_SECONDS:
                    raise
                over, pods = False, []
            for pod in pods:
                self._continue_reading(pod, pods, lines)
            unfinished = unfinished if over else time.monotonic()
            busy = self._any_running(pods) or any(each.following for each in self._sources.values())
            if over and (not busy or time.monotonic() > unfinished + _AFTER_END_SECONDS):
                yield from (lines.get() for _ in range(lines.qsize()))
                return
            yield from _arriving(lines, _POLL_SECONDS)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for source in self._sources.values():
            source.close()

    def _source(self, pod: Pod) -> PodLog:
        return self._sources.setdefault(pod.name, PodLog(self._cluster, pod, self._kubelets))

    def _any_running(self, pods: list[Pod]) -> bool:
        return any(pod.running and pod.node not in self.down for pod in pods)

    def _continue_reading(self, pod: Pod, pods: list[Pod], lines: queue.SimpleQueue[LogLine]) -> None:
        source = self._source(pod)
        if not pod.started or pod.node in self.down or source.following or source.complete:
            return
        if pod.running:
            source.follow(lines)
            return
        try:  # a stream may have broken off before the end
            for line in source.read(last=True):
                lines.put(line)
        except NodeDownError as outage:
            self._mark_down(outage, pods)

    def _watch_nodes(self, status: Status, pods: list[Pod]) -> None:
        """Asks the nodes of silent pods, in other threads: a stream from a dead node just stays open."""
        now = time.monotonic()
        if (position := (status.attempt, status.progress and status.progress.step)) != self._position:
            self._position, self._moved_at = position, now
        still = now > self._moved_at + _STILL_SECONDS
        self._collect_answers(pods)
        if now > self._asked_at + _ASK_SECONDS or (still and self._asked_at <= self._moved_at):
            for pod in pods:
                doubtful = pod.node in self.down or (not pod.ended and (still or not pod.ready))
                if pod.node and doubtful and pod.node not in self._asked:
                    self._asked[pod.node], self._asked_at = self._pool.submit(self._kubelets.outage, pod), now
        for name in self._sources.keys() - {pod.name for pod in pods}:
            self._sources[name].stop_following()
        if still:
            self._tell_if_waiting(status, pods)

    def _tell_if_waiting(self, status: Status, pods: list[Pod]) -> None:
        if not self._any_running(pods) and not status.finished and status.reason != self._told:
            self._told = status.reason
            tell(f"Waiting for a worker: {status.message}")

    def _collect_answers(self, pods: list[Pod]) -> None:
        for node in [node for node, answer in self._asked.items() if answer.done()]:
            if outage := self._asked.pop(node).result():
                self._mark_down(outage, pods)
            elif node in self.down and any(pod.node == node for pod in pods):
                self.down.remove(node)
                tell(f"Node {node} answers again")
        self.down &= {pod.node for pod in pods}

    def _mark_down(self, outage: NodeDownError, pods: list[Pod]) -> None:
        there = [pod for pod in pods if pod.node == outage.node]
        if outage.node in self.down:
            return
        self.down.add(outage.node)
        for pod in there:
            self._source(pod).close()
        workers = [str(number) for number in sorted({pod.worker for pod in there})]
        noun = "workers" if len(workers) > 1 else "worker"
        what = f"log of {noun} {', '.join(workers)}" if workers else "logs"
        fetch = self._cluster.hint("fetch", self._run.name, "--all")
        rest = f"`{fetch}` gets what was stored" if self._run.status.storage else "the run stores no copy"
        warn(f"{outage}, so the {what} there cannot be read until it is back: {rest}")


def _arriving(lines: queue.SimpleQueue[LogLine], seconds: float) -> Iterator[LogLine]:
    until = time.monotonic() + seconds
    with suppress(queue.Empty):
        while (left := until - time.monotonic()) > 0:
            yield lines.get(timeout=left)


class NoLogError(MnistError):
    """None of the pods that were asked for has a log."""


def pod_lines(
    cluster: Connection, run: RunResource, workers: tuple[int, ...], tail: int, follow: bool
) -> Iterator[LogLine]:
    with closing(RunLog(cluster, run, workers)) as log:
        pods = log.pods()
        yield from log.read(pods, tail)
        can_wait = follow and not run.status.finished
        if not can_wait and not any(pod.started and pod.node not in log.down for pod in pods):
            if log.down:
                raise NoLogError(f"no log of {run.name} can be read: try again when its nodes are back")
            raise NoLogError(_why_none(cluster, run, workers))
        yield from log.follow() if follow else ()


def _why_none(cluster: Connection, run: RunResource, workers: tuple[int, ...]) -> str:
    status, size = run.status, run.spec.get("workers", 1)
    if workers and min(workers) >= size:
        return f"{run.name} has no worker {min(workers)}: choose one from 0 to {size - 1}"
    if not status.finished and status.phase != "Suspended":
        why = status.message or "it is new"
        return f"no worker of {run.name} is running ({why}): pass -f to wait for one"
    if status.storage:
        return f"{run.name} has no pods, and has stored no log: see `{cluster.hint('why', run.name)}`"
    return f"the pods of {run.name} are gone, and with no storage so are their logs"
