"""Stores the workers' copies of work/ on S3 as generations, each a state in which all of them were at once.

| worker 0's order | every worker |
| --- | --- |
| begin | Names the last save of all ranks that it knows to be whole |
| look | Finds its changes, and keeps hold of them |
| check | Looks again. If nothing has moved anywhere, all looks show the moment between the two orders |
| upload | Stores its pieces, and a list of its changes |
| end | Hears whether worker 0 has made a generation of the lists |
| over | Hears that the round has no more |

A script that never leaves its files alone for that long is frozen from `begin` to `check`.
"""

import contextlib
import gzip
import json
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from mnist_api.failure import TrainingError
from mnist_api.model import Json
from mnist_api.names import WORK_FOLDER
from mnist_api.reasons import Reason
from mnist_api.worker import one_line
from mnist_runtime.files.journal import Journal, is_log
from mnist_store import StorageError
from mnist_store.folder import RETRY_SECONDS, Folder, retry
from mnist_store.generations import Changes, GenerationWriter, PieceWriter
from mnist_store.work import entry_of, read_piece
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder.work_copy import InFluxError, WorkCopy, Writers, warn_of
from mnist_supervisor.folder.work_peers import GivenUpError, WorkPeers
from mnist_supervisor.folder.work_undo import close_journal

log = logging.getLogger(__name__)
_TRIES, _GENTLE_TRIES = 6, 3
_FROZEN_SECONDS = 10  # at most, while a worker waits for the next order
_PLAIN_COPY_SECONDS = 5  # after the last generation of a run that will go on


class Follower:
    """Carries out worker 0's orders, on every worker. Each has a method `_on_<order>`."""

    def __init__(
        self, peers: WorkPeers, copy: WorkCopy, journal: Journal, make_pieces: Callable[[], PieceWriter]
    ) -> None:
        self._peers, self._copy, self._journal, self._make_pieces = peers, copy, journal, make_pieces
        self.writers: Writers | None = None
        self.is_over = False
        self._thaw, self._group = contextlib.ExitStack(), 0
        threading.Thread(target=self._follow, name="work folder", daemon=True).start()

    def thaw(self) -> None:
        self._thaw.pop_all().close()

    def _follow(self) -> None:
        while not self.is_over:
            try:
                order = self._peers.orders.get(timeout=_FROZEN_SECONDS)
            except queue.Empty:
                self.thaw()
                continue
            try:
                answer: Json = {"value": getattr(self, f"_on_{order['order']}")(**order["arguments"])}
            except InFluxError:
                answer = {"value": None}
            except Exception as error:
                is_known = isinstance(error, StorageError)
                answer = {"error": error.args if is_known else (one_line(repr(error)), False)}
            self._peers.say("answer", serial=order["serial"], **answer)

    def _on_begin(self, freeze: bool) -> int:
        self.thaw()
        if freeze and self.writers:
            self._thaw.enter_context(self.writers.frozen())
        return self._journal.last_whole_group() if self._journal.folder.exists() else self._group

    def _on_look(self, group: int, thoroughly: bool, last: str | None) -> bool:
        self._group = group
        if last:
            close_journal(self._journal, undo=last != "completed", group=group)
        writers = None if last == "completed" else self.writers
        if last and writers:
            warn_of(writers.cut_off_files())
        return self._copy.look(self._journal, group, writers, thoroughly=thoroughly)

    def _on_check(self) -> bool:
        try:
            return self._copy.is_unchanged(self._journal, self._group)
        finally:
            self.thaw()

    def _on_upload(self) -> str:
        with self._make_pieces() as pieces:
            changes = self._copy.upload(pieces, is_wanted=self._peers.orders.empty)
            return pieces.add(gzip.compress(json.dumps(changes).encode(), 1)) if changes else ""

    def _on_end(self, is_stored: bool) -> None:
        self.thaw()
        if is_stored:
            self._copy.note_stored()
        self._copy.let_go()

    def _on_over(self) -> None:
        self._on_end(is_stored=False)
        self.is_over = True


