"""A copy of the user's folder for one trial, so that what the script writes leaves the folder as it was."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from mnist_api.failure import invalid_config
from mnist_api.names import CHECKPOINTS_FOLDER, MANIFEST_FILE

_MOST_BYTES, _MOST_FILES = 10 << 30, 200_000
_SKIPPED = ("__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache")


class ProjectCopy:
    def __init__(self, project: Path, scratch: Path) -> None:
        self._project, self._scratch = project.resolve(), scratch.resolve()
        self.path = self._scratch / "copy" / (self._project.name or "project")
        self._entries: list[Path] = []
        size, most = 0, min(_MOST_BYTES, shutil.disk_usage(scratch).free // 2)
        for entry in self._list(self._project):
            self._entries.append(entry)
            size += entry.lstat().st_size
            if size > most or len(self._entries) > _MOST_FILES:
                raise invalid_config(
                    f"verify copies {self._project}, which has more than {most / (1 << 30):.3g} GiB or "
                    f"{_MOST_FILES:,} files: run it in the project's own folder, and keep large data "
                    "elsewhere, with a link to it"
                )

    def make(self) -> None:
        """Anew, and always at the same path, as a script's data may hold its paths."""
        shutil.rmtree(self.path.parent, ignore_errors=True)
        self.path.mkdir(parents=True)
        for entry in self._entries:
            target = self.path / entry.relative_to(self._project)
            try:
                if entry.is_symlink():
                    target.symlink_to(self._moved(entry.resolve()))
                elif _is_environment(entry):
                    target.symlink_to(entry)
                elif entry.is_dir():
                    target.mkdir()
                elif entry.is_file():
                    shutil.copy2(entry, target)
            except OSError as error:
                raise invalid_config(f"verify cannot copy {entry} ({error.strerror}): move it away") from None

    def redirected(self, word: str) -> str:
        """A word of the command, with a path into the project turned into one into the copy."""
        flag, equals, value = ("", "", word) if word.startswith("/") else word.partition("=")
        if not value.startswith("/") or "\0" in value:
            return word
        # Its last part is not resolved, as an environment's Python is a link out of it.
        path = Path(os.path.realpath(Path(value).parent), Path(value).name)
        return f"{flag}{equals}{self._moved(path)}" if path.is_relative_to(self._project) else word

    def _moved(self, path: Path) -> Path:
        return self.path / path.relative_to(self._project) if path.is_relative_to(self._project) else path

    def _list(self, folder: Path) -> Iterator[Path]:
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            raise invalid_config(f"verify cannot copy {folder} ({error.strerror}): move it away") from None
        for entry in entries:
            is_folder = entry.is_dir() and not entry.is_symlink()
            if entry.name in _SKIPPED or entry == self._scratch or (is_folder and _is_run(entry)):
                continue
            yield entry
            if is_folder and not _is_environment(entry):
                yield from self._list(entry)


def _is_environment(folder: Path) -> bool:
    """It is only read, and may be large."""
    marks = (folder / "pyvenv.cfg", folder / "conda-meta")
    return folder.name == ".git" or any(map(os.path.lexists, marks))


def _is_run(folder: Path) -> bool:
    marks = (folder / MANIFEST_FILE, folder / CHECKPOINTS_FOLDER)
    return folder.parent.name == "runs" and all(map(os.path.lexists, marks))
