"""Unpacks the tar from a pod, which is not trusted: only plain files, only below the folder, and whole."""

import hashlib
import json
import os
import re
import shutil
import tarfile
from pathlib import Path
from typing import IO

from mnist_api.errors import MnistError
from mnist_api.export import INVENTORY
from mnist_api.names import WORK_FOLDER
from mnist_client.messages import warn

# No part begins with a dot, which rules out `..` and the likes of `.git` at once.
_PART = r"\w[\w.+=@ -]*"
_SAFE_NAME = re.compile(rf"{_PART}(/{_PART})*")
# A script names its own files. On Windows a backslash or a colon would lead elsewhere.
_WORK_PART = r"(?!\.\.?(/|$))[^/\0" + (r"\\:" if os.name == "nt" else "") + "]+"
_WORK_NAME = re.compile(rf"{WORK_FOLDER}(/{_WORK_PART})+")
_MOST_FILES = 100_000
_INVENTORY_BYTES = 32 * 1024 * 1024
_CUT_SHORT = "the transfer was cut short or damaged: try again"


def is_safe(name: str) -> bool:
    return bool(_SAFE_NAME.fullmatch(name))


def unpack(stream: IO[bytes], folder: Path) -> None:
    """`folder` must be new and empty, so that it holds no link to follow."""
    digests: dict[str, str] = {}
    inventory = None
    try:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                content = archive.extractfile(member) if member.isreg() and not member.issparse() else None
                if content and member.name == INVENTORY:
                    inventory = json.loads(content.read(_INVENTORY_BYTES))
                elif content and _is_expected(member.name, digests):
                    digests[member.name] = _write(content, folder, member)
                else:
                    raise MnistError(
                        f"the pod sent {member.name[:200]!r}, which no run leaves: check its image"
                    )
    except (tarfile.TarError, ValueError, RecursionError):
        raise MnistError(_CUT_SHORT) from None
    if inventory != digests:
        raise MnistError(_CUT_SHORT)


def _is_expected(name: str, so_far: dict[str, str]) -> bool:
    is_new = name not in so_far and len(so_far) < _MOST_FILES
    return is_new and bool(is_safe(name) or _WORK_NAME.fullmatch(name))


def _write(content: IO[bytes], folder: Path, member: tarfile.TarInfo) -> str:
    if member.size > shutil.disk_usage(folder).free:
        raise MnistError(
            f"no room for {member.name} ({member.size:,} bytes): free some, or choose another --to"
        )
    path, mode, digest = folder / member.name, "xb", hashlib.sha256()
    # The settings of a repository name programs that git, or a shell's prompt, would run here.
    if ".git" in member.name.lower().split("/"):
        if path.name == "HEAD":
            warn(f"a git repository is left out: {member.name}")
        path, mode = Path(os.devnull), "wb"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        while piece := content.read(1 << 20):
            digest.update(piece)
            file.write(piece)
    return digest.hexdigest()
