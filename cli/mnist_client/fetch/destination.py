"""The folder that a run is fetched into. It changes only once all files have come."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mnist_api.errors import MnistError
from mnist_api.names import (
    CHECKPOINTS_FOLDER,
    EVENTS_FOLDER,
    HISTORY_FOLDER,
    LOCK_FILE,
    LOGS_FOLDER,
    MANIFEST_FILE,
    MODEL_FILES,
    REPORT_FILE,
    RESULT_FILE,
    WORK_FOLDER,
)

# What is left of these would mix one run with another.
_OF_A_RUN = (
    RESULT_FILE,
    *MODEL_FILES,
    MANIFEST_FILE,
    CHECKPOINTS_FOLDER,
    HISTORY_FOLDER,
    LOGS_FOLDER,
    EVENTS_FOLDER,
    REPORT_FILE,
    LOCK_FILE,
    WORK_FOLDER,
)


@contextmanager
def staged(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, whose files are moved to `target` if the block ends well."""
    try:
        _require_room(target, overwrite=overwrite)
        beside = next(folder for folder in (target, *target.absolute().parents) if folder.is_dir())
        with tempfile.TemporaryDirectory(dir=beside, prefix=".fetch-") as aside:
            yield Path(aside)
            _move(Path(aside), target)
    except OSError as error:
        raise MnistError(f"cannot write to {target} ({error.strerror}): choose another --to") from None


def _require_room(target: Path, *, overwrite: bool) -> None:
    if not target.exists() or not any(target.iterdir()):
        return
    if not (target / MANIFEST_FILE).is_file() or not any(
        (target / name).exists() for name in (RESULT_FILE, CHECKPOINTS_FOLDER, WORK_FOLDER)
    ):
        raise MnistError(f"{target} holds other files than a saved run: choose a new folder with --to")
    if not overwrite:
        raise MnistError(f"{target} holds a run already: choose another --to, or pass --overwrite")


def _move(aside: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    # The result goes first and comes last: where it is, the run is whole.
    names = sorted((path.name for path in aside.iterdir()), key=lambda name: name == RESULT_FILE)
    for old in (target / name for name in (*_OF_A_RUN, *names)):
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
        else:
            old.unlink(missing_ok=True)
    for name in names:
        (aside / name).rename(target / name)
