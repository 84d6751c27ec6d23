"""In the fork server: keeps a spare process for each rank of a script, and makes it the rank at a restart.

mnist_runtime/spares/ is the spare's own side.
"""

import contextlib
import math
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mnist_api import launchers
from mnist_api.model import Json
from mnist_runtime.link import Link
from mnist_runtime.spares import FOLDER_VARIABLE, LINK_VARIABLE, ROUND_VARIABLES
from mnist_runtime.spares.modules import stamp
from mnist_runtime.spares.notes import IMPORTS_FILE, Notes
from mnist_supervisor import host
from mnist_supervisor.ranks.fork_server import RankSlot

SWITCH_VARIABLE = "MNIST_WARM_RESTARTS"
WARM_LINE = "starting warm, with the script's libraries imported ahead"
Process = subprocess.Popen[bytes]
Variables = dict[str, str]
Start = Callable[[RankSlot, Json, Variables, tuple[int, ...]], Process]
"""Starts a rank's command with these variables, and leaves these descriptors open in it."""
_DELAY_SECONDS = 3  # of training, so that a short run never pays for spares
_LOOK_SECONDS = 0.2
_STUCK_SECONDS = 5
_RETRY_SECONDS = 60
_ROOM_FOR_VALUES = 256
_USUAL_BYTES = 512 << 20  # of a spare with torch and transformers, without the files that it shares
_RESERVE_SHARE, _MOST_RESERVE = 0.25, 16 << 30
_PYTHON = re.compile(r"python[\d.]*")


@dataclass
class _Spare:
    process: Process
    link: Link
    variables: Variables

    @property
    def is_alive(self) -> bool:
        """It does not reap, which the fork server does."""
        try:
            return not os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False


@dataclass
class _Round:
    slots: list[RankSlot]
    order: Json
    variables: dict[int, Variables]
    """Of each rank."""
    files: dict[str, list[int] | None]
    """Those that a launcher may have read."""
    pids: dict[int, int] = field(default_factory=dict)
    why_cold: str | None = None
    """Why the next round would have no spares."""
    next_try: float = 0
    is_over: bool = False