class Leader:
    """Worker 0's thread that gives the orders."""

    def __init__(self, peers: WorkPeers, run: Folder, writer: GenerationWriter, seconds: float) -> None:
        """It stores every `seconds`, unless that is 0."""
        self._peers, self._run, self._writer, self._seconds = peers, run, writer, seconds or math.inf
        self._wake = threading.Event()
        self._ending: str | None = None
        self._tries_begun = self._tries_ended = self._stored_try = 0
        self._deadline, self._is_failing = math.inf, False
        self.copies_plainly, self.is_last_stored = True, False
        self.last: Future[None] = Future()
        """Of the round's last generation."""

    @property
    def generation(self) -> str | None:
        return self._writer.stored.generation

    def store_alone(self) -> None:
        """Before `start`, when no other worker has a copy."""
        retry(lambda: self._store(frozenset({0}), lambda: True))

    def start(self) -> None:
        threading.Thread(target=self._lead, name="work generations", daemon=True).start()

    def hurry(self) -> None:
        self._wake.set()

    def catch_up(self) -> None:
        """Waits until the files are stored as they are now or later, and raises if they cannot be."""
        first = self._tries_begun + 1

        def try_once() -> None:
            awaited = self._tries_begun + 1
            self.hurry()
            wait_until(lambda: self._tries_ended >= awaited or self.is_last_stored or self.last.done())
            if self._stored_try < first and not self.is_last_stored:
                message = f"it may name files in {WORK_FOLDER}/ that were not stored"
                raise StorageError(message, lasting=self.last.done())

        retry(try_once)

    def end(self, *, completed: bool, seconds: float = math.inf) -> None:
        """Has the last generation stored, once the ranks of all workers have ended."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._ending = self._ending or ("completed" if completed else "cut short")
        self._wake.set()

    def _lead(self) -> None:
        due = time.monotonic() + self._seconds

        def has_time() -> bool:
            return not self._wake.is_set() and time.monotonic() < due

        while True:
            self._wake.wait(None if math.isinf(due) else max(0, due - time.monotonic()))
            self._wake.clear()
            if self._ending:
                break
            self._tries_begun += 1
            try:
                try:
                    self._store(self._peers.everyone, lambda: not self._ending)
                finally:
                    due = time.monotonic() + self._seconds
                self._stored_try = self._tries_ended = self._tries_begun
                self._writer.copy_plainly(has_time)
                self._is_failing = False
            except GivenUpError:
                pass
            except Exception as error:
                if not self._is_failing:  # once for each outage
                    log.warning("The work folder could not be stored: %s", error)
                self._is_failing, self._tries_ended = True, self._tries_begun
        try:
            self._store_last()
        except Exception as error:
            self.last.set_exception(error)
        else:
            self.last.set_result(None)

    def _store_last(self) -> None:
        peers, is_completed = self._peers, self._ending == "completed"

        def has_time() -> bool:
            return time.monotonic() < self._deadline

        def store() -> None:
            while has_time():
                absent = peers.absent()
                # The others' changes alone might be half a checkpoint.
                if missed := absent if is_completed else absent & peers.savers:
                    raise _lost(min(missed))
                with contextlib.suppress(GivenUpError):
                    return self._store(peers.everyone - absent, has_time, last=self._ending)
            raise StorageError("there was no time left", lasting=True)

        try:
            wait_until(lambda: peers.have_all_ended or not has_time())
            retry(store, min(RETRY_SECONDS, self._deadline - time.monotonic()))
            self.is_last_stored = True
        finally:
            peers.tell("over")
        if is_completed:
            retry(self._writer.finish)
            return
        until = time.monotonic() + _PLAIN_COPY_SECONDS
        with contextlib.suppress(StorageError):  # the next start goes on with it
            self._writer.copy_plainly(lambda: self.copies_plainly and has_time() and time.monotonic() < until)

    def _store(self, workers: frozenset[int], is_wanted: Callable[[], bool], last: str | None = None) -> None:
        peers, is_stored = self._peers, False
        try:
            for tried in range(_TRIES):
                by_force = tried >= _GENTLE_TRIES
                group = max(peers.ask("begin", workers, is_wanted, freeze=by_force).values())
                if group and (absent := peers.everyone - workers):
                    raise _lost(min(absent))
                looks = peers.ask("look", workers, is_wanted, group=group, thoroughly=by_force, last=last)
                if not any(looks.values()):
                    return
                if not all(peers.ask("check", workers, is_wanted).values()):
                    continue
                if None not in (lists := peers.ask("upload", workers, is_wanted)).values():
                    self._writer.commit(self._merged(lists))
                    is_stored = True
                    return
            raise StorageError(f"the files in {WORK_FOLDER}/ kept changing while they were read")
        finally:
            peers.tell("end", is_stored=is_stored)

    def _merged(self, lists: dict[int, str]) -> Changes:
        """Of two changes to one name, a write counts before a removal, and then the lower worker's."""
        merged: Changes = {}
        for worker, piece in lists.items():
            rows = json.loads(gzip.decompress(read_piece(self._run, piece))) if piece else {}
            for name, row in rows.items():
                entry = row and entry_of(row)
                merged[name] = merged.get(name) or entry
                if entry and entry.kind == "file" and not is_log(name):
                    self._peers.savers.add(worker)
        return merged


def _lost(worker: int) -> TrainingError:
    message = f"worker {worker} was lost before its changes to {WORK_FOLDER}/ were stored: see its pod"
    return TrainingError(Reason.PEER_LOST, message)
