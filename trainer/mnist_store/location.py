"""From a path or an s3:// URL to a folder."""

import os
import re
from pathlib import Path

from mnist_api.failure import invalid_config
from mnist_api.names import SERVER_TOKEN_VARIABLE, SERVER_VARIABLE
from mnist_api.pod import STORAGE_MOUNT
from mnist_store.folder import Folder
from mnist_store.served import ServedFolder
from mnist_store.volume import VolumeFolder

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# Not urlsplit, for which `?` and `#` would end a key.
_S3_URL = re.compile(r"s3://([A-Za-z0-9._-]+)(?:/(.*))?")


def is_served(location: str) -> bool:
    """In the pod of a worker whose claim is served, the paths that it would be mounted at lead there."""
    return SERVER_VARIABLE in os.environ and Path(location).is_relative_to(STORAGE_MOUNT)


def open_folder(location: str) -> Folder:
    """Touches nothing: the folder need not exist."""
    if is_served(location):
        folder = "/".join(Path(location).relative_to(STORAGE_MOUNT).parts)
        return ServedFolder(os.environ[SERVER_VARIABLE], os.environ.get(SERVER_TOKEN_VARIABLE, ""), folder)
    if not _URL.match(location):
        return VolumeFolder(Path(location).absolute())
    if not (url := _S3_URL.fullmatch(location)):
        raise invalid_config(f"{location} is not a usable location: give a path or s3://bucket/prefix")
    from mnist_store.s3 import S3Folder  # boto3 is slow to import

    return S3Folder(url[1], "/".join(part for part in (url[2] or "").split("/") if part))


def read_file(location: str) -> bytes | None:
    folder, _, name = location.rpartition("/")
    return open_folder(folder or "/").read(name)


def resolve(root: str | None, relative_or_url: str) -> str:
    """The location of a folder in the storage at `root`. A URL or an absolute path stands for itself."""
    if root is None or _URL.match(relative_or_url) or relative_or_url.startswith("/"):
        return relative_or_url
    parts = [part for part in relative_or_url.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise invalid_config(
            f"{relative_or_url} leads out of the storage: give a run's status.storage.folder or an s3:// URL"
        )
    return "/".join([root.rstrip("/"), *parts])