class Spares:
    def __init__(self, folder: Path, start: Start) -> None:
        self._folder, self._start = folder, start
        self._spares: dict[int, _Spare] = {}
        self._round: _Round | None = None
        self._lock = threading.RLock()
        # It lives as long as the process, since the kernel kills a child when the thread that made it ends.
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    def start_ranks(
        self, slots: list[RankSlot], order: Json, variables: dict[int, Variables]
    ) -> tuple[list[Process], list[str]]:
        """Warm where that is possible. Also returns lines for the log."""
        with self._lock:
            last, self._round = self._round, _Round(slots, order, variables, _launcher_files(order))
            if why_never := _why_never(order):
                self._round.why_cold, self._round.next_try = why_never, math.inf
            why_cold = last and self._why_cold(last, self._round)
            if why_cold:
                self._dismiss()
            spares, self._spares = self._spares, {}
            left_out = _left_out(spares)
            processes = [self._start_rank(slot, spares.get(slot.rank), self._round) for slot in slots]
            self._round.pids = {slot.rank: each.pid for slot, each in zip(slots, processes, strict=True)}
            if not self._round.why_cold and self._keeper.ident is None:
                self._keeper.start()
        if why_cold:
            return processes, [f"starting cold: {why_cold}"]
        return processes, [WARM_LINE, *left_out] if last else []

    def pids(self) -> set[int]:
        """For the end of a round, so it also keeps further spares from being started in that."""
        with self._lock:
            assert self._round
            self._round.is_over = True
            return {each.process.pid for each in self._spares.values()}

    def _start_rank(self, slot: RankSlot, spare: _Spare | None, now: _Round) -> Process:
        variables = now.variables[slot.rank]
        if spare:
            spare.link.send("wake", variables={name: variables[name] for name in ROUND_VARIABLES})
            spare.link.close()
            return spare.process
        if not now.why_cold:
            (folder := self._notes(slot.rank).folder).mkdir(parents=True, exist_ok=True)
            variables = variables | {FOLDER_VARIABLE: str(folder)}
        return self._start(slot, now.order, variables, ())

    def _why_cold(self, last: _Round, now: _Round) -> str | None:
        if last.why_cold or not self._spares:
            return last.why_cold or f"the script had not yet trained for {_DELAY_SECONDS} s"
        if (last.order["command"], last.order["folder"]) != (now.order["command"], now.order["folder"]):
            return "the command or its folder has changed"
        if changed := next((path for path in now.files if now.files[path] != last.files.get(path)), None):
            return f"{changed} has changed"
        for rank, spare in self._spares.items():
            differing = {name for name, _ in spare.variables.items() ^ now.variables[rank].items()}
            if name := min(differing - {*ROUND_VARIABLES}, default=None):
                return f"{name} has changed"
            if not spare.is_alive or host.process_state(spare.process.pid) == "stopped":
                return f"the spare process of rank {rank} has been ended or stopped"
            if not _has_spoken(spare) and self._seconds_without_progress(rank) > _STUCK_SECONDS:
                return f"the spare process of rank {rank} is stuck in an import"
        return None

    def _seconds_without_progress(self, rank: int) -> float:
        found = stamp(str(self._notes(rank).folder / IMPORTS_FILE))
        return time.time() - (found[2] / 1e9 if found else 0)

    def _notes(self, rank: int) -> Notes:
        return Notes(str(self._folder / str(rank)))

    def _keep(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                now = self._round
                assert now
                try:
                    self._look(now)
                except Exception as error:
                    self._do_without(now, f"no spare processes could be kept ({error})")

    def _look(self, now: _Round) -> None:
        if self._spares:
            if not _has_room(0):
                self._do_without(now, "memory ran short, so the spare processes were ended", _RETRY_SECONDS)
        elif time.monotonic() >= now.next_try and _has_trained(now):
            if not all(self._has_notes(rank, pid) for rank, pid in now.pids.items()):
                self._do_without(now, "the command's own process has imported no installed library")
            elif not _has_room(sum(min(_USUAL_BYTES, _resident_bytes(pid)) for pid in now.pids.values())):
                self._do_without(now, "there was no memory for spare processes", _RETRY_SECONDS)
            else:
                now.why_cold = None
                self._start_spares(now)

    def _do_without(self, now: _Round, why: str, seconds: float = math.inf) -> None:
        now.why_cold, now.next_try = why, time.monotonic() + seconds
        self._dismiss()

    def _has_notes(self, rank: int, pid: int) -> bool:
        """If so, a spare will stop in `sitecustomize` as that process did, and not run the script."""
        return any(note["pid"] == pid for note in self._notes(rank).imports())

    def _start_spares(self, now: _Round) -> None:
        for slot in now.slots:
            variables, notes = now.variables[slot.rank], self._notes(slot.rank)
            notes.show_progress()
            ours, theirs = socket.socketpair()
            with theirs:
                # Those that will change come last, where the spare can overwrite them.
                given = {name: value for name, value in variables.items() if name not in ROUND_VARIABLES}
                given |= {name: variables[name] for name in ROUND_VARIABLES}
                given[FOLDER_VARIABLE] = str(notes.folder)
                given[LINK_VARIABLE] = str(theirs.fileno()).ljust(_ROOM_FOR_VALUES)
                process = self._start(slot, now.order, given, (theirs.fileno(),))
            self._spares[slot.rank] = _Spare(process, Link(ours), variables)

    def _dismiss(self) -> None:
        """The fork server reaps them."""
        for spare in self._spares.values():
            if spare.is_alive:
                host.send_signal(-spare.process.pid, signal.SIGKILL)
            spare.process.returncode = -signal.SIGKILL  # or subprocess would wait for that number later
            spare.link.close()
        self._spares = {}


def _why_never(order: Json) -> str | None:
    """Only a Python can be started early, as it stops before the script. A shell would run its lines."""
    command, variables = order["command"], order["environment"]
    if variables.get(SWITCH_VARIABLE) == "0":
        return f"{SWITCH_VARIABLE} is 0"
    if sys.platform != "linux":
        return "spare processes need Linux"
    if not order["may_restart"]:
        return "no restart was expected"
    program = Path(order["folder"], command[0]) if os.sep in command[0] else command[0]
    first_line = b""
    with (
        contextlib.suppress(OSError),
        Path(shutil.which(program, path=variables["PATH"]) or "").open("rb") as file,
    ):
        first_line = file.readline(512)
    is_python = _PYTHON.fullmatch(Path(command[0]).name) or re.match(rb"#!.*[/ ]python[\d.]*\s*$", first_line)
    if not is_python or {"--no-python", "--no_python"} & {*command}:
        return f"{Path(command[0]).name} runs lines of its own before Python: name the Python script itself"
    return None


def _launcher_files(order: Json) -> dict[str, list[int] | None]:
    command, variables = order["command"], order["environment"]
    if not (found := launchers.find_launcher(command)) or found[0] != "accelerate":
        return {}
    cache = Path(variables.get("XDG_CACHE_HOME", "~/.cache"))
    home = os.path.expanduser(variables.get("HF_HOME", cache / "huggingface"))  # noqa: PTH111 (never raises)
    named = (word.rpartition("=")[2] for word in command if word.endswith((".yaml", ".yml", ".json")))
    paths = (str(Path(order["folder"], each)) for each in (*named, f"{home}/accelerate/default_config.yaml"))
    return {path: stamp(path) for path in paths}


def _has_trained(now: _Round) -> bool:
    firsts = [slot.shared.figure("first_step_time") for slot in now.slots]
    is_running = not (now.is_over or now.slots[0].shared.stop_requested)
    return is_running and all(each and time.time() - each >= _DELAY_SECONDS for each in firsts)


def _has_room(size: int) -> bool:
    """With a reserve for the ranks, which may want more memory faster than spares can be ended."""
    whole = host.memory_limit() or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return host.memory_available() - size > min(_RESERVE_SHARE * whole, _MOST_RESERVE)


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _has_spoken(spare: _Spare) -> bool:
    return bool(select.select([spare.link.socket], [], [], 0)[0])


def _left_out(spares: dict[int, _Spare]) -> list[str]:
    """A line for each import that some spares have stopped at."""
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, spare in spares.items():
        if (ready := _has_spoken(spare) and spare.link.receive()) and ready["left_out"]:
            ranks.setdefault(tuple(ready["left_out"]), []).append(rank)
    return [
        f"rank {first} imports {module} and what follows by itself"
        + (f", as do {len(others)} more" if others else "")
        + f": {why}"
        for (module, why), (first, *others) in ranks.items()
    ]
