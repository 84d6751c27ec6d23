"""Takes a data set from standard input into the storage, for `kubectl mnist submit`.

A file appears only whole and checked, so an upload that was cut short goes on with those that are missing.
"""

import argparse
import collections
import functools
import hashlib
import json
import sys
import tarfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import IO

from mnist_api.export import CHECKSUM_HEADER, UPLOADS_FOLDER
from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_store import open_folder
from mnist_store.folder import retry

_WRITERS = 16  # a write mostly waits, for a disk or for a server
_SMALL_BYTES, _PIECE_BYTES = 8 << 20, 64 << 20
_PATIENCE_SECONDS = 20


def stored_names(root: str, digest: str) -> list[str]:
    folder = f"{UPLOADS_FOLDER}/{digest}"
    return [name.removeprefix(f"{folder}/") for name in open_folder(root).names(folder)]


def put(root: str, digest: str, stream: IO[bytes]) -> None:
    folder, writes = open_folder(root), collections.deque[Future[None]]()
    try:
        with ThreadPoolExecutor(_WRITERS) as pool, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                if path.is_absolute() or ".." in path.parts or not member.isreg():
                    raise _failed(f"{member.name!r} is no plain file within the data: leave it out")
                content = archive.extractfile(member)
                assert content
                name, pieces = f"{UPLOADS_FOLDER}/{digest}/{path}", _checked(member, content)
                if member.size > _SMALL_BYTES:
                    folder.write_pieces(name, pieces, guard=lambda: None)
                    continue
                write = functools.partial(folder.write, name, b"".join(pieces))
                writes.append(pool.submit(retry, write, _PATIENCE_SECONDS))
                if len(writes) > 2 * _WRITERS:
                    writes.popleft().result()
            for each in writes:
                each.result()
    except tarfile.TarError as error:
        raise _failed(f"the data was cut short on its way ({error}): submit again to send the rest") from None


def _checked(member: tarfile.TarInfo, content: IO[bytes]) -> Iterator[bytes]:
    digest = hashlib.sha256()
    while piece := content.read(_PIECE_BYTES):
        digest.update(piece)
        yield piece
    if digest.hexdigest() != member.pax_headers.get(CHECKSUM_HEADER):
        raise _failed(f"{member.name} changed while it was sent: submit again")


def _failed(message: str) -> TrainingError:
    return TrainingError(Reason.STORAGE_FAILED, message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="the storage: a mounted path or an s3:// URL")
    parser.add_argument("verb", choices=("list", "put"), help="print the files that it has, or add a tar's")
    parser.add_argument("digest", help="of the whole data set")
    flags = parser.parse_args()
    try:
        if flags.verb == "put":
            put(flags.root, flags.digest, sys.stdin.buffer)
        else:
            json.dump(stored_names(flags.root, flags.digest), sys.stdout)
    except TrainingError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main()
