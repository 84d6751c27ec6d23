"""Sees each import of a library by a rank's script, up to its first step, and notes it for the next spare.

In a process that was a spare, it also hands over the imports that are held.
"""

import _thread
import contextlib
import importlib._bootstrap
import opcode
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from mnist_runtime.spares import circumstances
from mnist_runtime.spares.circumstances import Circumstances, Growth
from mnist_runtime.spares.modules import Bindings, Owner, attached_session, file_of, names_in, owner_of, stamp
from mnist_runtime.spares.notes import Note, Notes

if TYPE_CHECKING:
    from mnist_runtime.spares.held import HeldImports

Load = Callable[[], Any]
_IMPORT_STATEMENTS = (opcode.opmap["IMPORT_NAME"], opcode.opmap["IMPORT_FROM"])
_machinery: Any = importlib._bootstrap


def intercept_imports(hook: Callable[[str, Load], Any]) -> Callable[[], None]:
    """Has `hook` load each module that is not in sys.modules. Returns the function that ends this.

    A finder would not learn when an import is over, nor could it hand over a module without changing it.
    """
    plain = _machinery._find_and_load

    def find_and_load(name: str, *others: Any) -> Any:
        return hook(name, as_machinery(lambda: plain(name, *others)))

    def end() -> None:
        if _machinery._find_and_load is find_and_load:
            _machinery._find_and_load = plain

    _machinery._find_and_load = as_machinery(find_and_load)
    return end


def as_machinery(function: Any) -> Any:
    """Has tracebacks, warnings and torch.compile pass over its frames, as they do over importlib's."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


class ImportWatch:
    def __init__(self, notes: Notes, held: "HeldImports | None" = None) -> None:
        self._notes, self._held = notes, held
        self._main = (os.getpid(), _thread.get_ident())
        self._is_noting, self._is_inside = True, False
        self._bindings, self._seen = Bindings(), set[str]()
        self._owners: dict[str, Owner | None] = {}
        self._project_files: dict[str, list[int] | None] = {}
        self._finders = list(sys.meta_path)
        self._last, self._generators = Circumstances.now(), circumstances.generator_states()
        self._used_generators: set[str] = set()
        self._see_new_modules()
        notes.forget_imports()
        self._end = intercept_imports(self._import)

    @as_machinery
    def _import(self, name: str, load: Load) -> Any:
        if name in sys.modules:
            return load()
        with _uncompiled():
            owner = self._owner_if_noted(name)
            note = self._begin(name) if owner == "library" else None
            if self._held and (rebindings := self._held.hand_over(name, note)) is not None and note:
                self._bindings.expect(rebindings)
                self._see_new_modules()
        if owner not in ("library", "python"):
            return load()
        self._is_inside, has_failed = True, True
        try:
            module, has_failed = load(), False
            return module
        finally:
            self._is_inside = False
            with _uncompiled():
                self._finish(note, has_failed) if note else self._see_new_modules()

    def _owner_if_noted(self, name: str) -> Owner | None:
        if self._is_inside or self._main != (os.getpid(), _thread.get_ident()):
            return None
        if self._is_noting and _has_taken_a_step():
            self._is_noting, self._bindings = False, Bindings()
        if not self._is_noting and not self._held:
            self._end()
        return owner_of(name) if self._is_noting else None

    def _begin(self, name: str) -> Note | None:
        """`strict` is for a statement of the script's, before it has met its peers or started any thread."""
        strict = _is_in_import_statement() and not _thread._count()
        try:
            now, last = Circumstances.now(), self._last
        except OSError:  # its working folder is gone
            self._is_noting = False
            return None
        states = circumstances.generator_states()
        self._used_generators |= {each for each in states if states[each] != self._generators.get(each)}
        self._generators = states
        # It takes 10 ms, and no patch of a library changes how ours are imported.
        changes = [] if self._held and self._held.is_only_ours(name) else self._bindings.take_changes()
        patches = [each for each in changes if circumstances.is_patch(each, strictly=strict)]
        obstacle = f"{patches[0]} is patched before it" if patches else self._obstacle(strict)
        if main := file_of(sys.modules.get("__main__")):
            self._project_files.setdefault(main, stamp(main))
        files, self._project_files = self._project_files, {}
        return {
            "module": name,
            "pid": self._main[0],
            "strict": strict,
            "obstacle": obstacle,
            "is_scripts_doing": strict or any(circumstances.is_scripts(each.new) for each in patches),
            "main": main,
            "files": files,
            "used_generators": sorted(self._used_generators),
            "variables": circumstances.changes(last.variables, now.variables),
            "path": Growth.between(last.path, now.path),
            "arguments": now.arguments,
            "folder": now.folder,
            "logging": now.logging,
        }

    def _obstacle(self, strict: bool) -> str | None:
        """What else the script has done since the last import that a spare cannot do too."""
        stand_ins = self._see_new_modules()
        if default := circumstances.torch_defaults():
            return f"the script sets torch's default {default} before it"
        if strict and stand_ins:
            return f"the script sets sys.modules[{stand_ins[0]!r}] before it"
        if strict and sys.meta_path != self._finders:
            return "the script adds an import hook before it"
        return None

    def _finish(self, note: Note, has_failed: bool) -> None:
        known = len(self._bindings)
        self._see_new_modules()
        if len(self._bindings) > known:  # so a library's code has run
            self._bindings.take_changes()
            note["obstacle"] = note["obstacle"] or ("it fails halfway" if has_failed else None)
        self._finders, self._generators = list(sys.meta_path), circumstances.generator_states()
        with contextlib.suppress(OSError):
            self._last = Circumstances.now()
        self._notes.add_import(note | {"fails": has_failed})

    def _see_new_modules(self) -> list[str]:
        """Returns the names of those that no file stands behind."""
        stand_ins = []
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            if (top := name.partition(".")[0]) not in self._owners:
                self._owners[top] = owner_of(top)
            module, owner = sys.modules.get(name), self._owners[top]
            if top in ("__main__", "__mp_main__", "sitecustomize", "mnist_runtime", "mnist_launchers"):
                continue
            if owner == "project":
                self._project_files |= {file: stamp(file)} if (file := file_of(module)) else {}
                continue
            self._bindings.add(module)
            if owner != "python" and getattr(names_in(module).get("__spec__"), "name", None) != name:
                stand_ins.append(name)
        return stand_ins


def _has_taken_a_step() -> bool:
    return (session := attached_session()) is not None and session.shared.figure(
        "first_step_time"
    ) is not None


def _is_in_import_statement() -> bool:
    """Whether the innermost code of the script's is at one. If not, a library's function imports late."""
    from_python = os.path.dirname(os.__file__)
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        file, name = frame.f_code.co_filename, frame.f_globals.get("__name__")
        if file.startswith(("<frozen ", from_python)) or not isinstance(name, str):
            continue
        if name == "__main__" or owner_of(name) == "project":
            return frame.f_code.co_code[frame.f_lasti] in _IMPORT_STATEMENTS
    return False


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """torch.compile must not trace the watch."""
    frames = names_in(sys.modules.get("torch._C._dynamo.eval_frame"))
    switch = frames.get("set_eval_frame", lambda _: None)
    compiler = switch(None)
    try:
        yield
    finally:
        switch(compiler)
