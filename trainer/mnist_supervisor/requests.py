"""Answers what a round's ranks say. mnist_runtime/channel.py lists the messages."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json
from mnist_api.reasons import Reason
from mnist_api.result import Result
from mnist_api.worker import Report, one_line
from mnist_runtime.channel import PAYLOAD_FILE
from mnist_runtime.link import Link
from mnist_runtime.logged import COLUMNS
from mnist_store import HistoryRow, StorageError
from mnist_store.parts import FILES
from mnist_supervisor.events import Ended, Inbox, RankDone, wait_until
from mnist_supervisor.folder import compile_cache
from mnist_supervisor.health.explanations import explain_described
from mnist_supervisor.ranks.fork_server import RankSlot
from mnist_supervisor.scratch import fits_copy
from mnist_supervisor.setup import Setup

_TRIFLE_BYTES = 16 << 20


class RankRequests:
    """Not in the main loop, as the storage may be slow. Each message has a method `_on_<kind>`."""

    def __init__(self, setup: Setup, inbox: Inbox, explain: Callable[[Exception], Report]) -> None:
        self._setup, self._inbox, self._explain = setup, inbox, explain
        self._config, self._ranks, self._folder = setup.config, setup.ranks, setup.folder
        self._looping: dict[int, int] = {}
        """The process of each rank that the checkpoints belong to."""

    def converse(self, rank: int, link: Link) -> None:
        slot, signs = self._ranks.slots[rank], self._ranks.signs[rank]
        for message in link:
            if asks := message.get("asks"):
                signs.asked = time.monotonic()
            try:
                answer = getattr(self, f"_on_{message['kind']}")(slot, message)
            except Exception as error:
                if asks and isinstance(error, TrainingError):
                    link.send("error", reason=error.reason, message=error.message)
                else:
                    self._inbox.put(Ended(self._explain(error)))
            else:
                if asks:
                    link.send("answer", **answer or {})
            signs.asked = None

    # Beginning

    def _on_missing(self, *_: object) -> Json:
        return {"workers": self._setup.state.missing_workers}

    def _on_loop(self, slot: RankSlot, _: Json) -> Json:
        config, meeting = self._config, self._setup.meeting.result()
        keeps, policy, saved = bool(self._folder.saves), config.spec.checkpoint, self._folder.checkpoint
        if keeps and self._looping.setdefault(slot.rank, slot.shared.pid) != slot.shared.pid:
            raise invalid_config(
                "a second script of the command calls steps() or epochs(), but a run keeps the checkpoints "
                "of one: give each script a run of its own"
            )
        return {
            "rank": slot.rank,
            "world_size": config.world_size,
            "meeting": meeting._asdict() | {"own_address": self._setup.own_address()},
            "keeps": keeps,
            "grace_seconds": config.grace_seconds,
            "every_steps": keeps * policy.every_steps,
            "every_seconds": keeps * policy.every_seconds,
            "checkpoint": saved and {key: value for key, value in saved.header.items() if key != FILES},
        }

    def _on_open(self, __: RankSlot, message: Json) -> Json:
        config, setup = self._config, self._setup
        if "spec" in message and (point := setup.accept_run(message["spec"], source=message["source"])):
            return {"accepted": True, "payload": point.checkpoint and self._stage(point.checkpoint.payload)}
        saved, borrowed_from, _ = setup.opening.survey()
        return {
            "accepted": False,
            "checkpoint": saved and {"step": saved.step, "header": saved.header},
            "borrowed_from": borrowed_from,
            "overwrite": config.overwrite,
            "restart": bool(config.attempt or config.round),
        }

    def _stage(self, payload: bytes) -> str:
        path = self._setup.scratch.staging_folder(len(payload)) / PAYLOAD_FILE
        try:
            path.write_bytes(payload)
        except OSError as error:
            raise StorageError(f"cannot write to {path.parent} ({error.strerror}): make room there") from None
        return str(path)

    def _on_fetch(self, _: RankSlot, message: Json) -> Json:
        assert self._folder.reader
        return {"path": str(self._folder.reader.fetch(message["name"]))}

    def _on_restored(self, *_: object) -> None:
        if (folder := self._folder).reader and folder.checkpoint:
            folder.reader.rank_is_done()
            folder.first_step = folder.checkpoint.step

    def _on_ready(self, slot: RankSlot, message: Json) -> None:
        config = self._config
        # Under a launcher a worker has a supervisor for each rank, and one of them stores the log.
        if message["folder"] and slot.local_rank == 0:
            self._setup.console.ship_to(message["folder"], attempt=config.attempt, worker=config.worker)

    def _on_compiled(self, *_: object) -> None:
        if (store := self._folder.publisher.store) and self._config.mode == "pod" and not self._config.round:
            threading.Thread(target=compile_cache.store, args=(store.folder,), daemon=True).start()

    # Training

    def _on_logged(self, slot: RankSlot, message: Json) -> None:
        logged = self._folder.logged
        newest = logged.add(slot.rank, message["entries"])
        for name in logged.by_rank[slot.rank].keys() & COLUMNS:
            setattr(slot.shared, name, logged.by_rank[slot.rank][name])
        if not self._config.leads:
            self._post_unless_silent({"kind": "logged", "rank": slot.rank, "entries": newest})

    def _on_history(self, _: RankSlot, message: Json) -> None:
        self._folder.publisher.append_history([HistoryRow(**row) for row in message["rows"]])

    def _on_noted(self, slot: RankSlot, message: Json) -> None:
        self._post_unless_silent(message | {"rank": slot.rank})

    def _post_unless_silent(self, message: Json) -> None:
        if not self._setup.state.silent_workers:  # a full link would hold up the rank
            self._folder.post(message)

    def _on_staging(self, _: RankSlot, message: Json) -> Json:
        return {"path": str(self._setup.scratch.staging_folder(message["size"]))}

    def _on_room(self, slot: RankSlot, message: Json) -> Json:
        scratch, size, copy_size = self._setup.scratch, message["size"], message["copy_size"]
        self._folder.begin_save(slot.rank)
        times = 1 if message["alone"] else len(self._ranks.slots)
        folder, needs_pipe = self._folder.snapshots.held.lend(slot.rank, size, times=times), False
        if not (folder or message["snapshot"]):
            needs_pipe = size > _TRIFLE_BYTES and copy_size is not None
            folder = scratch.staging_folder(0 if needs_pipe else size * times)
        fits = self._fits_copy(copy_size or 0, times)
        return {"path": folder and str(folder), "needs_pipe": needs_pipe, "fits_copy": fits}

    def _on_memory(self, _: RankSlot, message: Json) -> Json:
        return {"fits_copy": self._fits_copy(message["size"], len(self._ranks.slots))}

    def _fits_copy(self, size: int, times: int) -> bool:
        return size <= _TRIFLE_BYTES or fits_copy(size * times, [each.pid for each in self._ranks.shared])

    def _on_piping(self, _: RankSlot, message: Json) -> None:
        assert self._folder.saves
        self._folder.saves.store_piped(message)

    def _on_staged(self, slot: RankSlot, message: Json) -> None:
        self._folder.take(slot.rank, slot.shared, message)

    # Ending

    def _on_publish(self, slot: RankSlot, message: Json) -> None:
        self._folder.finish_saves()
        if stated := message.get("result"):
            staged = message["folder"] and Path(message["folder"])
            self._setup.publish(Result.model_validate(stated), staged)
        else:
            wait_until(lambda: self._folder.publisher.idle)

    def _on_raised(self, slot: RankSlot, message: Json) -> None:
        failure = explain_described(message["error"], self._config.describe(slot.rank), self._config)
        failure = failure.replace(message=one_line(failure.message + message.get("detail", "")))
        self._ranks.raised[slot.rank] = failure
        if (exits := message.get("exits")) and failure.reason != Reason.PEER_LOST:
            self._ranks.exiting.add(slot.rank)
        # A helper's exception counts only if the command then fails, and during a stop any exit is right.
        is_the_rank = message["pid"] in (slot.shared.pid, self._ranks.pids.get(slot.rank))
        if is_the_rank and not (exits and self._setup.state.stopping):
            self._inbox.put(Ended(failure))

    def _on_diverged(self, slot: RankSlot, message: Json) -> None:
        self._folder.post(message | {"rank": slot.rank})

    def _on_may_abort(self, slot: RankSlot, message: Json) -> None:
        self._ranks.if_aborted[slot.rank] = message["error"]

    def _on_leaving(self, slot: RankSlot, _: Json) -> None:
        self._ranks.signs[slot.rank].leaving[slot.shared.pid] = time.monotonic()

    def _on_done(self, slot: RankSlot, _: Json) -> None:
        self._inbox.put(RankDone(slot.rank))
