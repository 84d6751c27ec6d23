"""A run's state as bytes and back: a JSON header, and tensors that load without running code."""

import hashlib
import threading
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mnist_api.failure import TrainingError
from mnist_api.masking import masked_recipe
from mnist_api.model import Json
from mnist_api.reasons import Reason
from mnist_runtime.channel import PAYLOAD_FILE, RankChannel
from mnist_store.folder import refused
from mnist_trainer.engines.engine import TrainingState
from mnist_trainer.models.weights import from_bytes
from mnist_trainer.recipe.settings import Settings
from mnist_trainer.training.counters import TrainCounters

STATE_FORMAT = 2
READABLE_FORMATS = (1, STATE_FORMAT)  # 1 has no rank_states, answers or best epoch


class DivergedError(Exception):
    """Its arguments are the step, and what is not finite."""


class Checkpointer:
    """Rank 0's. It is handed a copy of the state, and stages it for the supervisor in the background."""

    def __init__(self, channel: RankChannel, settings: Settings, fingerprint: str, size: int) -> None:
        """`size` is about that of a checkpoint."""
        self._channel, self._size = channel, size
        masked = masked_recipe(settings.to_json())
        self._header = {"stateFormat": STATE_FORMAT, "settings": masked, "data": fingerprint}
        self._staging: threading.Thread | None = None

    def save(
        self, state: TrainingState, counters: TrainCounters, snapshot_folder: Path | None = None
    ) -> None:
        """With a folder, it is a snapshot. That is not left to the background, so its whole cost is known."""
        require_finite(state, counters.step)
        self.wait()
        self._channel.shared.saves_begun += 1
        header = self._header | {"tally": asdict(counters)}
        arguments = counters.step, header, state, snapshot_folder
        self._staging = threading.Thread(target=self._stage, args=arguments, daemon=True)
        self._staging.start()
        if snapshot_folder:
            self.wait()

    def snapshot_folder(self) -> Path | None:
        self.wait()
        return self._channel.part_folder(self._size, snapshot=True, alone=True).folder

    def wait(self) -> None:
        """Until the supervisor has been told of the last one."""
        if self._staging:
            self._staging.join()

    def stage_files(self, files: dict[str, bytes]) -> Path:
        folder = self._channel.staging_folder(sum(map(len, files.values())))
        try:
            for name, content in files.items():
                (folder / name).write_bytes(content)
        except OSError as error:
            raise TrainingError(Reason.STORAGE_FAILED, _cannot_write(folder, error)) from None
        return folder

    def _stage(self, step: int, header: Json, state: TrainingState, snapshot_folder: Path | None) -> None:
        folder = snapshot_folder or self._channel.part_folder(self._size, snapshot=False, alone=True).folder
        assert folder
        error = None
        try:
            with (folder / PAYLOAD_FILE).open("wb") as stream:
                torch.save(vars(state), stream)
        except (OSError, RuntimeError) as problem:  # the second is torch's, in place of the first
            error = _cannot_write(folder, problem)
        except Exception as problem:  # a failed save never ends training
            error = str(problem) or repr(problem)
        self._channel.tell(
            "staged",
            serial=self._channel.shared.saves_begun,
            step=step,
            parts=1,
            path=str(folder),
            files={PAYLOAD_FILE: None},
            error=error,
            header=header,
            snapshot=snapshot_folder is not None,
        )


def _cannot_write(folder: Path, error: Exception) -> str:
    cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", error)
    return f"cannot write to {folder.parent} ({cause}): make room there"


def checkpoint_size(network: nn.Module, copies: int = 1) -> int:
    """With Adam's two moments. Under ZeRO 3 a parameter is empty, and has its size in `ds_numel`."""
    parameters = (
        getattr(each, "ds_numel", each.numel()) * (copies + 2 * each.requires_grad)
        for each in network.parameters()
    )
    return 4 * (sum(parameters) + sum(each.numel() for each in network.buffers()))


def decode_state(payload: bytes) -> TrainingState:
    try:
        return TrainingState(**from_bytes(payload))
    except Exception as error:  # what torch raises depends on where the bytes go wrong
        raise refused(
            f"the checkpoint holds something other than this trainer's tensors ({type(error).__name__}): "
            "use the trainer that wrote it, or start a new run in another folder"
        ) from None


def require_finite(state: TrainingState, step: int) -> None:
    # Only NaN condemns a buffer or a frozen parameter, as a mask may well hold infinities.
    trained = [state.weights[name] for name in state.optimizer if name in state.weights]
    trained += [value for each in state.optimizer.values() for value in each.values()]
    has_nan = any(each.isnan().any() for each in state.weights.values() if isinstance(each, Tensor))
    if has_nan or not all(tensor.isfinite().all() for tensor in trained):
        raise DivergedError(step, "the weights are not finite")


def weights_digest(weights: dict[str, Any]) -> str:
    """Of the values, since the bytes of a saved file depend on torch's version."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        for name, value in _leaves(key, weights[key]):
            if isinstance(value, Tensor):
                digest.update(f"{name} {value.dtype} {list(value.shape)}\n".encode())
                flat = value.detach().to_dense().reshape(-1).contiguous()
                digest.update(flat.view(torch.uint8).numpy().tobytes())
            else:
                digest.update(f"{name} {value!r}\n".encode())
    return digest.hexdigest()


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", each)
    else:
        yield name, sorted(map(repr, value)) if isinstance(value, set) else value
