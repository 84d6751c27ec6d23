"""The way of every checkpoint: ranks stage parts, their workers store them, and worker 0 publishes the whole.

A snapshot takes the same way, but only once its round has failed.
"""

import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from mnist_api.model import Json
from mnist_api.worker import one_line
from mnist_runtime.channel import PAYLOAD_FILE
from mnist_runtime.state import SharedRankState
from mnist_store import StorageError
from mnist_store.parts import FILES, write_parts
from mnist_store.starts import Start
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder.ended_loops import EndedLoops
from mnist_supervisor.folder.publisher import Publisher
from mnist_supervisor.folder.snapshots import Snapshots


class Saves:
    def __init__(
        self,
        config: WorkerConfig,
        start: Start,
        publisher: Publisher,
        snapshots: Snapshots,
        ended_loops: EndedLoops,
        post: Callable[[Json], None],
    ) -> None:
        """`post` reaches worker 0."""
        self._config, self.start, self._post = config, start, post
        self._publisher, self._snapshots, self._ended_loops = publisher, snapshots, ended_loops
        self._writer = ThreadPoolExecutor(1, "parts")  # in order, and in the background
        self._parts: dict[int, dict[int, Json]] = {}
        """On worker 0, by save and by rank."""
        self._part_began, self._part_seconds = math.inf, dict[int, float]()
        self.drained_workers: set[int] = set()
        """On worker 0, those that have nothing more to add to the snapshot."""

    @property
    def storing_seconds(self) -> float:
        """What the last save took this worker, or what the present one has taken if that is more."""
        parts = max(sum(self._part_seconds.copy().values()), time.monotonic() - self._part_began)
        return parts + self._publisher.saving_seconds

    def take(self, rank: int, shared: SharedRankState, staged: Json) -> None:
        def count() -> None:
            shared.saves_ended += 1

        staged = {"parts": self._config.world_size} | staged
        if staged.get("snapshot"):
            self._snapshots.hold(rank, staged)
        else:
            self._writer.submit(self._store_part, rank, staged)
        self._writer.submit(count)

    def _store_part(self, rank: int, staged: Json) -> None:
        """Tells worker 0 of the part, stored or not."""
        part = {key: staged[key] for key in ("serial", "step", "parts", "error")}
        path, self._part_began = Path(staged["path"]), time.monotonic()
        try:
            if rank == 0:  # which is worker 0's own, so this goes over no link
                part |= {"header": staged["header"], "payload": _take_payload(path / PAYLOAD_FILE)}
            if not part["error"]:
                part[FILES] = write_parts(self._publisher.folder, self.start, part["step"], path)
        except Exception as error:  # a failed save never ends training
            part["error"] = str(error) if isinstance(error, StorageError) else one_line(repr(error))
        shutil.rmtree(path, ignore_errors=True)
        self._part_began, self._part_seconds[rank] = math.inf, time.monotonic() - self._part_began
        self._post(part | {"kind": "part", "rank": rank})

    def collect(
        self, part: Json, before_publishing: Callable[[], None], store_work: Callable[[], None]
    ) -> None:
        """On worker 0. With a save's last part, publishes the checkpoint, once `store_work` has returned."""
        parts = self._parts.setdefault(part["serial"], {})
        parts[part["rank"]] = part
        if len(parts) < part["parts"]:
            return
        del self._parts[part["serial"]]
        before_publishing()
        if errors := [each["error"] for each in parts.values() if each["error"]]:
            self._publisher.fail_save(part["step"], errors[0])
        elif payload := parts[0]["payload"]:
            self._publisher.save(part["step"], parts[0]["header"], payload)
        else:
            files = {name: file for each in parts.values() for name, file in each[FILES].items()}
            header, complete = self._ended_loops.add_to(parts[0]["header"] | {FILES: files})

            def after_work() -> bytes:
                store_work()
                return complete()

            self._publisher.save(part["step"], header, after_work)

    def store_snapshot(self, seconds: float, *, saved_step: int, absent: Callable[[], set[int]]) -> None:
        """If it is newer than every checkpoint. `absent` gives the workers that will add nothing to it."""
        config, publisher, step = self._config, self._publisher, self._snapshots.step or 0
        deadline = time.monotonic() + seconds
        if is_news := step > max(publisher.newest_step, saved_step):
            for rank, staged in self._snapshots.take().items():
                self._writer.submit(self._store_part, rank, staged)
        drained = self._writer.submit(self._post, {"kind": "drained", "worker": config.worker})
        wait([drained], seconds)

        def all_have_spoken() -> bool:
            return publisher.newest_step >= step or len(self.drained_workers | absent()) == config.workers

        if is_news and config.leads:
            wait_until(all_have_spoken, deadline - time.monotonic())
        wait_until(lambda: publisher.idle, deadline - time.monotonic())

    def close(self) -> None:
        self._writer.shutdown(wait=False, cancel_futures=True)


def _take_payload(file: Path) -> Callable[[], bytes] | None:
    """The open file is all that is left of it, so it is freed too if a newer one overtakes it."""
    if not file.exists():
        return None
    staged = file.open("rb")
    file.unlink()

    def payload() -> bytes:
        with staged:
            return staged.read()

    return payload
