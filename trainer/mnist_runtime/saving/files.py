"""The files of one loop's state: for each rank a layout, which is a pickle, and the bytes of tensors.

A rank gets back exactly what it had, whether that was a replica, a shard, or a table of its own.
"""

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnist_runtime.digests import memory_of
from mnist_runtime.saving import pickling, shards
from mnist_runtime.saving.pickling import Refer
from mnist_runtime.saving.tensors import Blob, Location, Tensors, dense_stride


class _Entry(NamedTuple):
    """A tensor in a layout."""

    blob: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: str
    requires_grad: bool
    sharding: tuple[Any, ...] | None


class StateWriter:
    def __init__(self, loop: int, rank: int) -> None:
        self._rank = rank
        self._sections: dict[str, tuple[bytes, list[tuple[Any, ...]]]] = {}
        self._blobs: list[Tensor] = []
        self._by_memory: dict[tuple[Any, ...], int] = {}
        self._replicas: set[int] = set()
        self._frozen: set[int] = set()
        self._shardings: dict[tuple[Any, ...], shards.Sharding] = {}
        self.tensors_file, self.layout_file = _tensors_file(loop, rank), _layout_file(loop, rank)
        self.locations: list[Location] = []

    def mark(self, *, replicas: Iterable[Any], frozen: Iterable[Any]) -> None:
        """Names the tensors that other ranks have too, by construction, and those that are not trained."""
        self._replicas.update(_addresses(replicas))
        self._frozen.update(_addresses(frozen))

    def add(self, name: str, values: Iterable[Any], refer: Refer) -> None:
        entries: list[tuple[Any, ...]] = []
        numbers: dict[int, tuple[int, Tensor]] = {}

        def take(tensor: Tensor, on_host: bool) -> int:
            if id(tensor) not in numbers:
                numbers[id(tensor)] = len(entries), tensor
                entries.append(tuple(self._entry(tensor, on_host)))
            return numbers[id(tensor)][0]

        self._sections[name] = pickling.dumps(values, refer, take), entries

    def _entry(self, tensor: Tensor, on_host: bool) -> _Entry:
        sharding = self._describe(tensor) if pickling.is_sharded(tensor) else None
        local = getattr(tensor, "_local_tensor", tensor).detach().resolve_conj().resolve_neg()
        local = local.wait() if hasattr(local, "wait") else local  # a collective's result
        stride = dense_stride(local)
        memory = (local.device, local.data_ptr(), local.dtype, local.shape, local.stride())
        if (blob := self._by_memory.setdefault(memory, len(self._blobs))) == len(self._blobs):
            self._blobs.append(local)
        if sharding and shards.has_copies(sharding):
            self._replicas.add(local.data_ptr())
        device, needs_grad = "cpu" if on_host else str(local.device), tensor.requires_grad and tensor.is_leaf
        return _Entry(
            blob, tuple(local.shape), stride, local.dtype, device, needs_grad, sharding and (*sharding,)
        )

    def _describe(self, tensor: Any) -> shards.Sharding:
        """Once for all that are alike, as torch takes longer for it than for the copy of a small one."""
        kind = tensor.shape, tensor.stride(), id(tensor.device_mesh), tuple(tensor.placements)
        if kind not in self._shardings:
            self._shardings[kind] = shards.describe(tensor)
        return self._shardings[kind]

    @property
    def pickled_size(self) -> int:
        return sum(len(packed) for packed, _ in self._sections.values())

    def tensors(self) -> Tensors:
        """Once all is added. The writer lets go of them."""
        blobs, self._blobs = self._blobs, []
        marked = (
            (each, each.data_ptr() in self._replicas, each.data_ptr() in self._frozen) for each in blobs
        )
        return Tensors([Blob(*each) for each in marked], self._rank)

    def layout(self, record: dict[str, Any]) -> bytes:
        return pickle.dumps({"record": record, "sections": self._sections, "locations": self.locations}, 5)


