"""What the server of a claim costs a save, with both ends on this machine and the claim on its disk."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.table import Row
from mnist_store import Folder, open_folder
from mnist_store.served import ServedFolder
from tests.claim_server import FOLDER, ClaimServer

TITLE = "A served claim"
_BYTES, _REPEATS = 2**30, 5
_PART_BYTES = 64 << 20


def rows() -> Iterator[Row]:
    content = os.urandom(_PART_BYTES) * (_BYTES // _PART_BYTES)
    shapes = {
        "in a script's parts": [content[at : at + _PART_BYTES] for at in range(0, _BYTES, _PART_BYTES)],
        "as a recipe's one file": [content],
    }
    with tempfile.TemporaryDirectory(dir=".") as claim:  # /tmp may be in memory
        server, path = ClaimServer(Path(claim)), Path(claim, FOLDER)
        folders = open_folder(str(path)), ServedFolder(f"127.0.0.1:{server.port}", server.token, FOLDER)
        try:
            for shape, files in shapes.items():
                pairs = [[_seconds(each, files, path) for each in folders] for _ in range(_REPEATS)]
                direct, served = map(median, zip(*pairs, strict=True))
                yield Row.of_repeats(
                    (second / first for first, second in pairs),
                    what=f"Saving 1 GiB {shape}, against writing it to the claim",
                    at_most=1.5,
                    detail=f"{served:.2f} s against {direct:.2f} s",
                )
        finally:
            server.stop()


def _seconds(folder: Folder, files: list[bytes], path: Path) -> float:
    """Until all is synced, behind a guard as a checkpoint is."""
    began = time.perf_counter()
    for number, content in enumerate(files):
        folder.write(f"checkpoints/{number}", content, guard=lambda: None)
    seconds = time.perf_counter() - began
    shutil.rmtree(path)
    os.sync()
    return seconds
