"""Which files in a run's folder are the run's own. Nothing else there is ever deleted or replaced.

A run writes a record as it finishes, and so does `fetch`. A file that the record lacks must show by its name
or its content that a run wrote it, as in an unfinished run and in the folders of earlier releases.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

from mnist_api import names
from mnist_api.failure import invalid_config
from mnist_api.result import RESULT_FORMAT

HIDDEN_FOLDERS = (names.GENERATIONS_FOLDER, names.JOURNALS_FOLDER)
RUN_FOLDERS = (
    *HIDDEN_FOLDERS,
    names.WORK_FOLDER,
    names.HISTORY_FOLDER,
    names.LOGS_FOLDER,
    names.EVENTS_FOLDER,
    names.CHECKPOINTS_FOLDER,
)
RUN_FILES = (
    names.RESULT_FILE,
    names.REPORT_FILE,
    *names.MODEL_FILES,
    names.LOCK_FILE,
    names.IDENTITY_FILE,
    names.COMPILE_CACHE_FILE,
    names.MANIFEST_FILE,
    names.WORK_MARKER,
    names.RECORD_FILE,
)
LOCK_HEADER = "# format 1: what this run installed beside its image's packages\n"
ANY_CONTENT = ""
_FORMAT = 1
_START = r"\d+-\d+-[0-9a-f]{8}"
_NAMED_FOR_A_START = re.compile(
    rf"{names.CHECKPOINTS_FOLDER}/{_START}(/(started|step-\d+\.(ckpt|notes|part-[0-9a-f]+)))?"
    rf"|{re.escape(names.GENERATIONS_FOLDER)}/{_START}(/[^/]+)?"
    rf"|{names.HISTORY_FOLDER}/{_START}(\.\d+\.jsonl|{re.escape(names.DIAGNOSIS_SUFFIX)})"
    rf"|{names.EVENTS_FOLDER}/events\.out\.tfevents\.{_START}\.\d+"
    rf"|{names.LOGS_FOLDER}/worker-\d+/\d+-\d{{8}}T\d{{12}}Z-[0-9a-f]{{4}}\.\d+\.log"
)
_HIDDEN = (
    names.JOURNALS_FOLDER,
    names.IDENTITY_FILE,
    names.COMPILE_CACHE_FILE,
    names.WORK_MARKER,
    names.RECORD_FILE,
)
# What Python and the Finder leave wherever they have looked.
_CACHE = re.compile(r".*/(__pycache__(/[^/]+\.pyc)?|\.DS_Store)")
_REPORT_MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">\n<title>"""

Open = Callable[[str], AbstractContextManager[IO[bytes] | None]]
"""Opens a file of the folder by its name. It gives None if there is no plain file."""


class FileRecord(NamedTuple):
    files: dict[str, str]
    """The SHA-256 of each, or ANY_CONTENT."""
    lists_work: bool
    """Otherwise a script may still write in work/, and all that is there counts as the script's."""

    @classmethod
    def decode(cls, content: bytes, location: str) -> Self:
        where = f"{location}/{names.RECORD_FILE}"
        try:
            if (fields := json.loads(content))["formatVersion"] > _FORMAT:
                raise invalid_config(f"{where} has a newer format: use the release that wrote it")
            return cls(dict(fields["files"]), bool(fields["listsWork"]))
        except (ValueError, KeyError, TypeError):
            raise invalid_config(f"{where} is damaged: remove it") from None

    def encode(self) -> bytes:
        fields = {"formatVersion": _FORMAT, "listsWork": self.lists_work, "files": self.files}
        return json.dumps(fields).encode()


class Ownership:
    """Of a folder as it is now, so ask about every file before deleting one."""

    def __init__(self, location: str, open_file: Open, checkpoints: Iterable[str]) -> None:
        """`checkpoints` are the names in that subfolder."""
        self._open = open_file
        stored = self._read(names.RECORD_FILE)
        self.record = None if stored is None else FileRecord.decode(stored, location)
        self._has_started = any(map(_NAMED_FOR_A_START.fullmatch, checkpoints))
        self._result_format = _result_format(self._read(names.RESULT_FILE))
        self._has_all_work = not (self.record and self.record.lists_work) and self._is_work_a_scripts()

    @property
    def holds_a_run(self) -> bool:
        return bool(self.record or self._has_started or self._result_format)

    def owns(self, name: str, *, edited: bool = False) -> bool:
        """A file that has changed since it was recorded is the user's, unless `edited`."""
        if self.record and (digest := self.record.files.get(name)) is not None:
            return edited or digest == ANY_CONTENT or digest == self.digest(name)
        if name.startswith(f"{names.WORK_FOLDER}/"):
            return self._has_all_work or bool(self.record and _CACHE.fullmatch(name))
        if name in names.MODEL_FILES:
            return self.record is None and self._result_format == RESULT_FORMAT
        match name:
            case names.RESULT_FILE:
                return self._result_format is not None
            case names.MANIFEST_FILE:
                return self._has_started or self._result_format is not None
            case names.LOCK_FILE:
                return (self._read(name) or b"").startswith(LOCK_HEADER.encode())
            case names.REPORT_FILE:
                return is_report(self._read(name) or b"")
        return name.partition("/")[0] in _HIDDEN or bool(_NAMED_FOR_A_START.fullmatch(name))

    def digest(self, name: str) -> str | None:
        with self._open(name) as file:
            return None if file is None else digest_of(file)

    def _is_work_a_scripts(self) -> bool:
        if self._read(names.WORK_MARKER) is not None:
            return True
        # The marker comes once the code is unpacked, which a start may not have lived to see.
        is_script = re.search(rb"(?m)^  script:", self._read(names.MANIFEST_FILE) or b"")
        return bool(is_script) and self._has_started and self._result_format is None

    def _read(self, name: str) -> bytes | None:
        with self._open(name) as file:
            return None if file is None else file.read()


def _result_format(content: bytes | None) -> int | None:
    with suppress(ValueError, KeyError, TypeError):
        if {"worldSize", "resumedFromStep"} <= set(fields := json.loads(content or b"")):
            return int(fields["formatVersion"])
    return None


def is_report(content: bytes) -> bool:
    """Whether `mnist-train report` wrote it."""
    return _REPORT_MARK in content[:1024].replace(b"\r\n", b"\n")


def digest_of(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while piece := file.read(1 << 20):
        digest.update(piece)
    return digest.hexdigest()


def walk(root: Path, subfolder: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """All below `subfolder`, named from `root`, each folder before its content. It follows no link."""
    waiting = [subfolder]
    while waiting:
        parent, entries = waiting.pop(), []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(root / parent) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            yield (name := f"{parent}/{entry.name}" if parent else entry.name), entry
            if entry.is_dir(follow_symlinks=False):
                waiting.append(name)
