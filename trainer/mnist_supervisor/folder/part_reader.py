"""The files of the checkpoint that a round resumes."""

import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from mnist_store import Checkpoint, Folder, StorageError
from mnist_store.container import DamagedError
from mnist_store.folder import retry
from mnist_store.parts import FILES, read_pieces
from mnist_supervisor.scratch import Scratch


class PartReader:
    """Brings a file to this worker when a rank first asks for it, since a shard needs only some."""

    def __init__(self, folder: Folder, checkpoint: Checkpoint, scratch: Scratch, ranks: int) -> None:
        self.folder, self.checkpoint, self._scratch = folder, checkpoint, scratch
        self._ranks = self._restoring = ranks
        self._fetched: dict[str, Path] = {}
        self._lock = threading.Lock()

    def fetch(self, name: str) -> Path:
        with self._lock:
            if name not in self._fetched:
                path = self._scratch.staging_folder(self.checkpoint.header[FILES][name][0]) / "file"
                retry(lambda: self._download(name, path))
                self._fetched[name] = path
            return self._fetched[name]

    def rank_is_done(self) -> None:
        """With one loop's state."""
        with self._lock:
            self._restoring = self._restoring - 1 or self._ranks
            while self._fetched and self._restoring == self._ranks:
                shutil.rmtree(self._fetched.popitem()[1].parent)

    def pieces(self, name: str) -> Iterator[bytes]:
        try:
            yield from read_pieces(self.folder, self.checkpoint, name)
        except DamagedError as error:
            where = f"{self.folder.location}/{self.checkpoint.name}"
            raise StorageError(f"cannot read {where} ({error}): check the storage, or restore it") from None

    def _download(self, name: str, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.pieces(name))
