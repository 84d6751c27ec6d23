"""The way of every checkpoint: each worker stores its ranks' parts, and worker 0 publishes the whole."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

from mnist_api.model import Json
from mnist_api.worker import one_line
from mnist_runtime.channel import PAYLOAD_FILE
from mnist_store import StorageError
from mnist_store.parts import FILES, AbandonedError
from mnist_store.starts import Start
from mnist_supervisor.folder.ended_loops import EndedLoops
from mnist_supervisor.folder.held import NO_KEY, Key, Part
from mnist_supervisor.folder.publisher import Publisher
from mnist_supervisor.folder.snapshots import Snapshots, key_of, payload_of


class Saves:
    def __init__(
        self,
        start: Start,
        publisher: Publisher,
        snapshots: Snapshots,
        ended_loops: EndedLoops,
        post: Callable[[Json], None],
    ) -> None:
        """`post` reaches worker 0."""
        self.start, self._post = start, post
        self._publisher, self._snapshots, self.ended_loops = publisher, snapshots, ended_loops
        self._writer = ThreadPoolExecutor(1, "parts")  # in order, and in the background
        self._last_job: Future[None] | None = None
        self._piped: dict[Path, Future[Json]] = {}
        self._wanted_from, self._is_closed = NO_KEY, False
        self._part_began, self._part_seconds = math.inf, dict[int, float]()
        self._firsts: dict[Key, tuple[Part, Json]] = {}
        """On worker 0, rank 0's part and the header of each checkpoint that is on its way."""
        self._awaited_ends: set[Key] = set()
        self._parts: dict[Key, dict[int, Json]] = {}
        self._publishing: deque[tuple[Key, int]] = deque(maxlen=1)

    @property
    def storing_seconds(self) -> float:
        """What the last save took this worker, or what the present one has taken if that is more."""
        parts = max(sum(self._part_seconds.copy().values()), time.monotonic() - self._part_began)
        return parts + self._publisher.saving_seconds

    @property
    def is_idle(self) -> bool:
        """Whether this worker has done its share of all that it was given."""
        return self._last_job is None or self._last_job.done()

    @property
    def is_collecting(self) -> bool:
        """Whether worker 0 waits for parts."""
        return bool(self._firsts)

    def awaits_earlier_loop(self, key: Key) -> bool:
        return any(each < key for each in self._awaited_ends.copy())

    def bring_borrowed(self, step: int) -> None:
        """So that a snapshot needs nothing of another run. If it fails, the first checkpoint says why."""
        self.after_others(lambda: self.ended_loops.bring_borrowed(step))

    def after_others(self, job: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the round is over
            self._last_job = self._writer.submit(job)

    def store(self, part: Part, header: Json, failure: Json) -> None:
        """`failure` has the rank's `error`, or says that it has `dropped` the part."""
        if part.rank == 0:
            self._firsts[part.key] = part, header
            self._awaited_ends.update([part.key] if part.is_loops_end else [])
        self.after_others(lambda: self._store_part(part, failure))

    def give_up_before(self, key: Key) -> None:
        """But for the ends of loops, which later saves build on."""
        self._wanted_from = key

    def store_piped(self, staged: Json) -> None:
        """At once, as the rank waits. It has the pipe open, and writes to it when this returns."""
        [(name, sizes)] = staged["files"].items()
        path, stem = Path(staged["path"], name), self.start.stem(staged["step"])

        def store(pipe: IO[bytes]) -> Json:
            with pipe:
                try:
                    return {name: self._snapshots.writer.write(stem, name, pipe, sizes)}
                finally:
                    while pipe.read(1 << 20):
                        pass

        pipe = os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")
        os.set_blocking(pipe.fileno(), True)
        thread = ThreadPoolExecutor(1, "piped")
        self._piped[path.parent] = thread.submit(store, pipe)
        thread.shutdown(wait=False)

    def _store_part(self, part: Part, failure: Json) -> None:
        """Tells worker 0 of the part, stored or not."""
        told, self._part_began = {"key": part.key, "rank": part.rank, "ranks": part.ranks}, time.monotonic()
        piped = self._piped.pop(part.folder, None)
        try:
            if not any(failure.values()):
                files = self._snapshots.store(part, self.start, lambda: self._is_wanted(part))
                told |= {FILES: files | (piped.result() if piped else {})}
                self._part_seconds[part.rank] = time.monotonic() - self._part_began
        except AbandonedError:
            if self._is_closed:
                return
            failure = {"dropped": True}
        except Exception as error:  # a failed save never ends training
            failure = {"error": str(error) if isinstance(error, StorageError) else one_line(repr(error))}
        self._part_began = math.inf
        self._post(told | failure | {"kind": "part"})

    def _is_wanted(self, part: Part) -> bool:
        return not self._is_closed and (part.key >= self._wanted_from or part.is_loops_end)

    def collect(
        self, told: Json, before_publishing: Callable[[], None], store_work: Callable[[], None]
    ) -> None:
        """On worker 0. With a save's last part, publishes the checkpoint, once `store_work` has returned."""
        parts = self._parts.setdefault(key := key_of(told), {})
        parts[told["rank"]] = told
        if len(parts) < told["ranks"] or not (found := self._firsts.get(key)):
            return
        first, header = found
        before_publishing()
        if errors := [each["error"] for each in parts.values() if each.get("error")]:
            self._publisher.fail_save(first.step, errors[0])
        elif not any(each.get("dropped") for each in parts.values()):
            files = {name: file for each in parts.values() for name, file in each[FILES].items()}
            self._publish(first, header, files, store_work)
        del self._parts[key]
        self._firsts.pop(key, None)
        self._awaited_ends.discard(key)

    def _publish(self, first: Part, header: Json, files: Json, store_work: Callable[[], None]) -> None:
        if PAYLOAD_FILE in first.files:
            self._publisher.save(first.step, header, lambda: payload_of(first))
        else:
            header, bring_earlier_loops = self.ended_loops.add_to(header | {FILES: files})

            def after_work() -> bytes:
                store_work()
                bring_earlier_loops()
                return b""

            self._publisher.save(first.step, header, after_work)
        self._publishing.append((first.key, first.step))

    def newly_stored(self) -> Key | None:
        """On worker 0, once for each save that it finds to be in the storage."""
        for key, step in list(self._publishing):
            if (
                self._publisher.idle
                and (state := self._publisher.state)
                and not state.error
                and state.step == step
            ):
                self._publishing.clear()
                return key
        return None

    def close(self) -> None:
        """It lets go of the parts, whose files may then be used again."""
        self._is_closed = True
        self._writer.shutdown(wait=False, cancel_futures=True)
        self._firsts = {}
