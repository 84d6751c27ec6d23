"""Imports that are done but hidden. Each is handed over when the script asks for one of its modules."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from mnist_runtime.spares import ROUND_VARIABLES, circumstances
from mnist_runtime.spares.circumstances import Changes, Circumstances, Growth
from mnist_runtime.spares.modules import Rebinding, attached_session
from mnist_runtime.spares.notes import Note

_CIRCUMSTANCES = {
    "path": "sys.path",
    "arguments": "sys.argv",
    "folder": "the working folder",
    "logging": "the set-up of logging",
}


class HeldImport:
    """One import of the script's, with all that it imported in turn, and what it did to the process."""

    def __init__(self, note: Note, before: Circumstances) -> None:
        self.name: str = note["module"]
        self.is_strict: bool = note["strict"]
        self.before = before
        self.modules: dict[str, Any] = {}
        self.variables_read: set[str] = set()
        self.variables_set: Changes = {}
        self.rebindings: list[Rebinding] = []
        """Of names in what was imported before."""
        self.generators: dict[str, tuple[bytes, bytes]] = {}
        """Of those that it drew from or seeded, the state before and after."""
        self.path = self.filters = Growth([], [])

    def hide(self) -> None:
        """Later imports first. Variables and lists are put back for all at once."""
        for name, (before, _) in self.generators.items():
            circumstances.set_generator_state(name, before)
        for each in self.rebindings:
            each.bind(each.old)
        for name in self.modules:
            sys.modules.pop(name, None)

    def show(self) -> None:
        sys.modules.update({name: each for name, each in self.modules.items() if name not in sys.modules})
        for each in self.rebindings:
            each.bind(each.new)
        for name, (_, after) in self.generators.items():
            circumstances.set_generator_state(name, after)
        circumstances.set_variables(self.variables_set)
        self.path.repeat_in(sys.path)
        self.filters.repeat_in(warnings.filters)  # type: ignore[arg-type]
        warnings._filters_mutated()  # type: ignore[attr-defined]

    def doubt(self) -> str | None:
        """Why importing it now might turn out differently."""
        now = Circumstances.now()
        differing = circumstances.changes(self.before.variables, now.variables).keys() - {*ROUND_VARIABLES}
        # What native code reads cannot be seen, so any variable counts while the rank can still begin again.
        strictly = self.is_strict and not attached_session()
        if name := min(differing if strictly else differing & self.variables_read, default=None):
            return f"{name} has another value than at the last start"
        for field, what in _CIRCUMSTANCES.items() if strictly else ():
            if getattr(now, field) != getattr(self.before, field):
                return f"{what} is not as at the last start"
        if patched := next((each for each in self.rebindings if each.current is not each.old), None):
            return f"both it and the script set {patched}"
        states = circumstances.generator_states() if self.generators else {}
        if name := next((name for name, each in self.generators.items() if states[name] != each[0]), None):
            return f"both it and the script use {name}'s generator"
        return None


class HeldImports:
    def __init__(self, imports: list[HeldImport], give_up: Callable[[str, str], NoReturn]) -> None:
        """`give_up` gets a module and a doubt."""
        self._waiting, self._give_up = imports, give_up
        self._holders = {name: each for each in imports for name in each.modules}
        self._pid, self._lock = os.getpid(), threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._holders)

    def hand_over(self, name: str, note: Note | None) -> list[Rebinding] | None:
        """Puts that module into sys.modules, if it is held. Earlier imports come too, as it may use them."""
        if name not in self._holders:
            return None
        rebindings = []
        is_rank = os.getpid() == self._pid  # and not a fork of it, which cannot begin again
        with self._lock:
            while name in self._holders:
                held = self._waiting[0]
                if is_rank and (doubt := self._doubt(held, name, note)):
                    self._give_up(held.name, doubt)
                self._waiting.pop(0).show()
                rebindings += held.rebindings
                for each in held.modules:
                    del self._holders[each]
        return rebindings

    def is_only_ours(self, name: str) -> bool:
        """Whether that module is the next to be handed over, and no library's module comes with it."""
        modules = self._waiting[0].modules
        return name in modules and all(each.startswith("mnist_runtime.") for each in modules)

    def _doubt(self, held: HeldImport, asked: str, note: Note | None) -> str | None:
        # A library that imports within a context of its own does not mean the import to depend on that.
        if note and note["obstacle"] and note["is_scripts_doing"]:
            return str(note["obstacle"])
        is_a_library = any("." not in name for name in held.modules)
        if note and note["strict"] and held.is_strict and is_a_library and self._holders[asked] is not held:
            return f"the script imports {asked} before it, unlike at the last start"
        return held.doubt()
