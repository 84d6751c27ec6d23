"""Fetches torch profiler traces of a run's next steps."""

import gzip
import itertools
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mnist_api.errors import MnistError
from mnist_api.names import PROFILE_MODULE
from mnist_client.kube.connection import Connection
from mnist_client.kube.objects import Pod
from mnist_client.kube.runs import RunResource, get_run
from mnist_client.kube.workers import ask_worker, running_workers
from mnist_client.messages import count, tell

_SUFFIX = ".pt.trace.json.gz"
_ANSWER_MINUTES = 20  # the pod waits up to 10 for the steps, and the rest is for the transfer


@dataclass(frozen=True)
class Profile:
    files: dict[int, Path]
    """By rank."""
    unanswered: dict[int, str]
    """Why, for each rank that gave no trace."""


def take_profile(cluster: Connection, name: str, *, steps: int, ranks: Sequence[int], to: Path) -> Profile:
    """Without `ranks`, of rank 0 and those that findings name. Raises if no rank gives a trace."""
    run = get_run(cluster, name)
    chosen, workers = _chosen_ranks(run, ranks), running_workers(cluster, run)
    pods = {rank: workers.get(rank // run.processes) for rank in chosen}
    stem, files = f"{name[:100]}-{time.strftime('%Y%m%d-%H%M%S')}", {}
    try:
        to.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=to, prefix=".profile-") as aside:
            whose = f"{'ranks' if chosen[1:] else 'rank'} {', '.join(map(str, chosen))}"
            tell(f"Recording the next {count(steps, 'step')} of {whose}")
            unanswered = _download_all(cluster, pods, steps, Path(aside))
            for rank in (rank for rank in chosen if rank not in unanswered):
                files[rank] = Path(aside, str(rank)).replace(_new_file(to, f"{stem}-rank{rank}"))
    except OSError as error:
        raise MnistError(f"cannot write to {to} ({error.strerror}): choose another --to") from None
    if not files:
        raise MnistError(unanswered[chosen[0]])
    return Profile(files, unanswered)


def _chosen_ranks(run: RunResource, ranks: Sequence[int]) -> list[int]:
    size = run.world_size
    if wrong := [rank for rank in ranks if not 0 <= rank < size]:
        raise MnistError(f"{run.name} has no rank {wrong[0]}: choose one from 0 to {size - 1}")
    # A finding may name a rank of an earlier, larger attempt.
    named = {each.rank for each in run.status.findings if each.rank is not None and each.rank < size}
    return sorted(set(ranks) or {0, *named})


def _download_all(cluster: Connection, pods: dict[int, Pod | None], steps: int, into: Path) -> dict[int, str]:
    """All at once, so that the traces are of the same steps. Returns why for each rank that gave none."""
    deadline, given_up = time.monotonic() + 60 * _ANSWER_MINUTES, threading.Event()

    def check() -> None:
        if given_up.is_set() or time.monotonic() > deadline:
            raise MnistError(f"no trace came in {_ANSWER_MINUTES} minutes: try again with fewer --steps")

    def download(rank: int) -> str | None:
        if (pod := pods[rank]) is None:
            return f"the worker of rank {rank} is not running: try again once it is"
        try:
            _download(cluster.checking(check), pod, rank, steps, into / str(rank))
        except MnistError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(len(pods)) as pool:
        try:
            downloads = {rank: pool.submit(download, rank) for rank in pods}
            while wait(downloads.values(), 0.2).not_done:  # an endless wait can miss a Ctrl-C
                pass
            return {rank: why for rank, each in downloads.items() if (why := each.result())}
        finally:  # or Ctrl-C would wait for the steps
            given_up.set()


def _download(cluster: Connection, pod: Pod, rank: int, steps: int, file: Path) -> None:
    asked = ask_worker(cluster, pod, PROFILE_MODULE, str(steps), str(rank), what="a profile")
    with file.open("wb") as copy, asked as trace:
        shutil.copyfileobj(trace, copy)
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(file) as content:
        if sum(map(len, iter(lambda: content.read(1 << 20), b""))):  # gzip's checksum comes last
            return
    raise MnistError(f"the trace of rank {rank} was cut short or damaged on its way: try again")


def _new_file(folder: Path, stem: str) -> Path:
    """Makes an empty one, under a name that nothing had."""
    for number in itertools.count(1):
        file = folder / f"{stem}{f'-{number}' if number > 1 else ''}{_SUFFIX}"
        with suppress(FileExistsError):
            file.touch(exist_ok=False)
            break
    return file
