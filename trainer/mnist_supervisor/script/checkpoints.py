"""A script's checkpoints: each worker stores its own ranks' files, and worker 0 publishes the whole."""

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mnist_api.model import Json
from mnist_api.worker import one_line
from mnist_store import Checkpoint, Folder, StorageError
from mnist_store.container import DamagedError
from mnist_store.folder import retry
from mnist_store.parts import FILES, read_pieces, write_parts
from mnist_store.starts import Start
from mnist_supervisor.resume import PATIENCE_SECONDS
from mnist_supervisor.scratch import Scratch


class PartWriter:
    """In order and in the background. It tells worker 0 of each rank's part, stored or not."""

    def __init__(self, folder: Folder, start: Start, post: Callable[[Json], None]) -> None:
        self._folder, self._start, self._post = folder, start, post
        self._thread = ThreadPoolExecutor(1, "parts")

    def submit(self, rank: int, staged: Json) -> None:
        self._thread.submit(self._write, rank, staged)

    def then(self, action: Callable[[], object]) -> None:
        """Once all that was submitted is stored."""
        self._thread.submit(action)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _write(self, rank: int, staged: Json) -> None:
        part = {
            "kind": "part",
            "rank": rank,
            **{key: staged[key] for key in ("serial", "step", "error")},
        }
        try:
            if not part["error"]:
                part[FILES] = write_parts(self._folder, self._start, part["step"], Path(staged["path"]))
        except Exception as error:  # a failed save never ends training
            part["error"] = str(error) if isinstance(error, StorageError) else one_line(repr(error))
        shutil.rmtree(staged["path"], ignore_errors=True)
        self._post(part | ({"header": staged["header"]} if rank == 0 else {}))


class PartCollector:
    """Worker 0's."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._saves: dict[int, dict[int, Json]] = {}

    def add(self, part: Json) -> Json | None:
        """With a save's last part, its header, or its `error`."""
        parts = self._saves.setdefault(part["serial"], {})
        parts[part["rank"]] = part
        if len(parts) < self._world_size:
            return None
        del self._saves[part["serial"]]
        if errors := [each["error"] for each in parts.values() if each["error"]]:
            return {"error": errors[0]}
        files = {name: file for each in parts.values() for name, file in each[FILES].items()}
        return {**parts[0]["header"], FILES: files}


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
                retry(lambda: self._download(name, path), PATIENCE_SECONDS)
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
