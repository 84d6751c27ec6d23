"""A spare's life. It is the rank's own command, started early and held up in `sitecustomize`.

So Python itself goes on to run the script, with the flags, the `__main__` and the arguments of a cold start.

| message | from | meaning |
| ready | the spare | Its imports are done. With the first that it left out, and why |
| wake | the fork server | Become the rank, with these variables of the round |
"""

import contextlib
import fcntl
import importlib
import json
import os
import select
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from mnist_runtime.files import open_hook
from mnist_runtime.files.scope import scope
from mnist_runtime.spares import IMPORTING_NAME, LINK_VARIABLE, READY_NAME, ROUND_VARIABLES
from mnist_runtime.spares.ahead import ImportsAhead, NotAhead
from mnist_runtime.spares.held import HeldImports
from mnist_runtime.spares.modules import attached_session, stamp
from mnist_runtime.spares.notes import Notes

_PAUSE_FACTOR = 4
_LOOK_SECONDS = 0.02
_LONGEST_PAUSE = 1.0


class Spare:
    def __init__(self, notes: Notes, link: int, variables: dict[str, str]) -> None:
        """`variables` are those that the process was started with."""
        self._notes, self._link, self._variables = notes, link, variables
        self._folder, self._executable = os.getcwd(), sys.executable
        self._command = [sys.executable, *sys.orig_argv[1:]]
        self._streams = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 3) for each in (1, 2)]
        self._seconds, self._next_look = _seconds_of_core(), 0.0
        os.set_inheritable(link, False)

    def wait(self) -> HeldImports:
        """Returns as a rank."""
        with _standing_by():
            ahead, project, left_out = self._import_ahead()
            with contextlib.suppress(OSError):
                os.write(self._link, json.dumps({"kind": "ready", "left_out": left_out}).encode() + b"\n")
                Path("/proc/self/comm").write_text(READY_NAME)
            with os.fdopen(self._link, "rb") as link:
                if not (line := link.readline()):
                    os._exit(0)
        self._take_round(json.loads(line)["variables"])
        edited = next((path for path, was in project.items() if stamp(path) != was), None)
        if changed := edited or ahead.changed_file():
            self._start_cold(f"{changed} has changed")
        importlib.invalidate_caches()
        return HeldImports(ahead.held, self._give_up)

    def _import_ahead(self) -> tuple[ImportsAhead, dict[str, list[int] | None], list[str] | None]:
        """Also returns the project's files that decided the imports, and what was left out."""
        ahead, refusals, left_out = ImportsAhead(self._give_way), self._notes.refusals(), None
        project: dict[str, list[int] | None] = {}
        with open(os.devnull, "wb") as nowhere:
            for each in (1, 2):
                os.dup2(nowhere.fileno(), each)
        for note in self._notes.imports():
            if why := refusals.get(note["module"]) or ahead.obstacle(note):
                left_out = [note["module"], why]
                break
            project |= note["files"]
            try:
                ahead.add(note)
            except (NotAhead, Exception) as error:
                why = str(error) if isinstance(error, NotAhead) else f"it cannot be followed: {error!r}"
                self._notes.refuse(note["module"], why)
                os.set_inheritable(self._link, True)
                self._begin_again()
        ahead.hide()
        self._restore_streams()
        return ahead, project, left_out

    def _give_way(self) -> None:
        """Pauses as far as others have wanted its core. It takes an idle one, or a sixth of a busy one.

        A lower priority could not be raised again without privileges.
        """
        if time.monotonic() >= self._next_look:
            self._notes.show_progress()
            seconds = [now - last for now, last in zip(_seconds_of_core(), self._seconds, strict=True)]
            pause = min(_PAUSE_FACTOR * min(seconds), _LONGEST_PAUSE)
            select.select([self._link], [], [], pause)  # which ends when the rank is needed
            self._seconds, self._next_look = _seconds_of_core(), time.monotonic() + _LOOK_SECONDS

    def _take_round(self, variables: dict[str, str]) -> None:
        os.chdir(self._folder)
        os.environ.update(variables)
        self._variables |= variables
        del self._variables[LINK_VARIABLE]
        open_hook.SETTINGS = variables[open_hook.VARIABLE]
        scope.cache_clear()  # an import may have written a file
        _correct_first_environment(variables)

    def _give_up(self, module: str, doubt: str) -> NoReturn:
        self._notes.refuse(module, doubt)
        why = f"{module} was imported ahead, but {doubt}"
        if attached_session():  # its peers would wait for it in vain
            print(f"this start cannot go on, and the next will be cold: {why}", file=sys.stderr, flush=True)
            os._exit(1)
        self._start_cold(why)

    def _start_cold(self, why: str) -> NoReturn:
        self._restore_streams()
        os.write(2, os.fsencode(f"rank {self._variables.get('RANK')} starts cold: {why}\n"))
        self._begin_again()

    def _begin_again(self) -> NoReturn:
        self._restore_streams()
        os.chdir(self._folder)
        os.execve(self._executable, self._command, self._variables)

    def _restore_streams(self) -> None:
        for number, (stream, first) in enumerate(
            zip((sys.stdout, sys.stderr), self._streams, strict=True), 1
        ):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
            os.dup2(first, number)


@contextlib.contextmanager
def _standing_by() -> Iterator[None]:
    """Under its own name, and as the first that the kernel kills for memory."""
    before = {}
    for name, value in (("comm", IMPORTING_NAME), ("oom_score_adj", "1000")):
        with contextlib.suppress(OSError):
            file = Path("/proc/self", name)
            before[file] = file.read_text().rstrip("\n")
            file.write_text(value)
    yield
    for file, value in before.items():
        with contextlib.suppress(OSError):
            file.write_text(value)


def _seconds_of_core() -> tuple[float, float]:
    """How long this thread has had one, and how long it has waited for one."""
    try:
        ran, waited, _ = Path("/proc/self/schedstat").read_bytes().split()
        return int(ran) / 1e9, int(waited) / 1e9
    except (OSError, ValueError):
        return 0, 0


def _correct_first_environment(variables: dict[str, str]) -> None:
    """/proc/PID/environ shows the memory in which the process got its variables, and tools go by that.

    Those of the round come last. They and all after them are set anew first, so that nothing points there.
    """
    with contextlib.suppress(OSError, ValueError, IndexError, StopIteration):
        end = int(Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()[48])
        entries = [os.fsdecode(each) for each in Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]]
        first = next(at for at, each in enumerate(entries) if each.partition("=")[0] in ROUND_VARIABLES)
        room = sum(len(os.fsencode(each)) + 1 for each in entries[first:])
        tail = dict(each.split("=", 1) for each in entries[first:]) | variables
        del tail[LINK_VARIABLE]
        os.environ.update({name: os.environ[name] for name in tail if name in os.environ})
        if len(text := os.fsencode("".join(f"{name}={value}\0" for name, value in tail.items()))) <= room:
            with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), text.ljust(room, b"\0"), end - room)
