"""Keeps what torch.compile has built in the run's folder, so that new pods need not build it again."""

import contextlib
import getpass
import io
import logging
import os
import tarfile
import tempfile
from pathlib import Path

from mnist_api.failure import TrainingError
from mnist_api.names import COMPILE_CACHE_FILE
from mnist_store import Folder, StorageError, open_folder
from mnist_supervisor.project.code import unpack

log = logging.getLogger(__name__)
_MOST_BYTES = 256 << 20
_LEFT_OUT = ("precompiled_headers", "locks")  # the first are large, and needed only to compile more


def _folder() -> Path:
    """torch's own choice."""
    usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or usual)


def restore(location: str | None) -> None:
    """It is only a cache, so nothing here fails a run."""
    with contextlib.suppress(TrainingError, OSError, KeyError):
        if location and (packed := open_folder(location).read(COMPILE_CACHE_FILE)):
            unpack(packed, _folder())
            log.info("using what an earlier start has compiled")


def store(run: Folder) -> None:
    with contextlib.suppress(StorageError, OSError, KeyError):
        names = [each.relative_to(_folder()) for each in _folder().rglob("*") if each.is_file()]
        names = [each for each in names if each.parts[0] not in _LEFT_OUT]
        if sum((_folder() / each).stat().st_size for each in names) <= _MOST_BYTES:
            with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
                for name in names:
                    archive.add(_folder() / name, str(name))
            run.write(COMPILE_CACHE_FILE, packed.getvalue())
