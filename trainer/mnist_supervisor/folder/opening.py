"""Opens a run: finds where it begins, which only reads, and then takes its folder over.

What is refused is refused before the first write, so the folder stays as it was.
"""

import logging
import os
import re
import shlex
from typing import NamedTuple

import mnist_store as storage
from mnist_api.documents import dump_document
from mnist_api.failure import invalid_config
from mnist_api.model import Json
from mnist_api.names import (
    API_VERSION,
    CHECKPOINTS_FOLDER,
    HISTORY_FOLDER,
    KIND,
    MANIFEST_FILE,
    RESULT_FILE,
    WORK_FOLDER,
)
from mnist_api.result import Result
from mnist_api.worker import one_line
from mnist_store import Checkpoint, Folder
from mnist_store.folder import read, refused
from mnist_store.history import HISTORY_NAME
from mnist_store.own_files import foreign_file
from mnist_store.work import read_work
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.folder.format import FolderFormat
from mnist_supervisor.folder.held import Key
from mnist_supervisor.folder.publisher import Publisher
from mnist_supervisor.folder.snapshots import payload_of

log = logging.getLogger(__name__)
_OTHER_OUTPUT = "choose another --output, or pass --overwrite to replace it"


class HeldSave(NamedTuple):
    """A snapshot of the last round, whose parts the workers hold."""

    key: Key
    about: Json
    is_stored: bool


class ResumePoint(NamedTuple):
    checkpoint: Checkpoint | None = None
    borrowed_from: str | None = None
    """The other run's folder, if the run has no checkpoint of its own and resumeFrom names one."""
    snapshot: HeldSave | None = None


class AlreadyFinishedError(Exception):
    """An earlier start got to the end, and could not say so."""

    def __init__(self, result: Result) -> None:
        self.result = result


