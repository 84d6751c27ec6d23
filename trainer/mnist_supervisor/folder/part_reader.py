"""The files of the checkpoint that a round resumes."""

import shutil
import threading
from pathlib import Path

from mnist_store import Checkpoint, Folder, StorageError
from mnist_store.container import DamagedError
from mnist_store.folder import retry
from mnist_store.parts import FILES, read_pieces
from mnist_supervisor.scratch import Scratch


class PartReader:
    """Brings a file to this worker when a rank first asks for it, since a shard needs only some."""

    def __init__(self, folder: Folder, checkpoint: Checkpoint, scratch: Scratch, ranks: int) -> None:
        self._folder, self._checkpoint, self._scratch, self._restoring = folder, checkpoint, scratch, ranks
        self._ranks = ranks
        self._fetched: dict[str, Path] = {}
        self._lock = threading.Lock()

    def fetch(self, name: str) -> Path:
        with self._lock:
            if name not in self._fetched:
                path = self._scratch.staging_folder(self._checkpoint.header[FILES][name][0]) / "file"
                retry(lambda: self._download(name, path))
                self._fetched[name] = path
            return self._fetched[name]

    def rank_is_done(self) -> None:
        """With one loop's state."""
        with self._lock:
            self._restoring = self._restoring - 1 or self._ranks
            while self._fetched and self._restoring == self._ranks:
                shutil.rmtree(self._fetched.popitem()[1].parent)

    def _download(self, name: str, path: Path) -> None:
        try:
            with path.open("wb") as file:
                file.writelines(read_pieces(self._folder, self._checkpoint, name))
        except DamagedError as error:
            raise StorageError(f"cannot read {self._checkpoint.name} ({error}): check the storage") from None
