"""Whose a module is, and which names in modules have been bound anew."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Literal, NamedTuple

Owner = Literal["python", "library", "project"]
MISSING: Any = object()
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_OURS = "mnist_runtime"
_PACKAGES = os.environ.get("MNIST_PACKAGES_DIR")
_IMMUTABLE_TYPE = 1 << 8


def names_in(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    names: dict[str, Any] = ModuleType.__getattribute__(module, "__dict__")
    return names


def file_of(module: object) -> str | None:
    file = names_in(module).get("__file__")
    return file if isinstance(file, str) and os.path.isabs(file) else None


def is_installed(path: str) -> bool:
    """An editable install is not: its files are the user's."""
    return any(each in path + os.sep for each in _INSTALLED) or bool(_PACKAGES and path.startswith(_PACKAGES))


def owner_of(name: str) -> Owner | None:
    """Of the module's topmost package. None if there is no such package, or it has no files."""
    top = name.partition(".")[0]
    if top == _OURS:
        return "library"
    try:
        spec = (
            names_in(sys.modules[top]).get("__spec__")
            if top in sys.modules
            else importlib.util.find_spec(top)
        )
    except (ImportError, ValueError):
        return None
    origin = getattr(spec, "origin", None) if spec else file_of(sys.modules.get(top))
    if origin in ("built-in", "frozen"):
        return "python"
    if not (places := [origin] if origin else list(getattr(spec, "submodule_search_locations", None) or ())):
        return None
    if all(map(is_installed, places)):
        return "library"
    return "python" if places[0].startswith(_PYTHON_FOLDER) else "project"


def attached_session() -> Any:
    """There is one from when the rank has met its peers, or has taken a step."""
    return names_in(sys.modules.get("mnist_runtime.session")).get("attached")


def stamp(path: str) -> list[int] | None:
    """Changes when the file does."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns]


class Rebinding(NamedTuple):
    owner: Any
    """A module or a class."""
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        is_class = issubclass(type(self.owner), type)
        return f"{self.owner.__qualname__ if is_class else names_in(self.owner).get('__name__')}.{self.name}"

    @property
    def current(self) -> Any:
        return _namespace(self.owner).get(self.name, MISSING)

    def bind(self, value: Any) -> None:
        if not issubclass(type(self.owner), type):
            names = names_in(self.owner)
            names.pop(self.name, None) if value is MISSING else names.update({self.name: value})
        elif value is MISSING:
            type.__delattr__(self.owner, self.name)
        else:
            type.__setattr__(self.owner, self.name, value)


def _namespace(owner: Any) -> Any:
    return type.__getattribute__(owner, "__dict__") if issubclass(type(owner), type) else names_in(owner)


class Bindings:
    """Remembers what the names in some modules, and optionally in their classes, are bound to."""

    def __init__(self, *, of_classes: bool = False) -> None:
        self._of_classes = of_classes
        self._known: dict[int, tuple[Any, Any, dict[str, Any]]] = {}

    def add(self, module: object) -> None:
        owners = [module]
        if self._of_classes:
            classes = (each for each in list(names_in(module).values()) if issubclass(type(each), type))
            owners += [each for each in classes if not each.__flags__ & _IMMUTABLE_TYPE]
        for owner in owners:
            if id(owner) not in self._known:
                self._known[id(owner)] = (owner, names := _namespace(owner), names.copy())

    def __len__(self) -> int:
        return len(self._known)

    def expect(self, rebindings: list[Rebinding]) -> None:
        """These will not count as changes."""
        for each in rebindings:
            if known := self._known.get(id(each.owner)):
                known[2][each.name] = each.new

    def take_changes(self) -> list[Rebinding]:
        """Since the last call."""
        return [change for known in self._changed() for change in _differences(*known)]

    def _changed(self) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
        for known in self._known.values():
            try:
                if (
                    known[1] == known[2]
                ):  # which is quick, as it first asks whether values are the same object
                    continue
            except Exception:
                pass
            yield known


def _differences(owner: Any, names: Any, remembered: dict[str, Any]) -> list[Rebinding]:
    now = names.copy()
    changes = [
        Rebinding(owner, name, old, new)
        for name in {**remembered, **now}
        if (old := remembered.get(name, MISSING)) is not (new := now.get(name, MISSING)) and type(name) is str
    ]
    remembered.clear()
    remembered.update(now)
    return changes
