"""The folder that a run is fetched into. It changes only once all files have come."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mnist_api import names
from mnist_api.errors import MnistError

# What is left of these would mix one run with another.
_OF_A_RUN = (
    names.RESULT_FILE,
    *names.MODEL_FILES,
    names.MANIFEST_FILE,
    names.CHECKPOINTS_FOLDER,
    names.HISTORY_FOLDER,
    names.LOGS_FOLDER,
    names.EVENTS_FOLDER,
    names.REPORT_FILE,
    names.LOCK_FILE,
    names.WORK_FOLDER,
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
    if not (target / names.MANIFEST_FILE).is_file() or not any(
        (target / name).exists() for name in (names.RESULT_FILE, names.CHECKPOINTS_FOLDER, names.WORK_FOLDER)
    ):
        raise MnistError(f"{target} holds other files than a saved run: choose a new folder with --to")
    if not overwrite:
        raise MnistError(f"{target} holds a run already: choose another --to, or pass --overwrite")


def _move(aside: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    # The result goes first and comes last: where it is, the run is whole.
    fetched = sorted((path.name for path in aside.iterdir()), key=lambda name: name == names.RESULT_FILE)
    for old in (target / name for name in (*_OF_A_RUN, *fetched)):
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
        else:
            old.unlink(missing_ok=True)
    for name in fetched:
        (aside / name).rename(target / name)
