"""One start's right to write in a run's folder, and the files at its top."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Self

from mnist_api.names import (
    CHECKPOINTS_FOLDER,
    LOCK_FILE,
    LOGS_FOLDER,
    MANIFEST_FILE,
    MODEL_FILE,
    RECORD_FILE,
    RESULT_FILE,
    WORK_FOLDER,
    WORK_MARKER,
)
from mnist_api.ownership import ANY_CONTENT, FileRecord
from mnist_api.result import SCRIPT_RESULT_FORMAT, Result
from mnist_store.checkpoints import CheckpointWriter
from mnist_store.container import Checkpoint
from mnist_store.folder import RETRY_SECONDS, Folder, StorageError, retry
from mnist_store.history import HistoryRow, HistoryWriter, read_history
from mnist_store.logs import LOG_NAME
from mnist_store.own_files import entries
from mnist_store.segments import Flusher
from mnist_store.starts import Start, claim, require_newest, starts_in
from mnist_store.versioned import decode_versioned

log = logging.getLogger(__name__)
_HISTORY_SECONDS = 10.0
_CHANGING = (MANIFEST_FILE, LOCK_FILE, WORK_FOLDER)


class RunStore:
    """Only rank 0's supervisor has one."""

    def __init__(self, folder: Folder, start: Start, held: contextlib.ExitStack, patience: float) -> None:
        self._digests = retry(lambda: _reopen_record(folder, start), patience)
        """Of the run's files at the folder's top, and of the code that `fetch` has put there."""
        self.folder = folder
        self.start = start
        self._held = held.pop_all()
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
            return cls(folder, start, held, patience)

    def write_manifest(self, text: str) -> None:
        """If the storage fails, training goes on and the manifest is stored with the next checkpoint."""
        self._unwritten_manifest, self._digests[MANIFEST_FILE] = text, _digest(text.encode())
        try:
            self._store_manifest()
        except StorageError as error:
            log.warning("The manifest is not stored yet: %s", error)

    def write_file(self, name: str, content: bytes) -> None:
        retry(lambda: self._write(name, content), self._patience)

    def append_history(self, rows: Iterable[HistoryRow]) -> None:
        """Returns at once. Steps must not go back, and a second row of a step replaces the first."""
        self._history.append(rows)

    def unstored_history(self) -> list[HistoryRow]:
        return self._history.waiting()

    def flush_history(self) -> None:
        self._history.flush()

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
        files = ({} if model is None else {MODEL_FILE: model}) | dict(others or {})
        ending = json.dumps(result.to_json(), indent=2).encode() + b"\n"
        retry(lambda: self._record(files | {RESULT_FILE: ending}), self._patience)
        for name, content in files.items():
            self.write_file(name, content)
        retry(self._history.flush, self._patience)
        self.write_file(RESULT_FILE, ending)

    def close(self, timeout: float | None = RETRY_SECONDS) -> bool:
        """Frees the folder. Returns whether the rest of the history was stored within `timeout`."""
        with self._held:
            return self._flusher.close(timeout)

    def _record(self, files: Mapping[str, bytes]) -> None:
        """Before they are written, so that none is ever taken for the user's."""
        self._digests |= {name: _digest(content) for name, content in files.items()}
        is_scripts = self.folder.read(WORK_MARKER) is not None
        work = dict.fromkeys(entries(self.folder, WORK_FOLDER) if is_scripts else (), ANY_CONTENT)
        self._write(RECORD_FILE, FileRecord(self._digests | work, lists_work=True).encode())

    def _store_manifest(self) -> None:
        if (text := self._unwritten_manifest) is not None:
            self._write(MANIFEST_FILE, text.encode())
            self._unwritten_manifest = None

    def _write(self, name: str, content: bytes) -> None:
        self.folder.write(name, content, guard=lambda: require_newest(self.folder, self.start))


def _reopen_record(folder: Folder, start: Start) -> dict[str, str]:
    """Takes what a new start changes out of the folder's record. Returns the rest."""
    if (stored := folder.read(RECORD_FILE)) is None:
        return {}
    recorded = FileRecord.decode(stored, folder.location).files
    files = {name: digest for name, digest in recorded.items() if name.partition("/")[0] not in _CHANGING}
    folder.write(
        RECORD_FILE, FileRecord(files, lists_work=False).encode(), guard=lambda: require_newest(folder, start)
    )
    return files


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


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
