"""A DTensor as the part that each rank holds, and back, for any number of ranks."""

import gc
import importlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnist_runtime.saving.pickling import is_sharded


class Sharding(NamedTuple):
    """In plain values, as torch has moved its own classes between versions."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    mesh: list[Any]
    """The ranks, nested by the mesh's dimensions."""
    names: tuple[str, ...] | None
    placements: list[tuple[str, dict[str, Any]]]
    offset: tuple[int, ...]
    """Of this rank's part in the whole."""


Part = tuple[tuple[int, ...], tuple[int, ...], Callable[[], Tensor]]
"""Its offset, its shape, and how to read it."""


def describe(tensor: Any) -> Sharding:
    mesh = tensor.device_mesh
    arguments = ("dim", "split_factor", "reduce_op")
    placements = [
        (type(each).__name__, {name: getattr(each, name) for name in arguments if hasattr(each, name)})
        for each in tensor.placements
    ]
    offset = _box(tensor.shape, mesh, tensor.placements)[1]
    return Sharding(
        tuple(tensor.shape), tensor.stride(), mesh.mesh.tolist(), mesh.mesh_dim_names, placements, offset
    )


def ranks_of(sharding: Sharding) -> list[int]:
    return torch.tensor(sharding.mesh, device="cpu").flatten().tolist()


def has_copies(sharding: Sharding) -> bool:
    return any(name == "Replicate" for name, _ in sharding.placements)


def find_mesh(saved: Sharding, live: Iterable[Any]) -> Any:
    """The mesh of the same ranks, else one with the same dimensions, else None."""
    dimensions = len(saved.placements)
    alike = [each for each in live if (each.ndim, each.mesh_dim_names) == (dimensions, saved.names)]
    return next((each for each in alike if each.mesh.tolist() == saved.mesh), alike[0] if alike else None)


def all_meshes() -> list[Any]:
    kind = torch.distributed.device_mesh.DeviceMesh
    return [each for each in gc.get_objects() if type(each) is kind and each.get_coordinate() is not None]


def wrap(local: Tensor, saved: Sharding, mesh: Any) -> Tensor:
    return _from_local(local, mesh, _placements(saved), saved.shape, saved.stride)


def gather(saved: Sharding, mesh: Any, dtype: torch.dtype, parts: Iterable[Part]) -> Tensor:
    """This rank's part on a new mesh, from the parts that overlap it. Without a mesh, the whole."""
    whole = saved.shape, (0,) * len(saved.shape)
    shape, offset = whole if mesh is None else _box(saved.shape, mesh, _placements(saved))
    local, done = torch.empty(shape, dtype=dtype, device="cpu"), set()
    for theirs, sizes, read in parts:
        low = [max(pair) for pair in zip(offset, theirs, strict=True)]
        high = [min(a + n, b + m) for a, n, b, m in zip(offset, shape, theirs, sizes, strict=True)]
        if theirs not in done and all(begin < end for begin, end in zip(low, high, strict=True)):
            done.add(theirs)
            local[_slices(low, high, offset)] = read()[_slices(low, high, theirs)]
    return local if mesh is None else wrap(local, saved, mesh)


def fit(saved: Any, live: Any) -> Any:
    """Shards a whole tensor as `live` is, for a script that shards only when it has several ranks."""
    if not is_sharded(live) or type(saved) is not Tensor or saved.shape != live.shape:
        return saved
    shape, offset = _box(live.shape, live.device_mesh, live.placements)
    local = saved[tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))].clone()
    return _from_local(local, live.device_mesh, live.placements, live.shape, live.stride())


def _slices(low: list[int], high: list[int], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(begin - at, end - at) for begin, end, at in zip(low, high, origin, strict=True))


def _module(name: str = "") -> Any:
    is_public = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 5)
    return importlib.import_module(f"torch.distributed.{'tensor' if is_public else '_tensor'}{name}")


def _box(shape: Any, mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the offset of this rank's part."""
    sizes, offset = _module("._utils").compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(sizes), tuple(offset)


def _placements(saved: Sharding) -> list[Any]:
    return [getattr(_module(".placement_types"), name)(**arguments) for name, arguments in saved.placements]


def _from_local(local: Tensor, mesh: Any, placements: Any, shape: Any, stride: Any) -> Tensor:
    made: Tensor = _module().DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(stride)
    )
    return made
