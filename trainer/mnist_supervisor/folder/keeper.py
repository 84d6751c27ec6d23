"""Makes a round's saves whole and safe, as snapshots.py defines those words.

| a worker posts | once |
| --- | --- |
| held | it holds a rank's part |
| unheld | it stores a part of a checkpoint that it has no room to hold |
| copied | the next worker has a copy of that. It adds whether its copy of work/ has news |

Worker 0 then tells all which saves to keep.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from mnist_api.model import Json
from mnist_runtime.state import SharedRankState
from mnist_store import StorageError
from mnist_store.starts import Start
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder.held import Key, Part
from mnist_supervisor.folder.snapshots import Snapshots, key_of

log = logging.getLogger(__name__)
KEEP = "keep"
_SENDING_SHARE = 0.1  # of the time, as the gradients take the same network
_NOTES_SECONDS = 10


class Context(Protocol):
    """The round's folder."""

    post: Callable[[Json], None]
    post_to_all: Callable[[Json], None]

    def describe(self, first: Part, header: Json) -> Json:
        """The `about` of rank 0's part, or nothing if that cannot be known yet."""

    def has_notes(self, first: Part) -> bool: ...

    def unstored_history(self) -> list[Json]: ...

    def has_new_work(self) -> bool: ...

    def store_work(self) -> None: ...


class Keeper:
    def __init__(self, snapshots: Snapshots, context: Context, shared: SharedRankState) -> None:
        """`shared` is the state of the worker's first rank, which can put off the snapshots of all."""
        self._snapshots, self._context, self._shared = snapshots, context, shared
        self._sender, self._lock = ThreadPoolExecutor(1, "copies"), threading.Lock()
        self._headers: dict[Key, Json] = {}
        self._held: dict[Key, dict[int, list[str]]] = {}
        """On worker 0, the files of each rank."""
        self._copied: dict[Key, dict[int, bool]] = {}
        self._is_closed = self._has_warned = False

    def take(self, part: Part, header: Json, *, is_snapshot: bool) -> None:
        """One that is held. A checkpoint needs no copy, as it goes to the storage."""
        if part.rank == 0:
            self._headers[part.key] = header
        told = {"key": part.key, "rank": part.rank, "ranks": part.ranks}
        self._context.post(told | {"kind": "held", "files": list(part.files)})
        if is_snapshot and self._snapshots.config.workers > 1:
            self._in_background(lambda: self._send_copy(part, told))

    def hear(self, message: Json) -> None:
        """On worker 0."""
        key, rank = key_of(message), message["rank"]
        if message["kind"] == "unheld":
            self._tell(unheld=key)
        elif message["kind"] == "held":
            self._held.setdefault(key, {})[rank] = message["files"]
            if len(self._held[key]) == message["ranks"] and self._describe(key):
                self._tell(whole=key, **({"safe": key} if self._snapshots.config.workers == 1 else {}))
                self._held = {at: each for at, each in self._held.items() if at >= key}
                self._headers = {at: each for at, each in self._headers.copy().items() if at >= key}
        else:
            self._copied = {at: each for at, each in self._copied.items() if at >= key}
            (copied := self._copied.setdefault(key, {}))[rank] = message["has_new_work"]
            if len(copied) == message["ranks"]:
                self._in_background(lambda: self._make_safe(key, has_new_work=any(copied.values())))

    def begin(self, start: Start, resumed: Key | None, header: Json) -> None:
        """On worker 0. The snapshot that the round has `resumed` may have to serve the next one too."""
        self._context.post_to_all({"kind": KEEP, "start": start})
        if resumed:
            self._headers[resumed] = header

    def see_stored(self, key: Key) -> None:
        self._tell(safe=key, stored=key)

    def block(self) -> Callable[[], None]:
        """Puts snapshots off, until the function that it returns is called."""

        def count(more: int) -> None:
            with self._lock:
                self._shared.snapshot_blocks += more

        count(1)
        return lambda: count(-1)

    def close(self) -> None:
        """On worker 0, it adds the notes that have come since the newest save."""
        self._is_closed = True
        self._sender.shutdown(wait=False, cancel_futures=True)
        for key in sorted(self._headers.copy()):
            self._describe(key)

    def _describe(self, key: Key) -> Part | None:
        """Rank 0's part, if it has an `about`."""
        first, header = self._snapshots.held.of(key).get(0), self._headers.get(key)
        if (
            first
            and header
            and (key in self._held or first.about)
            and (about := self._context.describe(first, header))
        ):
            holders = {name: rank for rank, names in self._held.get(key, {}).copy().items() for name in names}
            # Of an earlier round's, only the place of the ended loops changes.
            first.about = (
                about | {"holders": holders} if holders else first.about | {"elsewhere": about["elsewhere"]}
            )
        return first if first and first.about else None

    def _tell(self, **newest: Key) -> None:
        self._context.post_to_all({"kind": KEEP, **newest})

    def _in_background(self, work: Callable[[], None]) -> None:
        unblock = self.block()
        with contextlib.suppress(RuntimeError):  # the round is over
            self._sender.submit(work).add_done_callback(lambda _: unblock())

    def _send_copy(self, part: Part, told: Json) -> None:
        began = time.monotonic()
        with self._warning():
            self._snapshots.transfer.send_copy(self._snapshots.next_worker, part)
            self._shared.next_snapshot = (
                max(began, self._shared.next_snapshot) + (time.monotonic() - began) / _SENDING_SHARE
            )
            self._context.post(told | {"kind": "copied", "has_new_work": self._context.has_new_work()})

    def _make_safe(self, key: Key, *, has_new_work: bool) -> None:
        """Gives worker 1 all that it needs to publish the snapshot by itself."""
        context = self._context
        if (first := self._snapshots.held.of(key).get(0)) is None:
            return
        wait_until(lambda: context.has_notes(first) or self._is_closed, _NOTES_SECONDS)
        if self._is_closed or not self._describe(key):
            return
        with contextlib.suppress(StorageError), self._warning():  # the first is warned of where it happens
            if has_new_work:
                context.store_work()
            about = first.about | {"history": context.unstored_history()}
            self._snapshots.transfer.send_about(self._snapshots.next_worker, key, about)
            self._tell(safe=key)

    @contextlib.contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (self._has_warned or self._is_closed):
                self._has_warned = True
                log.warning(
                    "Worker %d has no copy of this worker's snapshot, which would be lost with it: %s",
                    self._snapshots.next_worker,
                    error.strerror or error,
                )
