"""Stores what the ranks hand over, behind the fence. Only rank 0's supervisor begins one."""

import shutil
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import mnist_store as storage
from mnist_api.model import Json
from mnist_api.names import CARD_FILE, MODEL_FILE
from mnist_api.result import Result
from mnist_api.resume import Resume
from mnist_store import BackgroundSaver, Checkpoint, HistoryRow, RunStore, SaverState
from mnist_store.folder import retry
from mnist_store.run import read_notes
from mnist_store.segments import Flusher
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.resume import PATIENCE_SECONDS, read
from mnist_supervisor.resume_check import ResumeCheck

if TYPE_CHECKING:
    from mnist_supervisor.tracking.tracker import Tracker

_NOTES_SECONDS = 1.0


class Publisher:
    """Until `begin`, and in a run without storage, it keeps nothing."""

    def __init__(self, config: WorkerConfig, tracker: "Tracker | None" = None) -> None:
        self._config, self._tracker = config, tracker
        self.store: RunStore | None = None
        self._saver: BackgroundSaver | None = None
        self._snapshot: tuple[int, Json, Callable[[], bytes]] | None = None
        self.check = ResumeCheck(config.resume)
        self._notes: Flusher | None = None
        self._resumed: datetime | None = None
        self.newest_step = 0
        """Of the checkpoints that are stored or on their way."""

    @property
    def state(self) -> SaverState | None:
        return self._saver.state if self._saver else None

    @property
    def idle(self) -> bool:
        return self._saver is None or self._saver.idle

    def begin(self) -> None:
        assert self._config.folder
        folder = storage.open_folder(self._config.folder)
        if self._config.overwrite:
            storage.clear_folder(folder)
        self.store = RunStore.begin(folder, self._config.attempt)

    def resume(
        self,
        *,
        manifest: str,
        saved: Json | None,
        borrowed_from: str | None,
        lock: str | None = None,
    ) -> None:
        """`saved` is the `summary` of the checkpoint that the ranks go on from."""
        step, time = (
            (saved["step"], saved["time"] and datetime.fromisoformat(saved["time"]))
            if saved
            else (None, None)
        )

        def inherited() -> list[HistoryRow]:
            rows = storage.read_history(storage.open_folder(borrowed_from)) if borrowed_from else []
            return [row for row in rows if row.step <= (step or 0)]

        if self._tracker:
            self._tracker.begin(manifest, self.store.folder if self.store else None, inherited)
        if (store := self.store) is None:
            return
        store.write_manifest(manifest)
        own = Checkpoint(step, {}, b"", time) if step is not None and not borrowed_from else None
        self._saver = BackgroundSaver(store, self._config.spec.checkpoint.keep, resumed=own)
        self._notes = Flusher("notes for checking a resume", self._store_notes, _NOTES_SECONDS)
        if saved:
            self._expect(saved, borrowed_from, store)
        if lock:
            store.write_lock(lock)
        if borrowed_from and step is not None:
            earlier = storage.open_folder(borrowed_from)
            retry(lambda: store.adopt_history(earlier, step), PATIENCE_SECONDS)
            if self._config.spec.script:  # its checkpoint may be too large to copy
                return
            # So that this run, too, can be resumed from the start.
            if (borrowed := read(storage.newest_checkpoint, earlier)) and borrowed.step == step:
                self.save(step, borrowed.header, lambda: borrowed.payload)

    def _expect(self, saved: Json, borrowed_from: str | None, store: RunStore) -> None:
        folder = storage.open_folder(borrowed_from) if borrowed_from else store.folder
        earlier = Resume.model_validate(saved["resume"]) if saved["resume"] and not borrowed_from else None
        self.check.expect(saved["step"], read(lambda each: read_notes(each, saved["name"]), folder), earlier)
        self._resumed = self.state.time if self.state else None

    def _store_notes(self) -> None:
        """Those of the newest checkpoint, if this start has stored it."""
        assert self.store
        saved = self.state
        if saved and saved.time != self._resumed and (notes := self.check.unstored(saved.step)):
            assert saved.step is not None
            try:
                self.store.write_notes(saved.step, notes)
            except storage.StorageError:
                self.check.forget_stored(saved.step)
                raise

    def write_lock(self, lock: str) -> None:
        if self.store:
            self.store.write_lock(lock)

    def append_history(self, rows: Iterable[HistoryRow]) -> None:
        rows = list(rows)
        if self.store:
            self.store.append_history(rows)
        if self._tracker:
            self._tracker.add(rows)

    def save(self, step: int, header: Json, payload: Callable[[], bytes]) -> None:
        if self._saver and step >= self.newest_step:
            self.newest_step = step
            verdict = self.check.verdict
            self._saver.submit(step, header | {"resume": verdict and verdict.to_json()}, payload)

    def save_staged(self, step: int, header: Json, file: Path) -> None:
        self._snapshot = None
        self.save(step, header, _take(file))

    def hold_snapshot(self, step: int, header: Json, file: Path) -> None:
        self._snapshot = step, header, _take(file)

    def save_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            self.save(*snapshot)

    def fail_save(self, step: int, message: str) -> None:
        """A checkpoint that never got as far as the storage."""

        def payload() -> bytes:
            raise storage.StorageError(message)

        self.save(step, {}, payload)

    def outcome_of_stop(self, step: int) -> str:
        """Goes on from "was asked to stop and". The supervisor bounds the wait for the storage."""
        if self._saver is None:
            return f"did so at step {step}, which is lost, as the run has no storage"
        if self._saver.flush(None):
            return f"saved step {step}"
        return f"could not save step {step}: {self._saver.state.error}"

    def publish(self, result: Result, staged: Path | None = None) -> None:
        """`staged` is a folder with the model and the files that go with it."""
        if self.store is None or self._saver is None:
            return
        self._saver.flush(PATIENCE_SECONDS)
        self.close_notes(PATIENCE_SECONDS)
        files = {file.name: file.read_bytes() for file in (sorted(staged.iterdir()) if staged else ())}
        self.store.publish(files.pop(MODEL_FILE, None), result, card=files.pop(CARD_FILE, None), others=files)

    def close_notes(self, seconds: float) -> None:
        if self._notes:
            self._notes.close(seconds)

    def close(self, seconds: float) -> None:
        self.close_notes(seconds)
        if self.store:
            self.store.close(seconds)


def _take(file: Path) -> Callable[[], bytes]:
    """The open file is all that is left of it, so it is freed too if a newer one overtakes it."""
    staged = file.open("rb")
    shutil.rmtree(file.parent)

    def payload() -> bytes:
        with staged:
            return staged.read()

    return payload
