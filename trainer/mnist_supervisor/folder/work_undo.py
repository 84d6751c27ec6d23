"""Undoes the writes that a kill has cut off, by the journals of mnist_runtime/files."""

import contextlib
import logging
from pathlib import Path

from mnist_api.names import JOURNALS_FOLDER, WORK_FOLDER
from mnist_runtime.files.journal import Journal
from mnist_store.folder import Folder
from mnist_store.volume import VolumeFolder
from mnist_store.work import SERVED_MARKER, StoredWork, read_work
from mnist_store.work_files import Found, explained, find, parents_of, scan

log = logging.getLogger(__name__)
_TAKEN = ".taken"
_NAMES_IN_LOG = 5


def journal_of(work: Path, start: str) -> Journal:
    return Journal(work.parent.resolve() / JOURNALS_FOLDER / start, work.resolve())


def journals_beside(work: Path) -> list[Journal]:
    return [journal_of(work, each.name) for each in sorted((work.parent / JOURNALS_FOLDER).glob("*"))]


def close_journal(journal: Journal, *, undo: bool, group: int = 0) -> None:
    """Takes it away first, so that a rank which lives on can save no more.

    `group` is the last save of all ranks that another worker knows to be whole.
    """
    with explained("restore", journal.work):
        taken = Journal(journal.folder.with_suffix(_TAKEN), journal.work)
        with contextlib.suppress(FileNotFoundError):
            journal.folder.rename(taken.folder)
        undone = taken.undo(max(group, taken.last_whole_group())) if undo else []
        taken.remove()
        with contextlib.suppress(OSError):
            taken.folder.parent.rmdir()
    if names := sorted(str(Path(WORK_FOLDER, each.name)) for each in undone):
        more = f" and {len(names) - _NAMES_IN_LOG} more" if len(names) > _NAMES_IN_LOG else ""
        log.warning("a save was cut off, and is undone: %s%s", ", ".join(names[:_NAMES_IN_LOG]), more)


def without_unfinished(found: dict[str, Found], journal: Journal, group: int) -> dict[str, Found]:
    """The folder as `close_journal` would leave it."""
    new_folders = set()
    for name, old in journal.unfinished(group):
        if name.startswith("/"):
            continue
        if old and (kept := find(str(old), journal.work)):
            found[name] = kept
        elif name in found and found[name].entry.kind == "folder":
            new_folders.add(name)
        else:
            found.pop(name, None)
    if new_folders:
        in_use = {parent for name in found.keys() - new_folders for parent in parents_of(name)}
        for name in new_folders - in_use:
            del found[name]
    return found


def whole_work(run: Folder) -> StoredWork:
    """A run's work/, without the saves that were cut off as its last pods ended."""
    if not isinstance(run, VolumeFolder) or (run.path / SERVED_MARKER).exists():
        return read_work(run)
    found = scan(run.path / WORK_FOLDER)
    for journal in journals_beside(run.path / WORK_FOLDER):
        without_unfinished(found, journal, journal.last_whole_group())
    return StoredWork.on_volume(run, found)
