"""The run's folder, as one round of one worker has it."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mnist_api.model import Json
from mnist_api.result import SCRIPT_RESULT_FORMAT, Result
from mnist_api.worker import Progress
from mnist_runtime.state import SharedRankState
from mnist_store import Checkpoint
from mnist_store.starts import Start
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder.ended_loops import EndedLoops
from mnist_supervisor.folder.held import Part
from mnist_supervisor.folder.history import LoggedValues
from mnist_supervisor.folder.keeper import KEEP, Keeper
from mnist_supervisor.folder.opening import ResumePoint
from mnist_supervisor.folder.part_reader import PartReader
from mnist_supervisor.folder.publisher import Publisher
from mnist_supervisor.folder.saves import Saves
from mnist_supervisor.folder.work_peers import WorkPeers
from mnist_supervisor.scratch import Scratch

if TYPE_CHECKING:
    from mnist_supervisor.folder.work import WorkFolder

_PUBLISHING_SECONDS = 0.2  # before a restart in place, for a checkpoint that is all but stored


class RunFolder:
    def __init__(
        self,
        config: WorkerConfig,
        publisher: Publisher,
        shared: SharedRankState,
        post: Callable[[Json], None],
        work_peers: WorkPeers,
    ) -> None:
        """`shared` is the state of the worker's first rank, and `post` reaches worker 0's `hear`."""
        self._config, self.publisher, self._shared, self.post = config, publisher, shared, post
        self.snapshots, self.post_to_all = publisher.snapshots, work_peers.broadcast
        self.logged = LoggedValues(publisher.append_history)
        self.checkpoint: Checkpoint | None = None
        """The one that the round resumes, without its payload."""
        self.reader: PartReader | None = None
        self.saves: Saves | None = None
        self.work: WorkFolder | None = None
        self.work_peers = work_peers
        self.result: Result | None = None
        """Once it is stored."""
        self.first_step = 0
        self._keeper = Keeper(self.snapshots, self, shared)
        self._resumed: list[Part] = []
        """This worker's parts of the snapshot that the round resumes, until they go to the storage."""
        self._totals: dict[int, Json] = {}
        """For each rank, as they were when its last save began."""
        self._drained: set[int] = set()
        """On worker 0, the workers that store nothing more in this round."""
        self._earlier: Json = {}
        """What the checkpoint says of the starts before this one."""
        self._hearing, self._taking = threading.RLock(), threading.RLock()

    @property
    def start(self) -> Start | None:
        return self.saves.start if self.saves else None

    def begin(self, start: Start | None, point: ResumePoint, scratch: Scratch) -> None:
        """Once worker 0 has opened the run."""
        config, publisher, snapshots = self._config, self.publisher, self.snapshots
        if point.checkpoint:
            self.checkpoint = replace(point.checkpoint, payload=b"")
            source = publisher.source_of(point.borrowed_from)
            self.reader = PartReader(source, point._replace(checkpoint=self.checkpoint), snapshots, scratch)
            if earlier := self.checkpoint.header.get("totals"):
                self._earlier = earlier
                self.logged.resume(earlier["logged"])
        if not (config.folder and start):
            return
        ended_loops = EndedLoops(publisher.folder, start, self.reader)
        self.saves = Saves(start, publisher, snapshots, ended_loops, self.post)
        if config.leads:
            resumed = point.snapshot.key if point.snapshot else None
            self._keeper.begin(start, resumed, self.checkpoint.header if self.checkpoint else {})
        if held := point.snapshot:
            own = (each for rank, each in snapshots.held.of(held.key).items() if rank in config.ranks)
            self._resumed = [each for each in own if each.is_loops_end or not held.is_stored]
        elif self.checkpoint and not point.borrowed_from:
            snapshots.writer.learn(self.checkpoint)
        elif self.checkpoint and config.leads:
            self.saves.bring_borrowed(self.checkpoint.step)

    def begin_save(self, rank: int) -> None:
        """While the rank waits. By the time that it hands its part over, it may be many steps further."""
        self._totals[rank] = self.totals()

    def take(self, rank: int, shared: SharedRankState, staged: Json) -> None:
        """A rank's part of a save."""

        def count() -> None:
            shared.saves_ended += 1

        assert self.saves
        header = staged["header"] | {"totals": self._totals[rank]}
        failure = {name: staged.get(name) for name in ("error", "dropped")}
        key, ranks = (self._config.round, staged["serial"]), staged.get("parts", self._config.world_size)
        is_loops_end, folder = header.get("ended", False), Path(staged["path"])
        part = Part(key, rank, staged["step"], ranks, is_loops_end, folder, staged["files"])
        with self._taking:
            self.store_resumed()
            if staged.get("stops") and self.saves.storing_seconds < self._config.grace_seconds:
                self.saves.give_up_before(key)
            is_held = self.snapshots.held.add(part, is_good=(is_good := not any(failure.values())))
            if not staged["snapshot"]:
                self._store(part, header, failure)
            if is_held:
                self._keeper.take(part, header, is_snapshot=staged["snapshot"])
            elif is_good:
                self.post({"kind": "unheld", "key": key, "rank": rank})
            count() if staged["snapshot"] else self.saves.after_others(count)

    def store_resumed(self) -> None:
        """Makes a checkpoint of the snapshot that the round has resumed. Not before the ranks have it."""
        with self._taking:
            parts, self._resumed = self._resumed, []
            for part in parts:
                assert self.checkpoint
                self._store(part, self.checkpoint.header, {})

    def _store(self, part: Part, header: Json, failure: Json) -> None:
        assert self.saves
        self.saves.store(part, header, failure)
        if part.is_loops_end:  # a snapshot of the next loop is of no use without it
            self.saves.after_others(self._keeper.block())

    def hear(self, message: Json) -> None:
        """On worker 0 from every worker, and on all what worker 0 says to keep."""
        with self._hearing:
            match message["kind"]:
                case "logged":
                    self.logged.add(message["rank"], message["entries"])
                case "noted":
                    self.publisher.check.add(message["rank"], message)
                case "drained":
                    self._drained.add(message["worker"])
                case "held" | "unheld" | "copied":
                    self._keeper.hear(message)
                case "part" if self.saves:
                    self.saves.collect(message, lambda: self.logged.write(everything=True), self.store_work)
                case kind if kind == KEEP:
                    self.snapshots.hear(message)

    def look(self) -> None:
        self.logged.write()
        if self._shared.figure("first_step_time") is not None:
            self.store_resumed()
        if self.saves and (key := self.saves.newly_stored()):
            self._keeper.see_stored(key)

    def finish_saves(self) -> None:
        """Waits until this worker has stored all that its ranks have handed over."""
        self.store_resumed()
        wait_until(lambda: self.saves is None or self.saves.is_idle)

    def end_saves(self, seconds: float, *, restarts: bool) -> None:
        """When the ranks are gone. What is held is not waited for: it is resumed, or stored by a Rescue."""
        if saves := self.saves:
            self._drain(saves, seconds)
            is_brief = restarts and self.snapshots.to_go_on_from()
            wait_until(lambda: self.publisher.idle, _PUBLISHING_SECONDS if is_brief else seconds)
            if key := saves.newly_stored():
                self._keeper.see_stored(key)
        with self._hearing:
            self._keeper.close()

    def _drain(self, saves: Saves, seconds: float) -> None:
        snapshots, peers, deadline = self.snapshots, self.work_peers, time.monotonic() + seconds
        is_needed = snapshots.unheld > max(snapshots.whole, snapshots.stored)
        wait_until(lambda: not is_needed or saves.is_idle or peers.absent(), seconds)
        if not peers.absent():  # or the link may be full
            self.post({"kind": "drained", "worker": self._config.worker})

        def has_all_parts() -> bool:
            return not saves.is_collecting or self._drained == peers.everyone or bool(peers.absent())

        wait_until(lambda: not is_needed or has_all_parts(), deadline - time.monotonic())
        with self._hearing:
            saves.close()

    # For the Keeper

    def describe(self, first: Part, header: Json) -> Json:
        assert self.saves
        if self.saves.awaits_earlier_loop(first.key):
            return {}
        about = self.saves.ended_loops.describe(self.publisher.with_verdict(header))
        notes = self.publisher.check.notes_after(first.step) or b""
        return about | {"notes": notes.decode()} if about else {}

    def has_notes(self, first: Part) -> bool:
        return self.publisher.check.has_update_after(first.step)

    def unstored_history(self) -> list[Json]:
        self.logged.write(everything=True)
        return [vars(row) for row in store.unstored_history()] if (store := self.publisher.store) else []

    def has_new_work(self) -> bool:
        return self.work is not None and self.work.has_news()

    def store_work(self) -> None:
        if self.work:
            self.work.catch_up()

    # Results

    def totals(self) -> Json:
        """Over all starts, for ranks that keep none themselves."""
        return {
            "seconds": self._earlier.get("seconds", 0) + self._shared.step_seconds,
            "samples": self._earlier.get("samples", 0) + self._shared.samples * self._config.world_size,
            "logged": self.logged.state(),
        }

    def result_of(self, progress: Progress) -> Result:
        """For ranks that hand over none: from their steps, and from what they logged."""
        totals = self.totals()
        seconds, samples = totals["seconds"], totals["samples"]
        return Result(
            format_version=SCRIPT_RESULT_FORMAT,
            device="cuda" if self._config.spec.gpus_per_worker else "cpu",
            world_size=self._config.world_size,
            epochs=progress.epoch or None,
            steps=progress.step,
            samples_seen=samples or None,
            resumed_from_step=self.first_step,
            train_loss=progress.loss,
            accuracy=progress.accuracy,
            train_seconds=seconds,
            samples_per_second=samples / seconds if samples and seconds else None,
            metrics=progress.metrics,
        )

    def close(self) -> bool:
        """Whether the next round can begin with what is stored."""
        if self.saves:
            self.saves.close()
        return self.work is None or self.work.close()
