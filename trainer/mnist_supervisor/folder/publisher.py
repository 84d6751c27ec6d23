"""Stores what the ranks hand over, behind the fence. Only rank 0's supervisor begins one."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import mnist_store as storage
from mnist_api.diagnosis import DIAGNOSIS_SECONDS, Diagnosis
from mnist_api.model import Json
from mnist_api.names import MODEL_FILE
from mnist_api.result import Result
from mnist_api.resume import Resume
from mnist_store import BackgroundSaver, Checkpoint, Folder, HistoryRow, RunStore, SaverState
from mnist_store.diagnosis import write_diagnosis
from mnist_store.folder import RETRY_SECONDS, retry
from mnist_store.parts import FILES
from mnist_store.room import RoomMeter
from mnist_store.run import read_notes
from mnist_store.segments import Flusher
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.folder.resume_check import ResumeCheck
from mnist_supervisor.folder.snapshots import Snapshots

if TYPE_CHECKING:
    from mnist_supervisor.tracking.tracker import Tracker

_NOTES_SECONDS = 1.0


class Publisher:
    """Until `begin`, and in a run without storage, it keeps nothing."""

    def __init__(self, config: WorkerConfig, snapshots: Snapshots, tracker: "Tracker | None" = None) -> None:
        self._config, self.snapshots, self._tracker = config, snapshots, tracker
        self.store: RunStore | None = None
        self._saver: BackgroundSaver | None = None
        self.check = ResumeCheck(config.resume)
        self._notes: Flusher | None = None
        self._diagnoses: Flusher | None = None
        self._room: RoomMeter | None = None
        self.diagnose: Callable[[], Diagnosis] | None = None
        self._stored_notes: bytes | None = None
        self.newest_step = 0
        """Of the checkpoints that are stored or on their way."""

    @property
    def folder(self) -> Folder:
        return self.snapshots.folder

    def source_of(self, borrowed_from: str | None) -> Folder:
        """The folder that holds the checkpoint to resume."""
        return storage.open_folder(borrowed_from) if borrowed_from else self.folder

    @property
    def state(self) -> SaverState | None:
        if self._saver and self._room and (needed := self._room.needed_bytes):
            return self._saver.state.replace(needed_bytes=needed)
        return self._saver.state if self._saver else None

    @property
    def idle(self) -> bool:
        return self._saver is None or self._saver.idle

    @property
    def saving_seconds(self) -> float:
        return (self._saver.state.duration_seconds or 0) if self._saver else 0

    def begin(self) -> None:
        if self._config.overwrite:
            storage.clear_folder(self.folder)
        self.store = RunStore.begin(self.folder, self._config.attempt)

    def resume(
        self, manifest: str, saved: Checkpoint | None, borrowed_from: str | None, about: Json | None = None
    ) -> None:
        """`saved` is what the ranks go on from. It may be another run's, or a snapshot with its `about`."""
        step = saved.step if saved else 0
        earlier = storage.open_folder(borrowed_from) if borrowed_from else None

        def inherited() -> list[HistoryRow]:
            return [row for row in storage.read_history(earlier) if row.step <= step] if earlier else []

        if self._tracker:
            self._tracker.begin(manifest, self.store.folder if self.store else None, inherited)
        if (store := self.store) is None:
            return
        store.write_manifest(manifest)
        keep = self._config.spec.checkpoint.keep
        stored = SaverState(step=saved.step, time=saved.time) if saved and not earlier else None
        self._saver = BackgroundSaver(store, keep, stored=self.snapshots.checkpoint if about else stored)
        self._notes = Flusher("notes for checking a resume", self._store_notes, _NOTES_SECONDS)
        self._diagnoses = Flusher("diagnosis", self._store_diagnosis, DIAGNOSIS_SECONDS)
        if self._config.mode == "pod":
            self._room = RoomMeter(store.folder, keep, self._saver)
        if saved is None:
            return
        verdict = None if earlier else saved.header.get("resume")
        notes = (
            about["notes"].encode() if about else retry(lambda: read_notes(earlier or store.folder, saved))
        )
        fault = self._config.non_finite
        spoiled_from = fault.step - 1 if fault and fault.step > step else None
        self.check.expect(step, notes, Resume.model_validate(verdict) if verdict else None, spoiled_from)
        if earlier:
            retry(lambda: store.adopt_history(earlier, step))
            # So that this run, too, can be resumed from the start. One in many files may be too large.
            if FILES not in saved.header:
                self.save(step, saved.header, lambda: saved.payload)

    def _store_notes(self) -> None:
        """Those of the newest checkpoint, if this start has stored it."""
        saved = self.state
        if not (self.store and saved) or saved.step is None or saved.duration_seconds is None:
            return
        if (notes := self.check.notes_after(saved.step)) and notes != self._stored_notes:
            self.store.write_notes(saved.step, notes)
            self._stored_notes = notes

    def _store_diagnosis(self) -> None:
        if self.store and self.diagnose:
            write_diagnosis(self.store.folder, self.store.start, self.diagnose())

    def append_history(self, rows: list[HistoryRow]) -> None:
        if self.store:
            self.store.append_history(rows)
        if self._tracker:
            self._tracker.add(rows)

    def save(self, step: int, header: Json, payload: Callable[[], bytes]) -> None:
        if self._saver and step >= self.newest_step:
            self.newest_step = step
            self._saver.submit(step, self.with_verdict(header), payload)

    def with_verdict(self, header: Json) -> Json:
        verdict = self.check.verdict
        return header | {"resume": verdict and verdict.to_json()}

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
        if not (self.store and self._saver and self._notes):
            return
        self._saver.flush(RETRY_SECONDS)
        self._notes.close(RETRY_SECONDS)
        if self._diagnoses:
            self._diagnoses.close(RETRY_SECONDS)
        files = {file.name: file.read_bytes() for file in (sorted(staged.iterdir()) if staged else ())}
        self.store.publish(files.pop(MODEL_FILE, None), result, files)
        # For how the round ends, as a result may yet be judged too low.
        self._diagnoses = Flusher("diagnosis", self._store_diagnosis, DIAGNOSIS_SECONDS)

    def close(self, seconds: float) -> None:
        for flusher in filter(None, (self._notes, self._diagnoses)):
            flusher.close(seconds)
        if self._room:
            self._room.close()
        if self.store:
            self.store.close(seconds)
