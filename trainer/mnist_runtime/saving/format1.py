"""Reads `scriptFormat` 1, which is files of torch.distributed.checkpoint with a pickled layout for each rank.

In a layout every tensor of the state dicts is replaced by its key in those files.
"""

import contextlib
import copy
import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystem

from mnist_runtime.digests import memory_of

LOADER = " loader"
"""The name under which a loader's own state is saved."""
_Path = tuple[Any, ...]


class _Stored(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_stored = (module, name) == ("mnist_runtime.snapshot", "_Stored")
        return _Stored if is_stored else super().find_class(module, name)


class SavedState:
    def __init__(self, fetch: Callable[[str], Path], rank: int) -> None:
        """`fetch` brings one of its files to this machine. `rank` is whose state to take."""
        self._reader = dcp.FileSystemReader(".")
        self._reader.fs = _FetchedFiles(fetch)
        key = f"layout/{rank}"
        size = self._reader.read_metadata().state_dict_metadata[key].size  # type: ignore[union-attr]
        packed = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._load({key: packed})
        layout = _Unpickler(io.BytesIO(memory_of(packed))).load()
        self._states, self.buckets = layout["state"], layout["buckets"]
        self.names = list(self._states)

    def state_dict(self, name: str, target: Any) -> Any:
        """The live `target` tells where its tensors go, and how they are sharded."""
        live: dict[_Path, Tensor] = {}
        if name != LOADER:
            _replace(target.state_dict(), Tensor, live.setdefault)
        groups = target.param_groups if isinstance(target, torch.optim.Optimizer) else []
        parameters = dict(enumerate(each for group in groups for each in group["params"]))
        tensors: dict[str, Tensor] = {}

        def room(path: _Path, stored: _Stored) -> Tensor:
            # A new optimizer has no state yet. Its parameter tells the sharding and the memory format.
            model = parameters.get(path[1]) if len(path) > 2 and path[0] == "state" else None
            model = live.get(path) if model is None else model
            if model is None or tuple(model.shape) != stored.shape or path[-1] == "step":
                made = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
            elif isinstance(target, nn.Module):
                made = model
            else:
                made = torch.empty_like(model.detach(), dtype=stored.dtype)
            return tensors.setdefault(stored.key, made)

        filled = _replace(self._states[name], _Stored, room)
        self._load(tensors)
        return filled

    def _load(self, tensors: dict[str, Tensor]) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that each rank loads by itself
                dcp.load(tensors, storage_reader=self._reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None


class _FetchedFiles(FileSystem):
    def __init__(self, fetch: Callable[[str], Path]) -> None:
        self._fetch = fetch

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with self._fetch(Path(path).name).open(mode) as stream:
            yield stream


def _replace(value: Any, kind: type, change: Callable[[_Path, Any], Any], path: _Path = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with every `kind` changed."""
    if isinstance(value, kind):
        return change(path, value)
    if isinstance(value, dict):
        copied = copy.copy(value)  # a module's has an attribute with its layers' versions
        for key, each in value.items():
            copied[key] = _replace(each, kind, change, (*path, key))
        return copied
    if type(value) in (list, tuple):
        return type(value)(_replace(each, kind, change, (*path, at)) for at, each in enumerate(value))
    return value
