"""What an import may depend on, apart from the modules that came before it."""

import functools
import os
import pickle
import sys
from types import FunctionType
from typing import Any, NamedTuple

from mnist_runtime.spares.modules import MISSING, Rebinding, names_in, owner_of

Variables = dict[str, str]
Changes = dict[str, str | None]
_SET_BY_CALLS = {"sys.excepthook", "threading.excepthook", "tempfile.tempdir", "warnings.showwarning"}
_STREAMS = {"sys.stdin", "sys.stdout", "sys.stderr"}


class Circumstances(NamedTuple):
    variables: Variables
    path: list[str]
    arguments: list[str]
    folder: str
    logging: list[int]
    """The root logger's level, and whether it has a handler. Libraries add their own if it has none."""

    @classmethod
    def now(cls) -> "Circumstances":
        root = names_in(sys.modules.get("logging")).get("root")
        logging = [root.level, bool(root.handlers)] if root else [30, False]
        return cls(dict(os.environ), list(map(str, sys.path)), list(map(str, sys.argv)), os.getcwd(), logging)


def changes(before: Variables, after: Variables) -> Changes:
    return {name: after.get(name) for name in {**before, **after} if before.get(name) != after.get(name)}


def set_variables(values: Changes) -> None:
    for name, value in values.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


class Growth(NamedTuple):
    """What was put before a list's entries, and what after them."""

    front: list[Any]
    back: list[Any]

    @classmethod
    def between(cls, before: list[Any], after: list[Any]) -> "Growth":
        first = next((at for at, each in enumerate(after) if each in before), 0)
        return cls(after[:first], [each for each in after[first:] if each not in before])

    def repeat_in(self, entries: list[Any]) -> None:
        entries[:] = [*self.front, *entries, *self.back]


def generator_states() -> dict[str, bytes]:
    """Of the global generators that exist by now."""
    return {name: pickle.dumps(get()) for name, (get, _) in _generators().items()}


def set_generator_state(name: str, state: bytes) -> None:
    _generators()[name][1](pickle.loads(state))


def _generators() -> dict[str, tuple[Any, Any]]:
    random = sys.modules["random"]
    found = {"random": (random.getstate, random.setstate)}
    if numpy := names_in(sys.modules.get("numpy.random.mtrand")).get("_rand"):
        found["numpy"] = (lambda: numpy.get_state(legacy=False), numpy.set_state)
    if (own := (torch := names_in(sys.modules.get("torch"))).get("default_generator")) and "tensor" in torch:
        found["torch"] = (
            lambda: bytes(own.get_state().tolist()),
            lambda state: own.set_state(torch["frombuffer"](bytearray(state), dtype=torch["uint8"])),
        )
    return found


def torch_defaults() -> str | None:
    """Names the default of torch's that has been changed. A library's constants would follow it."""
    torch = names_in(sys.modules.get("torch"))
    if "get_default_dtype" not in torch:
        return None
    if torch["get_default_dtype"]() is not torch["float32"]:
        return "dtype"
    return "device" if getattr(torch.get("_GLOBAL_DEVICE_CONTEXT"), "device_context", None) else None


def is_patch(change: Rebinding, *, strictly: bool) -> bool:
    """Whether a library that is imported afterwards might turn out differently for it.

    Libraries keep their own state in modules too. So a value that is no function counts only `strictly`,
    and only under a public name.
    """
    old, new, name = change.old, change.new, str(change)
    if name in _SET_BY_CALLS or _module_of(new).startswith("mnist_runtime."):
        return False
    if callable(old) and name not in _STREAMS:
        return True
    if not strictly or change.name.startswith("_") or names_in(new):
        return False
    if old is MISSING and "__getattr__" in (*names_in(change.owner), *vars(type(change.owner))):
        return _is_from_elsewhere(change)  # a lazy module keeps what it was asked for
    return True


def is_scripts(value: Any) -> bool:
    """Whether it is a function or a class of the project's."""
    name = _module_of(value)
    return name == "__main__" or bool(name and owner_of(name) == "project")


def _module_of(value: Any) -> str:
    """A wrapper's `__module__` is often that of what it wraps."""
    if type(value) is functools.partial:
        return _module_of(value.func)
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__", ""))
    return str(value.__module__) if issubclass(type(value), type) else ""


def _is_from_elsewhere(change: Rebinding) -> bool:
    package = str(change).partition(".")[0]
    return callable(change.new) and not str(getattr(change.new, "__module__", package)).startswith(package)
