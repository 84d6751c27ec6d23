"""In a spare: does the imports that the last start did, in the same circumstances, and then hides them."""

import _thread
import contextlib
import gc
import importlib
import importlib.machinery
import importlib.util
import logging
import mmap
import opcode
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from mnist_runtime.spares import ROUND_VARIABLES, circumstances
from mnist_runtime.spares.circumstances import Circumstances, Growth
from mnist_runtime.spares.held import HeldImport
from mnist_runtime.spares.modules import (
    MISSING,
    Bindings,
    Rebinding,
    file_of,
    is_installed,
    owner_of,
    stamp,
)
from mnist_runtime.spares.notes import Note
from mnist_runtime.spares.watch import Load, as_machinery, intercept_imports

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel")
_NATIVE = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class NotAhead(BaseException):
    """The import must wait for the script. It passes a library's `except Exception`."""


class ImportsAhead:
    def __init__(self, pause: Callable[[], None]) -> None:
        """`pause` is called before each module."""
        self.held: list[HeldImport] = []
        self._pause, self._first, self._filters = pause, Circumstances.now(), list(warnings.filters)
        self._bindings = Bindings(of_classes=True)
        self._stamps: dict[str, list[int] | None] = {}
        self._sought: set[str] = set()
        self._folders: dict[str, set[str]] = {}
        """The project's folders on the path, with the names in each that a library has looked for."""
        self._set_late: set[str] = set()
        self._objection: str | None = None
        for module in list(sys.modules.values()):
            self._bindings.add(module)

    def obstacle(self, note: Note) -> str | None:
        """What speaks against it beforehand."""
        if note["obstacle"] or note["strict"]:
            return note["obstacle"]  # type: ignore[no-any-return]
        if self.held and (any(note["path"]) or note["folder"] != os.getcwd()):
            return "the script changes sys.path or its working folder before it"
        return None

    def add(self, note: Note) -> None:
        """After NotAhead, this process is of no more use."""
        self._set_up(note)
        held, known = HeldImport(note, Circumstances.now()), set(sys.modules)
        filters, states, process = list(warnings.filters), circumstances.generator_states(), _process_state()
        native = _native_files()
        self._bindings.take_changes()
        self._run(note, held)
        for what, state in _process_state().items():
            if state != process[what]:
                raise NotAhead(f"it {what}")
        after, new_states = Circumstances.now(), circumstances.generator_states()
        held.generators = {
            name: (was, new_states[name]) for name, was in states.items() if was != new_states[name]
        }
        if shared := held.generators.keys() & note["used_generators"]:
            raise NotAhead(f"both it and the script use {min(shared)}'s generator")
        new = {name: module for name, module in sys.modules.copy().items() if name not in known}
        held.modules = {name: each for name, each in new.items() if not _stays_in_sight(name)}
        held.rebindings = [each for each in self._bindings.take_changes() if _can_be_undone(each, held)]
        held.variables_set = circumstances.changes(held.before.variables, after.variables)
        held.path = Growth.between(held.before.path, after.path)
        held.filters = Growth.between(filters, list(warnings.filters))
        self._check_late_variables(held, _native_files() - native)
        for module in new.values():
            self._bindings.add(module)
        self._remember_files(new, after)
        self.held.append(held)

    def _set_up(self, note: Note) -> None:
        variables = {name: value for name, value in note["variables"].items() if name not in ROUND_VARIABLES}
        circumstances.set_variables(variables)
        self._set_late = set() if note["strict"] else self._set_late | variables.keys()
        Growth(*note["path"]).repeat_in(sys.path)
        sys.argv[:] = note["arguments"]
        try:
            os.chdir(note["folder"])
        except OSError:
            raise NotAhead("the script's working folder is gone") from None
        if note["main"]:
            sys.modules["__main__"].__file__ = note["main"]
        _set_up_logging(*note["logging"])

    def _run(self, note: Note, held: HeldImport) -> None:
        end = intercept_imports(self._import)
        try:
            with _watching_variables(held.variables_read, self._object):
                importlib.import_module(note["module"])
        except (Exception, SystemExit) as error:
            if not note["fails"]:
                raise NotAhead(f"it raises {type(error).__name__} without the script") from None
        finally:
            end()
        if self._objection:  # which a bare `except` has swallowed
            raise NotAhead(self._objection)

    def _object(self, why: str) -> None:
        self._objection = why
        raise NotAhead(why)

    @as_machinery
    def _import(self, name: str, load: Load) -> Any:
        self._pause()
        if (top := name.partition(".")[0]) not in self._sought:
            self._sought.add(top)
            if top not in sys.modules and owner_of(top) == "project" and _has_code(top):
                self._object(f"it imports {top}, which is the project's own")
        return load()

    def _check_late_variables(self, held: HeldImport, native: set[str]) -> None:
        """So late, a rank could not begin again if one had another value, as its peers have met it."""
        for name in sorted(self._set_late):
            if name in held.variables_read or any(_mentions(file, name) for file in native):
                raise NotAhead(f"it reads {name}, which the script sets after its own imports")

    def _remember_files(self, modules: dict[str, Any], now: Circumstances) -> None:
        folders = [os.path.join(now.folder, each) for each in now.path]
        for path in (*filter(None, map(file_of, modules.values())), *filter(is_installed, folders)):
            self._stamps.setdefault(path, stamp(path))
        self._folders |= {each: self._sought_in(each) for each in folders if not is_installed(each)}

    def _sought_in(self, folder: str) -> set[str]:
        with contextlib.suppress(OSError):
            parts = (each.partition(".") for each in os.listdir(folder))
            return {
                name for name, dot, suffix in parts if name in self._sought and _may_be_module(dot + suffix)
            }
        return set()

    def hide(self) -> None:
        """Leaves the process as it was before the first import, as far as a script can tell."""
        for held in reversed(self.held):
            held.hide()
        first = self._first
        circumstances.set_variables(circumstances.changes(dict(os.environ), first.variables))
        sys.path[:], sys.argv[:], warnings.filters[:] = first.path, first.arguments, self._filters  # type: ignore[index]
        warnings._filters_mutated()  # type: ignore[attr-defined]
        vars(sys.modules["__main__"]).pop("__file__", None)
        _set_up_logging(*first.logging)
        self._bindings = Bindings()
        gc.collect()  # now, and not in the script's time

    def changed_file(self) -> str | None:
        """One that would make an import turn out differently now."""
        for folder, names in self._folders.items():
            if found := self._sought_in(folder) - names:
                return os.path.join(folder, min(found))
        return next((path for path, was in self._stamps.items() if stamp(path) != was), None)


