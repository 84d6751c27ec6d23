"""One start's right to write in a run's folder, and the files at its top."""

import contextlib
import json
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Self

from mnist_api.names import (
    CHECKPOINTS_FOLDER,
    COMPILE_CACHE_FILE,
    EVENTS_FOLDER,
    HISTORY_FOLDER,
    IDENTITY_FILE,
    LOCK_FILE,
    LOGS_FOLDER,
    MANIFEST_FILE,
    MODEL_FILE,
    MODEL_FILES,
    REPORT_FILE,
    RESULT_FILE,
    WORK_FOLDER,
)
from mnist_api.result import SCRIPT_RESULT_FORMAT, Result
from mnist_store.checkpoints import CHECKPOINT_NAME, CheckpointWriter
from mnist_store.container import Checkpoint
from mnist_store.folder import RETRY_SECONDS, Folder, StorageError, retry
from mnist_store.history import HISTORY_NAME, HistoryRow, HistoryWriter, read_history
from mnist_store.logs import LOG_NAME
from mnist_store.parts import PART_NAME
from mnist_store.segments import Flusher
from mnist_store.starts import Start, claim, require_newest, starts_in
from mnist_store.tensorboard import EVENTS_NAME
from mnist_store.versioned import decode_versioned

log = logging.getLogger(__name__)
_HISTORY_SECONDS = 10.0
_TOP_FILES = (RESULT_FILE, REPORT_FILE, *MODEL_FILES, MANIFEST_FILE, IDENTITY_FILE, COMPILE_CACHE_FILE)
LOCK_HEADER = "# format 1: what this run installed beside its image's packages\n"
WORK_MARKER = ".work-filled"
"""Says that work/ is a script's, and has its code."""


class RunStore:
    """Only rank 0's supervisor has one."""

    def __init__(self, folder: Folder, start: Start, held: contextlib.ExitStack, patience: float) -> None:
        self.folder = folder
        self.start = start
        self._held = held
        self._patience = patience
        self._checkpoints = CheckpointWriter(folder, start)
        self._history = HistoryWriter(folder, start)
        self._flusher = Flusher("history", self._history.flush, _HISTORY_SECONDS)
        self._unwritten_manifest: str | None = None

    @classmethod
    def begin(cls, folder: Folder, attempt: int | None, *, patience: float = RETRY_SECONDS) -> Self:
        """Supersedes all earlier starts, or raises SupersededError if a later attempt has begun.

        A local run has no attempt. It locks the folder until `close` or its death, because a second run
        there is a mistake and not a successor. `patience` is how long this and `publish` try again.
        """
        with contextlib.ExitStack() as held:
            if attempt is None:
                held.enter_context(folder.lock())
            start = retry(lambda: claim(folder, attempt), patience)
            return cls(folder, start, held.pop_all(), patience)

    def write_manifest(self, text: str) -> None:
        """If the storage fails, training goes on and the manifest is stored with the next checkpoint."""
        self._unwritten_manifest = text
        try:
            self._store_manifest()
        except StorageError as error:
            log.warning("The manifest is not stored yet: %s", error)

    def write_file(self, name: str, content: bytes) -> None:
        retry(lambda: self._write(name, content), self._patience)

    def append_history(self, rows: Iterable[HistoryRow]) -> None:
        """Returns at once. Steps must not go back, and a second row of a step replaces the first."""
        self._history.append(rows)

    def adopt_history(self, earlier: Folder, up_to_step: int) -> None:
        """Takes over the curves of the run that this one resumes. Call it before `append_history`."""
        self._history.append(row for row in read_history(earlier) if row.step <= up_to_step)

    def save(self, checkpoint: Checkpoint) -> None:
        """Blocks; training uses a BackgroundSaver."""
        self._store_manifest()
        # First, or a run resumed from this checkpoint would have a hole in its curves.
        self._history.flush()
        self._checkpoints.write(checkpoint)

    def write_notes(self, step: int, content: bytes) -> None:
        """Of the steps after this start's checkpoint of `step`."""
        self.folder.write(f"{self.start.stem(step)}.notes", content)

    def prune(self, keep: int) -> None:
        self._checkpoints.prune(keep)

    def publish(self, model: bytes | None, result: Result, others: Mapping[str, bytes] | None = None) -> None:
        """result.json comes last: where it is, the run is finished and all else is there."""
        retry(self._store_manifest, self._patience)
        for name, content in {MODEL_FILE: model, **(others or {})}.items():
            if content is not None:
                self.write_file(name, content)
        retry(self._history.flush, self._patience)
        self.write_file(RESULT_FILE, json.dumps(result.to_json(), indent=2).encode() + b"\n")

    def close(self, timeout: float | None = RETRY_SECONDS) -> bool:
        """Frees the folder. Returns whether the rest of the history was stored within `timeout`."""
        with self._held:
            return self._flusher.close(timeout)

    def _store_manifest(self) -> None:
        if (text := self._unwritten_manifest) is not None:
            self._write(MANIFEST_FILE, text.encode())
            self._unwritten_manifest = None

    def _write(self, name: str, content: bytes) -> None:
        self.folder.write(name, content, guard=lambda: require_newest(self.folder, self.start))


