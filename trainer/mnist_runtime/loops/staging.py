"""How a rank hands its part of a save to its supervisor.

| the part | its tensors go |
| --- | --- |
| is large, and the loop goes on | into the buffer, and from there to a file in the background |
| is a small snapshot, and the last save found room | into copies. All else is done in the background |
| is any other small one or the last, or memory is short | straight to a file |
| has no room in a file | through a pipe, from which the supervisor stores them |
"""

import functools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from mnist_runtime.digests import memory_of
from mnist_runtime.divergence import not_finite
from mnist_runtime.link import Json
from mnist_runtime.loops.peers import Peers
from mnist_runtime.saving.buffer import Buffer
from mnist_runtime.saving.buffer_hold import BufferHold
from mnist_runtime.saving.files import StateWriter
from mnist_runtime.saving.tensors import LARGE_STATE, Division, Offer, Share, Tensors, divide
from mnist_runtime.session import Session
from mnist_runtime.sync import StepSync

_MOST_TIMES_THE_COPY = 4  # what the background's work counts for. A file's first writing takes far longer
_LEAD_SECONDS = 2  # for new pages, before a save
_THREAD = "mnist-saving"


class Stager:
    def __init__(self, session: Session, sync: StepSync) -> None:
        self._session, self._channel, self._sync = session, session.channel, sync
        self._buffer = Buffer()
        self._last: Division | None = None
        self._thread: threading.Thread | None = None
        self._records: queue.Queue[bytes] = queue.Queue()  # a wait on a SimpleQueue would hide a hang
        self._hold: BufferHold | None = None
        self._may_hold = self._checks_in_loop = self._found_room = False
        self.has_dropped = False
        """Set when a checkpoint may not be finite, or its replicas may differ. The next save finds out."""

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def prepare(self) -> None:
        """Call it after each plan of the steps up to an agreement."""
        if not self.is_busy:
            self._hold_if_save_is_near()

    def _hold_if_save_is_near(self) -> None:
        if not self._may_hold or (self._hold and not self._hold.is_over):
            return
        if self._sync.seconds_to_save() < (soon := self._sync.seconds_between + _LEAD_SECONDS):
            self._end_hold()
            is_room = functools.partial(self._channel.fits_copy, len(self._buffer.content))
            self._hold = BufferHold(self._buffer, is_room, 2 * soon)

    def _end_hold(self) -> float:
        hold, self._hold = self._hold, None
        return hold.end() if hold else 0

    def take(
        self, writer: StateWriter, peers: Peers, staged: Json, *, is_last: bool
    ) -> Callable[[Json], None] | None:
        """All that needs the live tensors. Every rank must call it. `staged` describes the save.

        Returns a function that hands the part over with its record, or None if a rank has no room for it.
        """
        tensors, buffer = writer.tensors(), self._buffer
        self._may_hold = False
        size = tensors.share(peers.world_size)
        # A held buffer is in use already, and stays only while there is memory to spare beside it.
        room = self._channel.part_folder(
            size + writer.pickled_size,
            snapshot=staged["snapshot"],
            copy_size=size - buffer.held_bytes // 2,
        )
        if not room.fits_copy:
            buffer.release()
        copies = room.fits_copy and tensors.size >= LARGE_STATE and not (is_last or room.needs_pipe)
        defers = copies and not self._checks_in_loop
        self._session.check_before_saving(unless=tensors.large_on_host() if defers else set())
        staged |= {"path": room.folder and str(room.folder), "files": {}}
        is_small_snapshot = staged["snapshot"] and tensors.size < LARGE_STATE and not staged["error"]
        if is_small_snapshot and room.folder and room.fits_copy and self._found_room:
            tensors.let_go()
            return self._begin_small_snapshot(writer, tensors, peers, staged)
        began = time.thread_time()
        if (share := self._share(tensors, peers, staged, self._last if defers else None)) is None:
            return None
        if staged["error"]:
            return lambda _: self._hand_over(self._counted(staged))
        file = _place(writer, tensors, share, staged)
        hold_seconds = self._end_hold() if copies else 0
        if (copied := self._copy(tensors) if copies else None) is None:
            if tensors.unread:
                self._drop(staged)
            _try(staged, lambda: self._write(file, tensors.write, staged, through_pipe=room.needs_pipe))
            return lambda record: self._hand_over(self._with_layout(staged, writer, record))
        most_seconds = 0 if tensors.is_on_gpu else _MOST_TIMES_THE_COPY * (time.thread_time() - began)

        division, unread, unchecked = tensors.division, tensors.unread, copied if defers else []

        def is_sound() -> bool:
            return not any(not_finite(unchecked)) and division.confirms(unread, buffer)

        def hand_over(record: Json) -> None:
            arguments = self._with_layout(staged, writer, record), file, is_sound, hold_seconds, most_seconds
            self._thread = threading.Thread(target=self._write_copy, args=arguments, name=_THREAD)
            self._may_hold = not buffer.is_pinned
            self._thread.start()

        return hand_over

    def _share(self, tensors: Tensors, peers: Peers, staged: Json, last: Division | None) -> Share | None:
        """Every rank must call it. None if one has no room."""
        offer = Offer() if staged["path"] else None
        if staged["path"] and not staged["error"]:
            offer = tensors.offer(alone=peers.world_size == 1, last=last)
        share: Share | None = peers.decide(offer, _divide)
        self._found_room = share is not None
        return share

    def _begin_small_snapshot(
        self, writer: StateWriter, tensors: Tensors, peers: Peers, staged: Json
    ) -> Callable[[Json], None]:
        """Starts before the record is complete, as that takes a batch, whose loader may need other ranks."""
        records = self._records

        def finish() -> None:
            if share := self._share(tensors, peers, staged, None):
                file = _place(writer, tensors, share, staged)
                _try(staged, lambda: self._write(file, tensors.write, staged))
                if pickled := records.get():
                    self._hand_over(self._with_layout(staged, writer, pickle.loads(pickled)))
            self._sync.charge(0 if tensors.is_on_gpu else time.thread_time())

        self._thread = peers.in_background(finish, _THREAD)
        return lambda record: records.put(pickle.dumps(record))  # it may hold what the next step changes

    def end_save(self) -> None:
        """Releases a thread that still waits for its record. Call it after every `take`."""
        self._records.put(b"")
        self._records = queue.Queue()

    def _copy(self, tensors: Tensors) -> list[Tensor] | None:
        """None if the memory is refused after all."""
        try:
            copied, self._last = tensors.copy(self._buffer), tensors.division
        except OSError:
            self._session.check_before_saving(unless=())
            return None
        return copied

    def _write(
        self, file: Path, write: Callable[[IO[bytes]], Any], staged: Json, *, through_pipe: bool = False
    ) -> None:
        if through_pipe:
            os.mkfifo(file)
        # Not emptied first, as the pages that it has are much quicker to fill than new ones.
        with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "wb") as stream:
            if through_pipe:
                self._channel.ask("piping", **staged)
            else:
                stream.truncate(sum(staged["files"][file.name]))
            write(stream)

    def _write_copy(
        self, staged: Json, file: Path, is_sound: Callable[[], bool], hold_seconds: float, most_seconds: float
    ) -> None:
        """Training on a CPU gives up a core for this, so it counts towards the cost of a snapshot."""
        content = memory_of(self._buffer.content[: sum(staged["files"][file.name])])
        if is_sound():
            _try(staged, lambda: self._write(file, lambda stream: stream.write(content), staged))
        else:
            self._drop(staged)
        self._buffer.set_aside()
        self._hand_over(staged)
        if staged["snapshot"]:
            self._sync.charge(min(hold_seconds + time.thread_time(), most_seconds))
        if threading.main_thread().is_alive():  # else Python may refuse a new thread
            self._hold_if_save_is_near()

    def _drop(self, staged: Json) -> None:
        self._checks_in_loop = staged["dropped"] = True
        self.has_dropped |= not staged["snapshot"]

    def _with_layout(self, staged: Json, writer: StateWriter, record: Json) -> Json:
        file, layout = Path(staged["path"], writer.layout_file), writer.layout(record)
        _try(staged, lambda: file.write_bytes(layout))
        staged["files"][file.name] = None
        return self._counted(staged)

    def _counted(self, staged: Json) -> Json:
        self._session.shared.saves_begun += 1
        return staged

    def _hand_over(self, staged: Json) -> None:
        self._channel.tell("staged", **staged)


def _place(writer: StateWriter, tensors: Tensors, share: Share, staged: Json) -> Path:
    """The file for this rank's share of the tensors."""
    writer.locations = tensors.take(share)
    file = Path(staged["path"], writer.tensors_file)
    for other in set(file.parent.iterdir()) - {file}:  # the folder has been used before
        other.unlink()
    staged["files"][file.name] = tensors.pieces()
    return file


def _divide(offers: list[Any]) -> list[Any]:
    """None for all, if one rank has no room."""
    return [None] * len(offers) if None in offers else divide(offers)


def _try(staged: Json, write: Callable[[], object]) -> None:
    try:
        write()
    except OSError as error:
        where = Path(staged["path"]).parent
        staged["error"] = f"cannot write a checkpoint to {where} ({error.strerror}): make room there"
