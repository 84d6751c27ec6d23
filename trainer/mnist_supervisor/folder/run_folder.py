"""The run's folder, as one round of one worker has it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from mnist_api.model import Json
from mnist_api.result import SCRIPT_RESULT_FORMAT, Result
from mnist_api.worker import Progress
from mnist_runtime.key_value import KeyValueClient
from mnist_runtime.state import SharedRankState
from mnist_store import Checkpoint
from mnist_store.starts import Start
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.folder.ended_loops import EndedLoops
from mnist_supervisor.folder.history import LoggedValues
from mnist_supervisor.folder.opening import ResumePoint
from mnist_supervisor.folder.part_reader import PartReader
from mnist_supervisor.folder.publisher import Publisher
from mnist_supervisor.folder.saves import Saves
from mnist_supervisor.folder.snapshots import Snapshots
from mnist_supervisor.folder.work_peers import WorkPeers
from mnist_supervisor.scratch import Scratch

if TYPE_CHECKING:
    from mnist_supervisor.folder.work import WorkFolder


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
        self._earlier: Json = {}
        """What the checkpoint says of the starts before this one."""
        self._hearing = threading.Lock()

    @property
    def start(self) -> Start | None:
        return self.saves.start if self.saves else None

    def begin(
        self, start: Start | None, point: ResumePoint, values: KeyValueClient, scratch: Scratch
    ) -> None:
        """Once worker 0 has opened the run."""
        config, publisher = self._config, self.publisher
        if point.checkpoint:
            self.checkpoint = replace(point.checkpoint, payload=b"")
            source = publisher.source_of(point.borrowed_from)
            self.reader = PartReader(source, self.checkpoint, scratch, len(config.ranks))
            if earlier := self.checkpoint.header.get("totals"):
                self._earlier = earlier
                self.logged.resume(earlier["logged"])
        if config.folder and start:
            snapshots = Snapshots(config, values, scratch)
            ended_loops = EndedLoops(publisher.folder, start, self.reader)
            self.saves = Saves(config, start, publisher, snapshots, ended_loops, self.post)

    def hear(self, message: Json) -> None:
        """On worker 0, from every worker."""
        with self._hearing:
            match message["kind"]:
                case "logged":
                    self.logged.add(message["rank"], message["entries"])
                case "noted":
                    self.publisher.check.add(message["rank"], message)
                case "drained" if self.saves:
                    self.saves.drained_workers.add(message["worker"])
                case "part" if self.saves:
                    self.saves.collect(message, lambda: self.logged.write(everything=True), self._store_work)

    def _store_work(self) -> None:
        if self.work:
            self.work.catch_up()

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
