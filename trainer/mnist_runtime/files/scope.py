"""Which files of a rank's process are protected, and the save of several files that a thread is in."""

import contextlib
import errno
import functools
import json
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mnist_runtime.files import open_hook
from mnist_runtime.files.journal import Journal, is_log


class Scope(threading.local):
    def __init__(self, journal: str, work: str, project: str | None, syncs: bool) -> None:
        """`project` is a laptop's working folder, in which scripts save too.

        `syncs` says that the files outlast the machine which writes them.
        """
        self.journal, self.syncs = Journal(Path(journal), Path(work)), syncs
        self._project, self._has_saved = project, False
        self.group = 0
        self.names_in_group: set[str] = set()

    def name_of(self, path: Path | None, *, is_text: bool = False) -> str | None:
        """What the journal calls this resolved path, if it is protected."""
        if path and path.is_relative_to(self.journal.work):
            return str(path.relative_to(self.journal.work))
        if path and self._project and path.is_relative_to(self._project) and (self.group or not is_text):
            is_hidden = any(part.startswith(".") for part in path.relative_to(self._project).parts)
            return None if is_hidden or not self.journal.folder.exists() else str(path)
        return None

    def begin(self, name: str, *, is_text: bool = False) -> bool:
        """As `Journal.begin`."""
        self.note_save(name)
        if self.group:
            self.names_in_group.add(name)
        with self.fenced():
            return self.journal.begin(name, is_text=is_text, group=self.group)

    def note_save(self, name: str) -> None:
        if not (self._has_saved or is_log(name)):
            with self.fenced():
                self.journal.note_save()
            self._has_saved = True

    @contextlib.contextmanager
    def fenced(self) -> Iterator[None]:
        """A newer start takes the journal away, which stops a rank that lives on on a lost node."""
        try:
            yield
        except (OSError, RuntimeError):  # the second is torch's word for a failed write
            if self.journal.folder.exists():
                raise
            message = "this start of the run is over, so it may not write here any more"
            raise OSError(errno.ESTALE, message, str(self.journal.work)) from None


@functools.cache
def scope() -> Scope:
    return Scope(**json.loads(open_hook.SETTINGS))


def writable_file(file: Any) -> Path | None:
    """Where a write to this path goes, if that is a plain file or a new one.

    For anything else the script's own call knows best, if only what to raise.
    """
    try:
        given = Path(os.fsdecode(file)).absolute()
        if given.parts[1:2] in (("dev",), ("proc",)) and given.parts[2:3] != ("shm",):
            return None  # such as /dev/stdout, which may lead to a file
        if not os.access((path := given.resolve()).parent, os.W_OK) or not path.parent.is_dir():
            return None
        with contextlib.suppress(FileNotFoundError):
            return path if stat.S_ISREG(path.stat().st_mode) and os.access(path, os.W_OK) else None
    except (OSError, TypeError, ValueError, RuntimeError):
        return None
    return path


def sync(path: Path) -> None:
    """Before the old file goes, or a power loss might leave neither."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot
                raise
        finally:
            os.close(descriptor)
