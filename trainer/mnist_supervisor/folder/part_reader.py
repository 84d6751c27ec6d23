"""The files of the save that a round resumes."""

import shutil
import threading
from pathlib import Path

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_store import Folder
from mnist_store.container import DamagedError
from mnist_store.folder import retry
from mnist_store.parts import FILES, Listed, read_pieces, unreadable
from mnist_supervisor.folder.opening import ResumePoint
from mnist_supervisor.folder.snapshots import Snapshots
from mnist_supervisor.scratch import Scratch


class PartReader:
    """Brings a file to this worker when a rank first asks for it, since a shard needs only some."""

    def __init__(self, folder: Folder, point: ResumePoint, snapshots: Snapshots, scratch: Scratch) -> None:
        assert point.checkpoint
        self.folder, self.checkpoint, self._snapshot = folder, point.checkpoint, point.snapshot
        self._snapshots, self._scratch = snapshots, scratch
        by_stem = {self.checkpoint.stem: self.checkpoint.header.get(FILES, {})}
        by_stem = point.snapshot.about["elsewhere"] if point.snapshot else by_stem
        self.stored: dict[str, tuple[str, Listed]] = {
            name: (stem, listed) for stem, files in by_stem.items() for name, listed in files.items()
        }
        """The files that are in the storage, each with the stem that it lies beside."""
        self._ranks = self._restoring = len(snapshots.config.ranks)
        self._fetched: dict[str, Path] = {}
        self._lock = threading.Lock()

    def fetch(self, name: str) -> Path:
        held = self._snapshots.held.of(self._snapshot.key).values() if self._snapshot else ()
        if part := next((each for each in held if name in each.files), None):
            return part.folder / name
        with self._lock:
            if name not in self._fetched:
                self._fetched[name] = self._download(name) if name in self.stored else self._ask_worker(name)
            return self._fetched[name]

    def rank_is_done(self) -> None:
        """With one loop's state."""
        with self._lock:
            self._restoring = self._restoring - 1 or self._ranks
            while self._fetched and self._restoring == self._ranks:
                shutil.rmtree(self._fetched.popitem()[1].parent)

    def _download(self, name: str) -> Path:
        stem, (size, digests) = self.stored[name]
        path = self._scratch.staging_folder(size) / "file"

        def download() -> None:
            try:
                with path.open("wb") as file:
                    file.writelines(read_pieces(self.folder, stem, name, digests))
            except DamagedError as error:
                raise unreadable(self.folder, stem, error) from None

        retry(download)
        return path

    def _ask_worker(self, name: str) -> Path:
        assert self._snapshot
        worker = self._snapshots.config.worker_of(self._snapshot.about["holders"][name])
        try:
            return self._snapshots.transfer.fetch(
                worker, self._snapshot.key, name, self._scratch.staging_folder
            )
        except OSError as error:
            message = f"worker {worker} does not give its part of the snapshot ({error}): see its pod"
            raise TrainingError(Reason.PEER_LOST, message) from None
