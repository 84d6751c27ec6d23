"""A run's work/ folder. On a volume the script writes into it directly. For S3 each worker keeps a copy."""

import contextlib
import functools
import json
import logging
import shutil
import tempfile
import threading
import time
from concurrent.futures import wait
from pathlib import Path
from typing import TYPE_CHECKING

import mnist_store as storage
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.names import WORK_FOLDER, WORK_MARKER
from mnist_api.reasons import Reason
from mnist_runtime.files import open_hook
from mnist_runtime.files.journal import Journal
from mnist_store.folder import RemoteFolder, read, retry
from mnist_store.run import has_work_of_a_run
from mnist_store.starts import Start
from mnist_store.volume import VolumeFolder
from mnist_store.work import StoredWork, read_generation, read_work
from mnist_store.work_files import explained, parents_of, scan
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder.work_peers import WorkPeers
from mnist_supervisor.folder.work_undo import close_journal, journal_of, journals_beside, whole_work
from mnist_supervisor.project import code

if TYPE_CHECKING:
    from mnist_supervisor.folder.work_copy import Held, WorkCopy, Writers
    from mnist_supervisor.folder.work_sync import Follower, Leader

log = logging.getLogger(__name__)
_PEERS_SECONDS = 5  # on a volume, for the other workers' ranks to end
_SAVES_SECONDS = 0.05