class Opening:
    """Rank 0's supervisor calls `survey`, and then `accept`, until that succeeds."""

    def __init__(self, config: WorkerConfig, folder_format: FolderFormat, publisher: Publisher) -> None:
        self._config, self._format, self._publisher = config, folder_format, publisher
        self._point = ResumePoint()
        self._listing: list[str] = []

    def survey(self) -> ResumePoint:
        config, checkpoint, borrowed_from = self._config, None, None
        snapshots = self._publisher.snapshots
        if first := snapshots.to_go_on_from():
            self._look_at(self._publisher.folder)
            held = HeldSave(first.key, first.about, first.key == snapshots.stored)
            self._point = ResumePoint(
                Checkpoint(first.step, first.about["header"], payload_of(first)), None, held
            )
            return self._point
        if config.folder and not config.overwrite:
            checkpoint = self._own_checkpoint(self._publisher.folder)
        if checkpoint is None and config.spec.resume_from:
            borrowed_from = storage.resolve(config.storage_root, config.spec.resume_from)
            self._refuse_to_delete(borrowed_from)
            checkpoint = self._borrow_checkpoint(borrowed_from)
        saved = config.saved_step
        if saved and (checkpoint is None or (borrowed_from and checkpoint.step < saved)):
            raise refused(
                f"the run had saved step {saved}, but {config.folder} holds no usable checkpoint, as when "
                "its storage was emptied or replaced: restore the folder and name it in a new run's "
                "resumeFrom, or apply a new run to start again"
            )
        if checkpoint and self._format.version_key not in checkpoint.header:
            raise refused(
                f"the checkpoint of step {checkpoint.step} in {borrowed_from or config.folder} is not a "
                f"{self._format.section}'s: use what saved it, or start a new run in another folder"
            )
        self._point = ResumePoint(checkpoint, borrowed_from)
        return self._point

    def accept(self, spec: Json, *, source: str | None = None) -> ResumePoint | None:
        """Goes on from what `survey` found, and stores `spec`. None if the folder has changed since.

        `source` is another folder that the run starts from.
        """
        config, publisher = self._config, self._publisher
        if config.folder and publisher.store is None:
            self._refuse_to_delete(source)
            if config.mode != "pod":
                self._refuse_to_replace_foreign_files(publisher.folder)
            publisher.begin()
            # Until the fence that has just gone up, an earlier start that lives on could still write.
            if not config.overwrite and self._has_changed(publisher.folder):
                return None
        point, self._point = self._point, ResumePoint()  # a checkpoint is large
        about = point.snapshot.about if point.snapshot else None
        publisher.resume(_manifest_text(config, spec), point.checkpoint, point.borrowed_from, about)
        return point

    def _look_at(self, folder: Folder) -> None:
        """Notes its checkpoints, and raises if the run is finished."""
        config = self._config
        self._listing = _checkpoints_listing(folder)  # every start leaves a marker there first
        if result := read(storage.read_result, folder):
            if config.mode == "pod" or config.round:
                raise AlreadyFinishedError(result)
            raise invalid_config(f"{config.folder} holds a finished run: {_OTHER_OUTPUT}")

    def _own_checkpoint(self, folder: Folder) -> Checkpoint | None:
        config = self._config
        self._look_at(folder)
        manifest = read(storage.read_manifest_text, folder) if self._listing else None
        sections = re.findall(r"(?m)^  (recipe|script):", manifest or "")
        if sections and self._format.section not in sections:
            fix = "use another folder" if config.mode == "pod" else _OTHER_OUTPUT
            raise refused(f"{config.folder} holds the unfinished run of a {sections[0]}: {fix}")
        checkpoint = read(storage.newest_checkpoint, folder)
        # A pod's command cannot change. A run that has left nothing, as after a typo, is no loss.
        other = None if config.mode == "pod" else self._format.other_command(manifest)
        if other and (checkpoint is not None or read(_has_trained, folder)):
            raise invalid_config(
                f"{config.folder} holds the unfinished run of another command ({one_line(other, 300)}): run "
                "that one to resume it, or pass --overwrite to start again. To go on from what it saved, "
                "learning rate included, pass another --output and "
                f"--resume-from {shlex.quote(str(config.folder))}"
            )
        return checkpoint

    def _borrow_checkpoint(self, location: str) -> Checkpoint | None:
        folder = storage.open_folder(location)
        checkpoint = read(storage.newest_checkpoint, folder)
        if checkpoint or read(self._format.resumes_without_checkpoint, folder):
            if other := self._format.other_command(read(storage.read_manifest_text, folder)):
                log.info(
                    "resumeFrom: what `%s` saved, such as its learning rate, wins over this command",
                    one_line(other, 300),
                )
            return checkpoint
        fix = f"name the folder of a run that saved one{self._config.storage_hint}"
        fix += ", or remove resumeFrom to start from step 0"
        if self._format.fix_if_finished and read(storage.read_result, folder):
            fix = self._format.fix_if_finished
        raise refused(f"resumeFrom: {location} holds no usable checkpoint: {fix}")

    def _has_changed(self, folder: Folder) -> bool:
        changes = set(_checkpoints_listing(folder)).symmetric_difference(self._listing)
        return any(name.endswith(".ckpt") for name in changes) or bool(read(storage.read_result, folder))

    def _refuse_to_replace_foreign_files(self, folder: Folder) -> None:
        """With --overwrite too, which replaces only a run."""
        places = [MANIFEST_FILE, RESULT_FILE, *self._format.places]
        if not self._config.overwrite and WORK_FOLDER in places:
            places.remove(WORK_FOLDER)  # a script that goes on takes it as it is
        if name := read(lambda each: foreign_file(each, places), folder):
            raise invalid_config(
                f"{folder.location} holds a {name} that no run has left, or that has changed since: "
                "move it away, or choose another --output"
            )

    def _refuse_to_delete(self, source: str | None) -> None:
        if source and (own := self._config.folder) and self._config.overwrite:
            places = {os.path.realpath(storage.open_folder(each).location) for each in (source, own)}
            if len(places) == 1:
                raise invalid_config(
                    f"--overwrite would delete {source}, which this run starts from: choose another --output"
                )


def _manifest_text(config: WorkerConfig, spec: Json) -> str:
    stated = {key: value for key, value in spec.items() if value not in ({}, [])}
    metadata = {"name": config.name, "labels": config.labels} if config.labels else {"name": config.name}
    return dump_document({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": stated})


def _has_trained(folder: Folder) -> bool:
    return any(map(HISTORY_NAME.fullmatch, folder.names(HISTORY_FOLDER))) or bool(read_work(folder).entries)


def _checkpoints_listing(folder: Folder) -> list[str]:
    return read(lambda each: each.names(CHECKPOINTS_FOLDER), folder)
