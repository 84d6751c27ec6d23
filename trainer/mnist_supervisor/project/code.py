"""Finds the user's code, and unpacks it without trusting it."""

import os
import shutil
from pathlib import Path

import mnist_store as storage
from mnist_api.code import ARCHIVE_BYTES, ARCHIVE_KEY
from mnist_api.code_archive import SMALLER, members
from mnist_api.failure import invalid_config
from mnist_api.names import CODE_DIR_VARIABLE, CODE_MOUNT
from mnist_store.folder import retry
from mnist_store.location import read_file
from mnist_supervisor.config import WorkerConfig


def mount() -> Path:
    return Path(os.environ.get(CODE_DIR_VARIABLE) or CODE_MOUNT)


def folder_in_place(config: WorkerConfig) -> Path | None:
    """Locally, code.path may be the project itself."""
    if config.mode == "pod" or not (config.spec.code and config.spec.code.path):
        return None
    path = Path(_location(config, config.spec.code.path))
    return path if path.is_dir() else None


def has_code_to_unpack(config: WorkerConfig) -> bool:
    code = config.spec.code
    return bool(code and (code.path or config.mode == "pod") and not folder_in_place(config))


def unpack_code(config: WorkerConfig, target: Path) -> set[str]:
    """Returns the names of its files."""
    assert config.spec.code
    target.mkdir(parents=True, exist_ok=True)
    if path := config.spec.code.path:
        return unpack(_read_archive(_location(config, path)), target)
    if not mount().is_dir():
        raise invalid_config(f"the code's ConfigMap is not mounted at {mount()}: check spec.podTemplate")
    if (archive := mount() / ARCHIVE_KEY).exists():
        return unpack(archive.read_bytes(), target)
    files = [each for each in mount().iterdir() if each.is_file()]
    for file in files:
        shutil.copyfile(file, target / file.name)
    return {file.name for file in files}


def unpack(archive: bytes, target: Path) -> set[str]:
    """All is checked before anything is written. Only files and folders are made, so no link leads out."""
    names = {str(name) for name, _, content in members(archive) if content}
    for name, mode, content in members(archive):
        path = target / name
        try:
            (path.parent if content else path).mkdir(parents=True, exist_ok=True)
            if content:
                path.unlink(missing_ok=True)
                path.touch(0o777 if mode & 0o100 else 0o666, exist_ok=False)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise invalid_config(
                f"the code archive has {name} as a file and as a folder: pack it again"
            ) from None
        except OSError as error:
            raise storage.StorageError(
                f"cannot unpack {name} into {target} ({error.strerror}): check the room and the rights there"
            ) from None
    return names


def _location(config: WorkerConfig, path: str) -> str:
    if config.mode == "pod":
        if config.storage_root is None and "://" not in path and not path.startswith("/"):
            raise invalid_config("code.path lies in the run's storage, and it has none: set spec.storage")
        return storage.resolve(config.storage_root, path)
    if "://" in path:
        return path
    places = [Path(folder, path) for folder in config.code_folders]
    return str(next((each for each in places if each.exists()), places[0]))


def _read_archive(location: str) -> bytes:
    too_large = invalid_config(f"{location} is over {ARCHIVE_BYTES >> 20} MiB: {SMALLER}")
    if "://" not in location and Path(location).is_dir():
        raise invalid_config(f"code.path: {location} is a folder: pack it as a .tar.gz")
    if "://" not in location and Path(location).is_file() and Path(location).stat().st_size > ARCHIVE_BYTES:
        raise too_large
    if (archive := retry(lambda: read_file(location))) is None:
        raise invalid_config(f"code.path: there is no {location}: correct the path, or submit the code again")
    if len(archive) > ARCHIVE_BYTES:
        raise too_large
    return archive
