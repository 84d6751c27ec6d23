"""The steps that may come before a round's first: the meeting, opening the run, and the requirements."""

import functools
import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnist_api.masking import masked_spec
from mnist_api.model import Json
from mnist_api.names import LOCK_FILE, POD_IP_VARIABLE
from mnist_api.result import Result
from mnist_runtime.key_value import KeyValueClient
from mnist_store.container import Checkpoint, unpack
from mnist_store.folder import read
from mnist_store.starts import Start
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import Inbox, Met
from mnist_supervisor.folder.format import FolderFormat
from mnist_supervisor.folder.opening import HeldSave, Opening, ResumePoint
from mnist_supervisor.folder.publisher import Publisher
from mnist_supervisor.folder.run_folder import RunFolder
from mnist_supervisor.folder.snapshots import Snapshots
from mnist_supervisor.folder.work_peers import WorkPeers
from mnist_supervisor.ranks.fork_server import ForkServer
from mnist_supervisor.ranks.group import RankGroup
from mnist_supervisor.scratch import Scratch
from mnist_supervisor.serve.console import Console
from mnist_supervisor.serve.state import WorkerState

if TYPE_CHECKING:
    from mnist_supervisor.folder.work_copy import Held
    from mnist_supervisor.project.requirements import Requirements
    from mnist_supervisor.tracking.tracker import Tracker


@dataclass
class WorkerParts:
    """What outlasts a round."""

    console: Console
    scratch: Scratch
    fork_server: ForkServer
    tracker: "Tracker | None"
    snapshots: Snapshots
    lock: str | None = None
    packages: Path | None = None
    """Where the lock's requirements are installed."""
    held_work: "Held" = field(default_factory=dict)


class Setup:
    """A round's parts. Its methods block, and so are for other threads than the main loop."""

    def __init__(
        self,
        config: WorkerConfig,
        parts: WorkerParts,
        folder_format: FolderFormat,
        inbox: Inbox,
        post: Callable[[Json], None],
        work_peers: WorkPeers,
    ) -> None:
        """`post` reaches worker 0."""
        self.config, self.console, self.scratch, self._parts = config, parts.console, parts.scratch, parts
        self.ranks = RankGroup(config, inbox, parts.scratch.channels, parts.fork_server)
        shared, publisher = self.ranks.shared, Publisher(config, parts.snapshots, parts.tracker)
        self.opening = Opening(config, folder_format, publisher)
        self.folder = RunFolder(config, publisher, shared[0], post, work_peers)
        self.held_work = parts.held_work
        self.state = WorkerState(config, shared, self.folder.logged)
        self.meeting: Future[Met] = Future()
        publisher.diagnose = self.state.diagnosis

    @functools.cached_property
    def _values(self) -> KeyValueClient:
        return KeyValueClient(self.meeting.result().server, self.meeting.result().token)

    def own_address(self) -> str:
        """A service mesh makes connections look like loopback, so the pod's own word comes first."""
        connected_from = self.meeting.result().own_address
        stated = self.config.workers > 1 and os.environ.get(POD_IP_VARIABLE)
        return (stated or connected_from).removeprefix("::ffff:")

    def share(self, key: str, make: Callable[[], Any]) -> Any:
        """Worker 0 calls `make` once all have met, and every worker gets what it returns."""
        values = self._values
        if self.config.leads:
            values.set(key, json.dumps(make()).encode())
        return json.loads(values.get(key))

    def await_all_workers(self) -> None:
        if self._values.add("prepared", 1) == self.config.workers:
            self._values.set("go", b"")
        self._values.get("go")

    def accept_run(self, spec: Json, *, source: str | None = None) -> ResumePoint | None:
        """For rank 0's supervisor, after `opening.survey`. None if that must be done again."""
        config = self.config
        if (point := self.opening.accept(masked_spec(spec), source=source)) is None:
            return None
        start = store.start if (store := self.folder.publisher.store) else None
        self.folder.begin(start, point, self.scratch)
        saved = point.checkpoint
        self.share(
            "run", lambda: [start, saved and [saved.step, saved.name], point.borrowed_from, point.snapshot]
        )
        self._store_lock()
        if config.folder:
            self.console.ship_to(config.folder, attempt=config.attempt, worker=config.worker)
        return point

    def publish(self, result: Result, staged: Path | None = None) -> Result:
        """Stores the result, with what only the supervisor knows of the run."""
        state, check = self.state, self.folder.publisher.check
        account = state.meter.finish()
        check.finish(completed=True)
        state.resume = check.verdict
        state.non_finite.clear()
        state.is_finished = True
        result = result.replace(
            resume=state.resume,
            restarts=self.config.restarts,
            goodput=account.goodput if account else None,
            lost_seconds=account.lost_seconds if account else None,
            findings=state.all_findings() or None,
        )
        self.folder.publisher.publish(result, staged)
        self.folder.result = result
        return result

    def join_run(self) -> None:
        """For another worker, if its ranks store and read parts of the checkpoints themselves."""
        start, saved, borrowed_from, snapshot = json.loads(self._values.get("run"))
        point = ResumePoint(None, borrowed_from)
        if snapshot:
            held = HeldSave(tuple(snapshot[0]), *snapshot[1:])
            point = ResumePoint(Checkpoint(saved[0], held.about["header"], b""), None, held)
        elif saved:
            content = read(lambda each: each.read(saved[1]), self.folder.publisher.source_of(borrowed_from))
            point = point._replace(checkpoint=replace(unpack(content or b""), name=saved[1]))
        self.folder.begin(start and Start(*start), point, self.scratch)

    def install(self, requirements: "Requirements") -> Path | None:
        """Installs worker 0's lock, once in a worker's life. Returns the folder for the path, if any."""
        parts = self._parts
        lock = self.share("lock", lambda: parts.lock or requirements.lock(self.config))
        if lock and not parts.lock:
            parts.packages, parts.lock = requirements.install(lock), lock
        self._store_lock()
        return parts.packages

    def _store_lock(self) -> None:
        """Once the run has both a lock and its folder, which may come in either order."""
        if self._parts.lock and (store := self.folder.publisher.store):
            store.write_file(LOCK_FILE, self._parts.lock.encode())
