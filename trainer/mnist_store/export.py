"""Writes a run's files to standard output as a tar, for `kubectl mnist fetch`. It only reads."""

import argparse
import hashlib
import io
import json
import re
import sys
import tarfile
from typing import IO

from mnist_api.export import INVENTORY, UID_PATTERN
from mnist_api.failure import TrainingError
from mnist_api.names import CHECKPOINTS_FOLDER, RESULT_FILE
from mnist_api.reasons import Reason
from mnist_store import open_folder, resolve


def find_folder(root: str, run: str) -> str:
    """The folder of NAMESPACE/NAME, whose uid is forgotten."""
    namespace, _, name = run.partition("/")
    pattern = re.compile(rf"{re.escape(namespace)}/{re.escape(name[:200])}-{UID_PATTERN}(?=/)")
    folders = sorted(
        {match[0] for file in open_folder(root).names(namespace) if (match := pattern.match(file))}
    )
    if not folders:
        raise _refusal(f"the storage holds no folder of {run}: check the name, and pass its --claim or --s3")
    if len(folders) > 1:
        raise _refusal(f"{len(folders)} runs were named {name}: pass --folder {' or '.join(folders)}")
    return folders[0]


def export(root: str, folder: str, stream: IO[bytes], *, everything: bool) -> None:
    parent, _, leaf = resolve(root, folder.strip("/")).rpartition("/")
    storage = open_folder(parent)
    names = [name.removeprefix(f"{leaf}/") for name in storage.names(leaf)]
    if not names:
        raise _refusal(
            f"the storage holds nothing in {folder}: the run never began, or its files were removed"
        )
    if RESULT_FILE not in names and not everything:
        raise _refusal(
            f"{folder} holds no finished model: pass --all to get its checkpoints, history and logs"
        )
    inventory = {}
    with tarfile.open(fileobj=stream, mode="w|") as archive:
        for name in names:
            if name.startswith(".") or (name.startswith(f"{CHECKPOINTS_FOLDER}/") and not everything):
                continue
            with storage.stream(f"{leaf}/{name}") as found:
                if found:  # a live run prunes its checkpoints
                    inventory[name] = _add(archive, name, *found)
        listing = json.dumps(inventory).encode()
        _add(archive, INVENTORY, len(listing), io.BytesIO(listing))


def _add(archive: tarfile.TarFile, name: str, size: int, content: IO[bytes]) -> str:
    """Returns its SHA-256."""
    digest, member = hashlib.sha256(), tarfile.TarInfo(name)

    class Hashed:
        def read(self, most: int = -1, /) -> bytes:
            digest.update(piece := content.read(most))
            return piece

    member.size = size
    archive.addfile(member, Hashed())
    return digest.hexdigest()


def _refusal(message: str) -> TrainingError:
    return TrainingError(Reason.INVALID_CONFIG, message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="the storage: a mounted path or an s3:// URL")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--folder", help="the run's folder within it")
    which.add_argument("--run", metavar="NAMESPACE/NAME", help="the run whose folder to look for")
    parser.add_argument(
        "--all", action="store_true", help="the checkpoints too, and of an unfinished run too"
    )
    flags = parser.parse_args()
    try:
        folder = flags.folder or find_folder(flags.root, flags.run)
        export(flags.root, folder, sys.stdout.buffer, everything=flags.all)
    except TrainingError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main()