def _may_be_module(suffix: str) -> bool:
    return suffix in ("", ".py", ".pyc", *_NATIVE)


def _has_code(name: str) -> bool:
    """A folder without an __init__.py, such as wandb/ or data/, can be imported too, and is then empty."""
    return getattr(importlib.util.find_spec(name), "origin", None) is not None


def _stays_in_sight(name: str) -> bool:
    """The script must get the same `logging` or `json` as the libraries, whenever it asks for them."""
    top = name.partition(".")[0]
    return top in sys.stdlib_module_names or top.startswith(("_sysconfigdata", "__mp_main__"))


def _can_be_undone(change: Rebinding, held: HeldImport) -> bool:
    """A patch, or a submodule in its package. Other values go with state that stays, such as a count."""
    if change.old is MISSING:
        return str(change) in held.modules and change.new is held.modules[str(change)]
    return callable(change.old) and callable(change.new)


class _StandInHandler(logging.NullHandler):
    """For those that the script had given the root logger."""


def _set_up_logging(level: int, has_handler: int) -> None:
    logging.root.setLevel(level)
    others = [each for each in logging.root.handlers if not isinstance(each, _StandInHandler)]
    logging.root.handlers[:] = others or ([_StandInHandler()] if has_handler else [])


def _process_state() -> dict[str, object]:
    """What cannot be held back for later, by the words for changing it."""
    files = _open_files()
    return {
        "uses the GPU": any(each.startswith(_GPU_DEVICES) for each in files),
        "opens a connection": sum(each.startswith("socket:") for each in files),
        "starts a thread": _thread._count(),
        "starts a process": _children(),
        "handles a signal": [signal.getsignal(each) for each in signal.valid_signals()],
        "changes the working folder": os.getcwd(),
        "changes sys.argv": list(sys.argv),
        "sets up logging": (logging.root.level, list(logging.root.handlers)),
        "replaces a standard stream": (sys.stdin, sys.stdout, sys.stderr),
    }


def _open_files() -> list[str]:
    files = []
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            files.append(str(link.readlink()))
    return files


def _native_files() -> set[str]:
    lines = (each.split(maxsplit=5) for each in Path("/proc/self/maps").read_bytes().splitlines())
    return {os.fsdecode(each[5]) for each in lines if len(each) == 6 and b"x" in each[1] and b"/" in each[5]}


def _mentions(file: str, name: str) -> bool:
    try:
        with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(os.fsencode(name)) >= 0
    except (OSError, ValueError):
        return True


def _children() -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    return ""


@contextlib.contextmanager
def _watching_variables(read: set[str], refuse: Callable[[str], None]) -> Iterator[None]:
    """Fills `read`. It refuses an import that reads a variable of the round, or keeps a copy of them all."""
    environ: Any = type(os.environ)
    plain, copies = environ.__getitem__, list[str]()

    def get(self: Any, key: Any) -> Any:
        if isinstance(key, (str, bytes)) and not _is_listing(sys._getframe(1)):
            read.add(name := os.fsdecode(key))
            if name in ROUND_VARIABLES:
                refuse(f"it reads {name}, which differs between starts")
        value = plain(self, key)
        if key == "MNIST_RANK_CHANNEL":  # a new string each time, so its references tell whether it is kept
            copies.append(value)
        return value

    environ.__getitem__ = get
    try:
        yield
    finally:
        environ.__getitem__ = plain
    if copies:
        gc.collect()
    while copies:
        if sys.getrefcount(copies.pop()) > 1:
            refuse("it keeps a copy of the environment")


def _is_listing(caller: FrameType) -> bool:
    """Whether it goes through all variables, as `dict(os.environ)` and `os.environ.items()` do."""
    code = caller.f_code
    is_subscript = opcode.opname[code.co_code[caller.f_lasti]].startswith("BINARY_")
    return code.co_name == "__iter__" or not is_subscript
