"""kubectl mnist logs."""

import json
import queue
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import click

from mnist_api.names import CONTAINER
from mnist_cli.errors import CommandError
from mnist_cli.kubectl import Kubectl, KubectlError
from mnist_cli.options import cluster_options, complete_runs, output_option, pass_kubectl
from mnist_cli.pods import Pod
from mnist_cli.runs import OUTAGE_SECONDS, Run, find_run, get_run
from mnist_cli.text import printable, say, warn

_POLL_SECONDS = 1
# A pod on a lost node never ends.
_LAST_WORDS_SECONDS = 40


@dataclass(frozen=True, order=True)
class Line:
    time: str
    """With all nine decimals, so that it sorts as text."""
    attempt: int
    worker: int
    text: str


class PodLog:
    """Can be read again and again, and gives each line once."""

    def __init__(self, kubectl: Kubectl, pod: Pod) -> None:
        self._kubectl, self._pod, self._newest = kubectl, pod, ""
        self._process: subprocess.Popen[bytes] | None = None
        self._reader: threading.Thread | None = None
        self.complete = False

    @property
    def following(self) -> bool:
        return self._reader is not None and self._reader.is_alive()

    def read(self, *, last: bool, tail: int = -1) -> list[Line]:
        """`last` says that the container had ended before this was asked."""
        self.complete, seen = last, self._newest
        try:
            text = self._kubectl.run(*self._arguments(), f"--tail={tail if tail < 0 else max(tail, 1)}")
        except KubectlError as error:
            warn(f"no log of worker {self._pod.worker}, attempt {self._pod.attempt}: {error}")
            return []
        lines = [line for raw in text.split("\n") if (line := self._parse(raw, seen))]
        return lines if tail else []

    def follow(self, lines: queue.SimpleQueue[Line]) -> None:
        def copy(process: subprocess.Popen[bytes], seen: str) -> None:
            with process:
                for raw in process.stdout or ():
                    if line := self._parse(raw.decode(errors="replace").removesuffix("\n"), seen):
                        lines.put(line)

        self._process = self._kubectl.start(*self._arguments(), "--follow", errors=subprocess.DEVNULL)
        self._reader = threading.Thread(target=copy, args=(self._process, self._newest), daemon=True)
        self._reader.start()

    def close(self) -> None:
        if self._process:
            self._process.kill()

    def _arguments(self) -> list[str]:
        since = [f"--since-time={self._newest}"] if self._newest else []
        return ["logs", self._pod.name, f"--container={CONTAINER}", "--timestamps", *since]

    def _parse(self, raw: str, seen: str) -> Line | None:
        stamp, _, text = raw.partition(" ")
        # The server takes --since-time to the second, and so repeats lines.
        if not stamp[:4].isdecimal() or stamp <= seen:
            return None
        self._newest = max(self._newest, stamp)
        return Line(stamp, self._pod.attempt, self._pod.worker, text)


@click.command()
@click.argument("name", shell_complete=complete_runs)
@click.option("-f", "--follow", is_flag=True, help="Go on through restarts, until the run ends.")
@click.option(
    "--worker", "workers", type=click.IntRange(0), multiple=True, metavar="N", help="Only this worker."
)
@click.option("--tail", type=int, default=-1, metavar="N", help="Only the last N lines so far of each pod.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its time.")
@output_option("json")
@cluster_options
@pass_kubectl
def logs(
    kubectl: Kubectl,
    /,
    *,
    name: str,
    follow: bool,
    workers: tuple[int, ...],
    tail: int,
    timestamps: bool,
    output: str | None,
) -> None:
    """Print the output of all workers, merged by time."""

    def show(line: Line) -> None:
        if output:
            click.echo(json.dumps(vars(line)))
            return
        attempt = f", attempt {line.attempt}" if line.attempt else ""
        say(f"{f'{line.time} ' if timestamps else ''}[worker {line.worker}{attempt}] {printable(line.text)}")

    run = get_run(kubectl, name)
    pods = _started(kubectl, run, workers)
    if not pods and (run.status.finished or not follow):
        raise CommandError(_why_none(kubectl, run, workers))
    sources = {pod.name: PodLog(kubectl, pod) for pod in pods}
    with ThreadPoolExecutor(8) as pool:
        so_far = pool.map(lambda pod: sources[pod.name].read(last=not pod.running, tail=tail), pods)
        for line in sorted((line for lines in so_far for line in lines), key=lambda line: line.time):
            show(line)
    if follow:
        try:
            for line in _coming(kubectl, run, workers, sources):
                show(line)
        finally:
            for source in sources.values():
                source.close()


def _coming(
    kubectl: Kubectl, run: Run, workers: tuple[int, ...], sources: dict[str, PodLog]
) -> Iterator[Line]:
    lines = queue.SimpleQueue[Line]()
    answered = unfinished = time.monotonic()
    while True:
        try:
            current = find_run(kubectl, run.name)
            over = current is None or current.uid != run.uid or current.status.finished
            pods, answered = _started(kubectl, run, workers), time.monotonic()
        except KubectlError:
            if time.monotonic() > answered + OUTAGE_SECONDS:
                raise
            over, pods = False, []
        for pod in pods:
            source = sources.setdefault(pod.name, PodLog(kubectl, pod))
            if source.following or source.complete:
                continue
            if pod.running:
                source.follow(lines)
            else:  # a stream may have broken off before the end
                for line in source.read(last=True):
                    lines.put(line)
        unfinished = unfinished if over else time.monotonic()
        busy = any(each.following for each in sources.values()) or any(pod.running for pod in pods)
        done = over and (not busy or time.monotonic() > unfinished + _LAST_WORDS_SECONDS)
        until = time.monotonic() + (0 if done else _POLL_SECONDS)
        with suppress(queue.Empty):
            while done or time.monotonic() < until:
                yield lines.get(timeout=max(0, until - time.monotonic()))
        if done:
            return


def _started(kubectl: Kubectl, run: Run, workers: tuple[int, ...]) -> list[Pod]:
    pods = map(Pod, kubectl.items("pods", run.selector))
    return [pod for pod in pods if pod.started and (not workers or pod.worker in workers)]


def _why_none(kubectl: Kubectl, run: Run, workers: tuple[int, ...]) -> str:
    status, size = run.status, run.spec.get("workers", 1)
    if workers and min(workers) >= size:
        return f"{run.name} has no worker {min(workers)}: choose one from 0 to {size - 1}"
    if not status.finished and status.phase != "Suspended":
        return (
            f"no worker of {run.name} is running ({status.message or 'it is new'}): pass -f to wait for one"
        )
    if status.storage:
        fetch = kubectl.hint("fetch", run.name, "--all")
        return f"the pods of {run.name} are gone: `{fetch}` gets the stored logs"
    return f"the pods of {run.name} are gone, and with no storage so are their logs"
