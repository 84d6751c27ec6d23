"""Digests of tensors and of batches, of all their bytes or of an even sample."""

import ctypes
import hashlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mnist_runtime.saving.pickling import is_dense

_SAMPLED = 4096
_SAMPLED_IN_ALL = 1 << 16  # on a CPU each is a miss in the cache
_MOST_LEAVES, _DEEPEST = 4096, 8
_PRINTABLE = (type(None), bool, int, float, complex, str, bytes)


def digest(value: Any, *, whole: bool) -> str:
    """Of the tensors, arrays and plain values in `value`. Of other objects only the type counts."""
    hasher = hashlib.sha256()
    for count, leaf in enumerate(leaves(value)):
        if count == _MOST_LEAVES and not whole:
            break
        if isinstance(leaf, Tensor):
            part = local_part(leaf)
            dense = (part if whole else sample(part)).cpu().contiguous()
            hasher.update(f"{tuple(part.shape)} {part.dtype}".encode())
            hasher.update(memory_of(dense))
        elif isinstance(leaf, _PRINTABLE):
            hasher.update(repr(leaf).encode())
        else:
            hasher.update(f"{leaf.shape} {leaf.dtype}".encode())
            hasher.update((leaf if whole else leaf.flat[:: leaf.size // _SAMPLED | 1]).tobytes())
    return hasher.hexdigest()[:32]


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, numpy arrays and plain values in containers and in objects' attributes."""
    numpy = sys.modules.get("numpy")
    if type(value) in _PRINTABLE or isinstance(value, Tensor):
        yield value
    elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
        yield from leaves(value.tolist(), depth + 1) if value.dtype.hasobject else [numpy.asarray(value)]
    elif depth < _DEEPEST:
        for part in _parts(value):
            yield from leaves(part, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):  # the order of a set's items, and so of keys, differs between processes
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return list(value)
    if hasattr(type(value), "__array_interface__") and hasattr(value, "tobytes"):  # a picture
        return [value.tobytes()]
    inside = None if callable(value) else getattr(value, "__dict__", None)
    return [type(value).__name__, inside]


def local_part(tensor: Tensor) -> Tensor:
    """This rank's values of any tensor, as a plain one."""
    tensor = getattr(tensor, "ds_tensor", tensor)  # DeepSpeed's shard
    tensor = getattr(tensor, "_local_tensor", tensor)
    if is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg()):
        return tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.is_nested:
        return tensor.values()
    if tensor.layout is not torch.strided:
        return tensor.to_sparse().coalesce().values()
    if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):  # it has no memory of its own
        return torch.empty(0, device="cpu")
    return tensor.as_subclass(Tensor).resolve_conj().resolve_neg()


def sample(tensor: Tensor, among: int = 1) -> Tensor:
    """A few thousand elements, evenly spread, or fewer `among` many tensors. It copies no more than those."""
    if (count := tensor.numel()) <= _SAMPLED:
        return tensor.reshape(-1)
    stride = count // min(_SAMPLED, _SAMPLED_IN_ALL // among) | 1  # odd, or it would stay in one column
    if tensor.is_contiguous():
        return tensor.as_strided((-(-count // stride),), (stride,))
    return tensor.take(torch.arange(0, count, stride, device=tensor.device))


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a dense tensor on the host, without numpy. It is valid as long as the tensor lives."""
    if not (size := tensor.numel() * tensor.element_size()):
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")