class StateReader:
    def __init__(self, fetch: Callable[[str], Path], loop: int, rank: int, *, resized: bool) -> None:
        """`fetch` brings one of the checkpoint's files to this machine. `rank` is whose state to take."""
        self._fetch, self._loop, self._rank, self._resized = functools.cache(fetch), loop, rank, resized
        self._layout = functools.cache(self._read_layout)
        self.record: dict[str, Any] = self._layout(rank)["record"]
        self.live: list[Any] = []
        """Tensors of the script, which tell its devices and its meshes."""

    def load(
        self, name: str, resolve: Callable[..., Any], rank: int | None = None, lists: list[Any] | None = None
    ) -> list[Any]:
        rank = self._rank if rank is None else rank
        meshes = list(dict.fromkeys(each.device_mesh for each in self.live if pickling.is_sharded(each)))
        devices = {each.device for each in self.live}
        tensor = functools.cache(functools.partial(self._tensor, name, rank, meshes, devices))
        return pickling.loads(self._layout(rank)["sections"][name][0], resolve, tensor, lists)

    def _read_layout(self, rank: int) -> Any:
        return pickle.loads(self._fetch(_layout_file(self._loop, rank)).read_bytes())

    def _tensor(self, name: str, rank: int, meshes: list[Any], devices: set[torch.device], at: int) -> Tensor:
        entry = _Entry(*self._layout(rank)["sections"][name][1][at])
        if entry.sharding is None:
            tensor = self._read(rank, entry).to(_device(entry.device, devices))
            return tensor.requires_grad_(entry.requires_grad)
        saved = shards.Sharding(*entry.sharding)
        mesh = shards.find_mesh(saved, meshes)
        if mesh is None and not self._resized:
            meshes += shards.all_meshes()
            mesh = shards.find_mesh(saved, meshes)
        if mesh is not None and mesh.mesh.tolist() == saved.mesh and not self._resized:
            return shards.wrap(self._read(rank, entry), saved, mesh)
        return shards.gather(saved, mesh, entry.dtype, self._parts(name, at, saved))

    def _parts(self, name: str, at: int, saved: shards.Sharding) -> Iterator[shards.Part]:
        for rank in shards.ranks_of(saved):
            entries = self._layout(rank)["sections"][name][1]
            entry = _Entry(*entries[at]) if at < len(entries) else None
            if not (entry and entry.sharding and entry.sharding[:5] == saved[:5]):
                raise ValueError(f"the ranks have saved different tensors for {name}")
            offset = shards.Sharding(*entry.sharding).offset
            yield offset, entry.shape, functools.partial(self._read, rank, entry)

    def _read(self, rank: int, entry: _Entry) -> Tensor:
        owner, offset = self._layout(rank)["locations"][entry.blob]
        tensor = torch.empty_strided(entry.shape, entry.stride, dtype=entry.dtype, device="cpu")
        with self._fetch(_tensors_file(self._loop, owner)).open("rb") as file:
            file.seek(offset)
            file.readinto(memory_of(tensor))
        return tensor


def _layout_file(loop: int, rank: int) -> str:
    return f"loop-{loop}.layout-{rank}"


def _tensors_file(loop: int, rank: int) -> str:
    return f"loop-{loop}.tensors-{rank}"


def _addresses(values: Iterable[Any]) -> Iterator[int]:
    local = (getattr(each, "_local_tensor", each) for each in values)
    return (each.data_ptr() for each in local if pickling.is_dense(each))


def _device(saved: str, live: set[torch.device]) -> torch.device:
    """A rank may have another GPU than before, or none."""
    device = torch.device(saved)
    if device.type == "cpu" or device in live:
        return device
    if others := sorted((each for each in live if each.type == device.type), key=str):
        return others[0]
    return torch.device("cpu" if device.type == "cuda" and not torch.cuda.is_available() else device.type)
