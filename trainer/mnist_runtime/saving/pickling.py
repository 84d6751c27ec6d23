"""Pickles values with their tensors and their references to a script's lasting objects set aside."""

import contextlib
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterable
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from mnist_runtime.saving.variables import shares_variables

Refer = Callable[[object], tuple[Any, ...] | None]
"""Gives the place of an object that the next start has too."""
_PROTOCOL = 5


class OnHost:
    """Marks a tensor that is read into the host's memory, as it is then copied into a live one."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def is_dense(value: Any) -> bool:
    """Whether it is a plain tensor whose bytes are all of it."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor. torch has moved that class between its versions."""
    return issubclass(type(value), Tensor) and hasattr(value, "device_mesh")


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, refer: Refer, take: Callable[[Tensor, bool], Any] | None) -> None:
        super().__init__(file, _PROTOCOL)
        self._refer, self._take = refer, take

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is int or kind is str or kind is float:
            return None
        if kind is CodeType:
            return ("code", MAGIC_NUMBER, marshal.dumps(value))
        if place := self._refer(value):
            return ("object", *place)
        tensor = value.tensor if kind is OnHost else value
        if self._take and ((type(tensor) is Tensor and is_dense(tensor)) or is_sharded(tensor)):
            return ("tensor", self._take(tensor, kind is OnHost))
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is OnHost:
            return _same, (value.tensor,)
        if type(value) is torch.Generator:  # older versions of torch cannot pickle one
            return _generator, (str(value.device), bytes(value.get_state().tolist()))
        if type(value) is FunctionType and _can_copy(value):
            cells = [each.cell_contents for each in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return _function, (value.__code__, value.__globals__["__name__"], cells, *defaults)
        return NotImplemented


def _can_copy(function: FunctionType) -> bool:
    """Whether it has no name to be pickled by, as a scheduler's lambda, and a copy would do the same."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    is_in_module = getattr(module, "__dict__", None) is function.__globals__
    return "<" in function.__qualname__ and is_in_module and not shares_variables(function)


def _function(code: CodeType | None, module: str, cells: list[Any], defaults: Any, keywords: Any) -> Any:
    if code is None:
        return _same  # `loads` drops what holds it
    names = vars(importlib.import_module(module))
    function = FunctionType(code, names, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__, function.__qualname__ = keywords, f"<copy>.{code.co_name}"
    return function


def _same(value: Any) -> Any:
    return value


def _generator(device: str, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def dumps(values: Iterable[Any], refer: Refer, take: Callable[[Tensor, bool], Any] | None = None) -> bytes:
    """One after another, with what they share stored once. Without `take`, tensors are pickled too."""
    pickler = _Pickler(stream := io.BytesIO(), refer, take)
    for value in values:
        pickler.dump(value)
    return stream.getvalue()


def loads(
    packed: bytes,
    resolve: Callable[..., Any],
    tensor: Callable[[Any], Any] | None = None,
    lists: list[Any] | None = None,
) -> list[Any]:
    """Without the values that hold another Python's code, or an object that `resolve` cannot look up.

    It adds the lists that it makes to `lists`. Given those again, it refills them and makes no new ones.
    """
    missed: list[Any] = []

    class Unpickler(pickle.Unpickler if lists is None else _refilling(lists)):  # type: ignore[misc]
        def persistent_load(self, place: Any) -> Any:
            if tensor and place[0] == "tensor":
                return tensor(place[1])
            if place[:2] == ("code", MAGIC_NUMBER):
                return marshal.loads(place[2])
            if place[0] == "object":
                with contextlib.suppress(LookupError):
                    return resolve(*place[1:])
            missed.append(place)
            return None

    unpickler, values = Unpickler(stream := io.BytesIO(packed)), []
    while stream.tell() < len(packed):
        value = unpickler.load()
        values += [] if missed else [value]
        missed.clear()
    return values


def _refilling(lists: list[Any]) -> type:
    """Only the unpickler that is written in Python lets a subclass say where a list comes from."""
    known = iter(lists.copy())

    def load_empty_list(unpickler: Any) -> None:
        if (target := next(known, None)) is None:
            lists.append(target := [])
        target.clear()
        unpickler.append(target)

    dispatch = pickle._Unpickler.dispatch | {pickle.EMPTY_LIST[0]: load_empty_list}
    return type("Refilling", (pickle._Unpickler,), {"dispatch": dispatch})


class _Scale:
    """A file that only counts."""

    def __init__(self, most: int | None) -> None:
        self._most, self._size = most, 0

    def write(self, piece: Any) -> None:
        self.add(memoryview(piece).nbytes)

    def add(self, size: int) -> int:
        self._size += size
        if self._most is not None and self._size > self._most:
            raise OverflowError(f"it has more than {self._most >> 20} MiB")
        return 0


def obstacle(value: Any, refer: Refer, most_bytes: int | None = None) -> str | None:
    """Why `value` cannot be pickled, if it cannot."""
    scale = _Scale(most_bytes)
    try:
        _Pickler(scale, refer, lambda each, _: scale.add(each.numel() * each.element_size())).dump(value)
    except Exception as error:  # an object may raise anything to refuse
        return " ".join(str(error).split())[:200] or type(error).__name__
    return None