class WorkFolder:
    def __init__(self, config: WorkerConfig, scratch: Path, peers: WorkPeers, held: "Held") -> None:
        self._config, self._scratch, self._peers, self._held = config, scratch, peers, held
        self._run = storage.open_folder(config.folder) if config.folder else None
        self._is_shared = isinstance(self._run, VolumeFolder)
        self.path = (self._run.path if isinstance(self._run, VolumeFolder) else scratch) / WORK_FOLDER
        self.journal: Journal | None = None
        self._copy: WorkCopy | None = None
        self._follower: Follower | None = None
        self._leader: Leader | None = None
        self._code: set[str] = set()
        self._has_ended, self._deadline = False, 0.0

    @property
    def is_copy(self) -> bool:
        return self._run is not None and not self._is_shared

    @property
    def has_lost_changes(self) -> bool:
        """On worker 0, after `await_end`: whether the next start finds older files than this one left."""
        return self._leader is not None and not self._leader.is_last_stored

    def refuse_if_foreign(self) -> None:
        """With --overwrite too, as the next one would delete it."""
        if self._config.mode == "pod" or (run := self._run) is None or read(has_work_of_a_run, run):
            return
        if read(lambda each: each.names(WORK_FOLDER), run):
            raise invalid_config(
                f"{run.location} holds a {WORK_FOLDER}/ folder that no run has left: "
                "move it away, or choose another --output"
            )

    # Beginning

    def lead(self, start: Start | None) -> str | None:
        """Worker 0, at every start. Returns the generation that the others begin with, if there is one."""
        run = self._run
        is_new = run is not None and read(lambda each: each.read(WORK_MARKER), run) is None
        self._begin_journal(start, undo=not is_new)
        if run is None:
            self._unpack(self.path)
            return None
        if self.is_copy and start:
            self._open_copy(start, read(read_work, run))
        if is_new:  # once in a run's life
            self._fill()
            retry(lambda: run.write(WORK_MARKER, b""))
        if self._leader is None:
            return None
        self._leader.start()
        return self._leader.generation

    def join(self, start: Start | None, generation: str | None) -> None:
        """Every other worker."""
        if self._is_shared and start:
            self.journal = journal_of(self.path, start.name)
            return
        self._begin_journal(start, undo=True)
        if self._run and start:
            self._open_copy(start, read(lambda each: read_generation(each, generation), self._run))
            threading.Thread(target=self._tell_of_saves, daemon=True).start()
        else:
            self._unpack(self.path)

    def variables(self, working_folder: Path) -> dict[str, str]:
        """For the ranks."""
        assert self.journal
        project = None if self._config.mode == "pod" else str(working_folder.resolve())
        paths = {"journal": str(self.journal.folder), "work": str(self.journal.work), "project": project}
        return {open_hook.VARIABLE: json.dumps(paths | {"syncs": self._is_shared})}

    def watch(self, writers: "Writers") -> None:
        assert self._follower
        self._follower.writers = writers

    def catch_up(self) -> None:
        """On worker 0, before a checkpoint is published. It may name a file, such as the best model's."""
        if self._leader:
            self._leader.catch_up()

    def has_news(self) -> bool:
        """Whether this worker has files that a checkpoint might name, and the storage lacks."""
        return self._copy is not None and self._copy.has_news()

    def _begin_journal(self, start: Start | None, *, undo: bool) -> None:
        journal = journal_of(self.path, start.name if start else f"{self._config.round:06d}")
        for earlier in journals_beside(self.path):
            if earlier.folder.name < journal.folder.name or not undo:
                close_journal(earlier, undo=undo)
        with explained("write", self.path):
            for folder in (self.path, journal.folder):
                folder.mkdir(parents=True, exist_ok=True)
        self.journal = journal

    def _open_copy(self, start: Start, stored: StoredWork) -> None:
        from mnist_store.generations import GenerationWriter, PieceWriter, pieces_in
        from mnist_supervisor.folder.work_copy import WorkCopy
        from mnist_supervisor.folder.work_sync import Follower, Leader

        run, copy = self._run, WorkCopy(self.path, self._held)
        assert isinstance(run, RemoteFolder)
        assert self.journal
        copy.restore(stored, lambda: self._add_code(stored))
        make_pieces = functools.partial(PieceWriter, run, start, pieces_in(stored.entries))
        self._copy, self._follower = copy, Follower(self._peers, copy, self.journal, make_pieces)
        if self._config.leads:
            retry(lambda: run.cancel_writes(WORK_FOLDER))
            seconds = self._config.spec.checkpoint.every_seconds
            self._leader = Leader(self._peers, run, GenerationWriter(run, start, stored), seconds)

    def _add_code(self, stored: StoredWork) -> None:
        """The code is not stored, unless the script has changed it."""
        with explained("write", self.path), tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            self._code = self._unpack(Path(folder))
            taken = {name for name, entry in stored.entries.items() if entry.kind != "folder"}
            for name, found in sorted(scan(Path(folder)).items()):
                if name in stored.entries or taken.intersection(parents_of(name)):
                    continue
                (target := self.path / name).parent.mkdir(parents=True, exist_ok=True)
                if found.entry.kind == "folder":
                    target.mkdir(exist_ok=True)
                else:
                    shutil.move(found.path, target)

    def _fill(self) -> None:
        """With the code, and the other files of the run that this one continues."""
        own = self._unpack(self.path) if self._is_shared else self._code
        if not (source := self._config.spec.resume_from):
            return
        earlier = read(whole_work, storage.open_folder(storage.resolve(self._config.storage_root, source)))
        own_folders, names = {parent for name in own for parent in parents_of(name)}, []
        for name, entry in earlier.entries.items():
            if name in own or (name in own_folders and entry.kind != "folder"):
                if entry.kind != "file" or name not in own or self._differs(earlier, name):
                    log.info("resumeFrom: keeping the project's %s, and not the one in %s", name, source)
            elif own.isdisjoint(parents_of(name)):
                names.append(name)
        earlier.copy_to(self.path, names)
        if self._leader:
            self._leader.store_alone()

    def _differs(self, earlier: StoredWork, name: str) -> bool:
        def compare() -> bool:
            with (self.path / name).open("rb") as own:
                return any(piece != own.read(len(piece)) for piece in earlier.content(name)) or bool(
                    own.read(1)
                )

        return retry(compare)

    def _unpack(self, target: Path) -> set[str]:
        return code.unpack_code(self._config, target) if code.has_code_to_unpack(self._config) else set()

    def _tell_of_saves(self) -> None:
        assert self.journal
        while not self.journal.has_saved:
            if self._has_ended:
                return
            time.sleep(_SAVES_SECONDS)
        self._peers.say("saves")

    # Ending

    def expect_end(self) -> None:
        """The ranks are about to be signalled. What they have saved so far need not wait for their end."""
        if self._follower:
            self._follower.thaw()
        if self._leader:
            self._leader.hurry()

    def note_end(self) -> None:
        """This worker's ranks write no more."""
        if not self._has_ended:
            self._has_ended = True
            self._peers.say("ended")

    def store_last(self, *, completed: bool) -> None:
        """On worker 0, once the ranks of all workers have exited. The round bounds the wait."""
        if self._leader:
            self._leader.end(completed=completed)
            try:
                self._leader.last.result()
            except TrainingError as error:
                if completed or error.reason != Reason.PEER_LOST:  # else `await_end` says so
                    raise
        elif self.journal and completed:
            close_journal(self.journal, undo=False)

    def end(self, seconds: float, *, restarts: bool) -> None:
        """When the round ends in any other way, with this long to store. Call `await_end` next."""
        self.note_end()
        self._deadline = time.monotonic() + seconds
        if self._leader:
            self._leader.copies_plainly = not restarts
            self._leader.end(completed=False, seconds=seconds)

    def await_end(self) -> None:
        follower, seconds = self._follower, self._deadline - time.monotonic()
        if self._leader:
            last = self._leader.last
            error = last.exception() if wait([last], max(0, seconds)).done else "there was no time left"
            if error and not self._leader.is_last_stored:
                log.warning("The work folder stays as it was last stored: %s", error)
        if follower:
            wait_until(
                lambda: follower.is_over or 0 in self._peers.absent(), self._deadline - time.monotonic()
            )
        elif self.journal and (self._config.leads or not self._is_shared):
            wait_until(
                lambda: self._peers.have_all_ended or not self._is_shared, min(seconds, _PEERS_SECONDS)
            )
            if self._peers.have_all_ended or not self._is_shared:  # or else the next start does it
                with contextlib.suppress(storage.StorageError):
                    close_journal(self.journal, undo=True)

    def close(self) -> bool:
        """Whether nothing touches the files any more, so that the next round can."""
        if (follower := self._follower) is None:
            return True
        wait_until(lambda: follower.is_over, 1)
        return follower.is_over and (self._leader is None or self._leader.last.done())