def read_notes(folder: Folder, checkpoint: Checkpoint) -> bytes | None:
    return folder.read(f"{checkpoint.stem}.notes")


def read_result(folder: Folder) -> Result | None:
    """None unless the run is finished."""
    if (content := folder.read(RESULT_FILE)) is None:
        return None
    return decode_versioned(
        Result,
        content,
        where=f"{folder.location}/{RESULT_FILE}",
        newest=SCRIPT_RESULT_FORMAT,
        if_damaged="is damaged, or not a run's result: remove it, or use another folder",
    )


def read_model(folder: Folder) -> bytes | None:
    return folder.read(MODEL_FILE)


def read_manifest_text(folder: Folder) -> str | None:
    content = folder.read(MANIFEST_FILE)
    return None if content is None else content.decode(json.detect_encoding(content), errors="replace")


def has_work_of_a_run(folder: Folder) -> bool:
    """Whether work/ is a script's and not the user's own. A fetched run has no marker."""
    if folder.read(WORK_MARKER) is not None:
        return True
    if not re.search(r"(?m)^  script:", read_manifest_text(folder) or ""):
        return False
    # A manifest alone may be one that the user wrote.
    starts, logs = starts_in(folder.names(CHECKPOINTS_FOLDER)), folder.names(LOGS_FOLDER)
    return bool(starts or any(map(LOG_NAME.fullmatch, logs)) or folder.read(RESULT_FILE))


def clear_folder(folder: Folder) -> None:
    """Removes what runs have left, for --overwrite, and nothing else. Call it before `RunStore.begin`."""
    with folder.lock():
        has_work = has_work_of_a_run(folder)
        # The result first and the checkpoints oldest first: cut short, this leaves an unfinished run.
        for name in _TOP_FILES:
            folder.delete(name)
        if has_work:
            for name in (*folder.names(WORK_FOLDER), WORK_MARKER):
                folder.delete(name)
        if (folder.read(LOCK_FILE) or b"").startswith(LOCK_HEADER.encode()):
            folder.delete(LOCK_FILE)
        folder.cancel_writes()
        starts = starts_in(folder.names(CHECKPOINTS_FOLDER))
        ours = {
            CHECKPOINTS_FOLDER: re.compile(f"{CHECKPOINT_NAME.pattern}|{PART_NAME.pattern}"),
            HISTORY_FOLDER: HISTORY_NAME,
            LOGS_FOLDER: LOG_NAME,
            EVENTS_FOLDER: EVENTS_NAME,
        }
        for subfolder, pattern in ours.items():
            for name in filter(pattern.fullmatch, folder.names(subfolder)):
                folder.delete(name)
        for start in starts:
            folder.cancel_writes(start.subfolder)
            folder.delete(start.marker)
