"""The newest snapshot of the ranks' state, which becomes a checkpoint only if the round fails.

What all ranks have in common is in rank 0's part. Worker 0 also keeps the other workers' parts where they
are small, so that the snapshot outlives their nodes. A shard of FSDP is not, and stays with its worker.
"""

import contextlib
import io
import json
import shutil
import zipfile
from pathlib import Path

from mnist_api.model import Json
from mnist_runtime.errors import RunError
from mnist_runtime.key_value import KeyValueClient
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.scratch import Scratch

_BYTES_OF_ONE, _BYTES_OF_ALL = 8 << 20, 64 << 20
_PIECE_BYTES = 400_000  # fits a message


class Snapshots:
    def __init__(self, config: WorkerConfig, values: KeyValueClient, scratch: Scratch) -> None:
        self._config, self._scratch, self._values = config, scratch, values
        self._held: dict[int, Json] = {}

    @property
    def step(self) -> int | None:
        return max((each["step"] for each in self._held.copy().values()), default=None)

    def hold(self, rank: int, staged: Json) -> None:
        handed_on = False
        if self._config.worker and not staged["error"]:
            with contextlib.suppress(RunError):  # worker 0 is gone, which the supervisor hears too
                handed_on = self._hand_on(rank, staged)
        outdated = [staged] if staged["error"] else [self._held.pop(rank, None), handed_on and staged]
        if not (staged["error"] or handed_on):
            self._held[rank] = staged
        for each in outdated:
            if each:
                shutil.rmtree(each["path"], ignore_errors=True)

    def take(self) -> dict[int, Json]:
        """Every part that this worker has, by rank."""
        held, self._held = self._held, {}
        if own := held.get(0):
            others = set(range(own["parts"])) - set(self._config.ranks)
            held |= {rank: part for rank in others if (part := self._fetch(rank, own))}
        return held

    def _hand_on(self, rank: int, staged: Json) -> bool:
        files = list(Path(staged["path"]).iterdir())
        most = min(_BYTES_OF_ONE, _BYTES_OF_ALL // self._config.world_size)
        if sum(file.stat().st_size for file in files) > most:
            return False
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            for file in files:
                archive.write(file, file.name)
        packed = stream.getvalue()
        starts = range(0, len(packed), _PIECE_BYTES)
        for number, at in enumerate(starts):
            self._values.set(f"snapshot/{rank}/{number}", packed[at : at + _PIECE_BYTES])
        label = {"serial": staged["serial"], "step": staged["step"], "pieces": len(starts)}
        self._values.set(f"snapshot/{rank}", json.dumps(label).encode())
        return True

    def _fetch(self, rank: int, own: Json) -> Json | None:
        key, serial = f"snapshot/{rank}", own["serial"]
        if not self._values.has(key) or (label := json.loads(self._values.get(key)))["serial"] != serial:
            return None
        packed = b"".join(self._values.get(f"{key}/{number}") for number in range(label["pieces"]))
        folder = self._scratch.staging_folder(len(packed))
        try:
            zipfile.ZipFile(io.BytesIO(packed)).extractall(folder)
        except (zipfile.BadZipFile, OSError):  # the next one had begun to replace it, or there is no room
            return None
        return own | {"step": label["step"], "path": str(folder)}
