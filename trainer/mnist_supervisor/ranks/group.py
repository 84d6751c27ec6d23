"""A worker's ranks in one round: start them, hear them, sample them, get their stacks, and end them."""

import contextlib
import functools
import logging
import shutil
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from mnist_api.model import Json
from mnist_api.worker import Report
from mnist_runtime.channel import SOCKET_FILE, STACKS_FILE, STATE_FILE
from mnist_runtime.link import Link
from mnist_runtime.state import SharedRankState
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import Ended, Inbox, ProcessDied, wait_until
from mnist_supervisor.health.evidence import RankSample
from mnist_supervisor.health.non_finite import suspect_step
from mnist_supervisor.health.signs_of_life import SignsOfLife
from mnist_supervisor.host import is_alive, send_signal
from mnist_supervisor.peers.listener import LinkServer
from mnist_supervisor.ranks.fork_server import ForkServer, RankSlot, slots_in
from mnist_supervisor.ranks.open_files import OpenFiles
from mnist_supervisor.ranks.stacks import STACKS_SOCKET, ProcessStack, Tree, as_text, read_stacks

log = logging.getLogger(__name__)
_EXIT_SECONDS = 2.0  # for a rank that has raised to print its traceback and run its exit handlers
_HANDLER_SECONDS = 3.0  # for a rank that handles SIGTERM to save, once another has failed
_DEATH_SECONDS = 30  # a process that is inside a GPU's driver may be slow to die


class RankGroup:
    def __init__(self, config: WorkerConfig, inbox: Inbox, folder: Path, fork_server: ForkServer) -> None:
        self._inbox, self._server = inbox, fork_server
        self._folder = folder / str(config.round)
        for rank in config.ranks:
            (channel := self._folder / str(rank)).mkdir(parents=True)
            shared = SharedRankState.create(channel / STATE_FILE)
            shared.suspect_step, shared.restarts = suspect_step(config), config.restarts
            shared.seconds_before = config.account.total_seconds if config.account else 0
            (channel / STACKS_FILE).touch()
        self._channels: dict[int, LinkServer] = {}
        self._stacks_server: LinkServer | None = None
        self._reading_stacks = threading.Lock()
        self.slots = {slot.rank: slot for slot in slots_in(self._folder, config, fork_server.outputs)}
        self.shared = [slot.shared for slot in self.slots.values()]
        self.signs = {rank: SignsOfLife(config, rank, slot.shared) for rank, slot in self.slots.items()}
        self.pids: dict[int, int] = {}
        """Of the processes that were started. A command's rank may be a child of that one."""
        self.raised: dict[int, Report] = {}
        self.if_aborted: dict[int, Json] = {}
        """The error that a rank's death by SIGABRT stands for, where it has named one."""
        self.exiting: set[int] = set()
        """The ranks that have raised an error of their own, and are about to exit."""
        self.ended: set[int] = set()
        """The ranks that have come to their end without a failure."""
        self.open_files: OpenFiles | None = None
        self.is_ordered = self._are_all_gone = False
        self._exit_codes: dict[int, int] = {}
        self._signalled: set[int] = set()
        self._spares: list[int] | None = None
        fork_server.follow(self._hear_fork_server)

    def serve(self, converse: Callable[[int, Link], None]) -> None:
        """Calls `converse` for each connection that a process of a rank makes."""
        for rank, slot in self.slots.items():
            listener = socket.create_server(str(slot.channel / SOCKET_FILE), family=socket.AF_UNIX)
            self._channels[rank] = LinkServer(listener, functools.partial(converse, rank))
        listener = socket.create_server(str(self._folder / STACKS_SOCKET), family=socket.AF_UNIX)
        self._stacks_server = LinkServer(listener, self._give_stacks)

    def start(self, order: Json) -> None:
        self.is_ordered = True
        self._server.link.send("start", channels=str(self._folder), **order)

    @property
    def can_restart(self) -> bool:
        """The fork server has shown that it can start ranks."""
        return bool(self.pids) and self._server.alive

    @property
    def live(self) -> list[RankSlot]:
        return [slot for rank, slot in self.slots.items() if rank not in self._exit_codes]

    def samples(self) -> list[RankSample]:
        pids, loader = self.pids, self._server.pid if self.is_ordered else None
        ranks = [slot.rank for slot in self.live]
        samples = [self.signs[rank].sample(pids.get(rank, loader), started=bool(pids)) for rank in ranks]
        if self.open_files and self.open_files.is_freezing:  # the supervisor has stopped them itself
            return [each._replace(stopped=False, stopped_child="") for each in samples]
        return samples

    def stacks(self, *, thaw: bool) -> dict[int, list[ProcessStack]]:
        """Of each live rank's processes. Only with `thaw` does a stopped one go on, which lets it answer."""
        with self._reading_stacks:
            if self.pids:
                trees = {
                    slot.rank: Tree(self.pids[slot.rank], slot.channel / STACKS_FILE, slot.shared)
                    for slot in self.live
                }
            else:  # the fork server still loads for them, or has not been asked to
                loader = Tree(self._server.pid, self._server.stacks_file, None)
                trees = {slot.rank: loader for slot in self.live[:1] if self.is_ordered}
            return read_stacks(trees, thaw=thaw)

    def log_stacks(self) -> None:
        for rank, processes in self.stacks(thaw=True).items():
            log.info("stacks of rank %d:\n%s", rank, as_text(processes) or "none, as it has ended")

    def _give_stacks(self, link: Link) -> None:
        found = self.stacks(thaw=False).items()
        link.send(
            "stacks", processes=[{"rank": rank, **each._asdict()} for rank, tree in found for each in tree]
        )

    # Files that a killed rank was writing

    def look_at_open_files(self, *, about_to_kill: bool = False) -> None:
        if self.open_files:
            pids = {*self.pids.values(), *(shared.pid for shared in self.shared)} - {0}
            self.open_files.look(pids, about_to_kill=about_to_kill)

    def cut_off_files(self) -> set[str]:
        codes = self._exit_codes.copy()
        succeeded = not self._was_stopped and list(codes.values()) == [0] * len(self.slots)
        if succeeded or not self.open_files:
            return set()
        exited = {self.pids[rank] for rank, code in codes.items() if code >= 0}
        return self.open_files.cut_off(exited.union(*(signs.leaving for signs in self.signs.values())))

    # Ending

    @property
    def _was_stopped(self) -> bool:
        return any(shared.stop_requested for shared in self.shared)

    @property
    def have_ended(self) -> bool:
        # A shell dies of SIGTERM at once, while the script that it started is still saving.
        return len(self.ended) == len(self.slots) and not (
            self._was_stopped and any(map(self._lives_on, self._exit_codes.copy()))
        )

    def _lives_on(self, rank: int) -> bool:
        return is_alive(self.slots[rank].shared.pid or -self.pids[rank])

    def terminate(self) -> None:
        """Sends SIGTERM, once, to each rank that does not look at `stop_requested`."""
        self.look_at_open_files()
        for slot in self.live:
            rank, shared = slot.rank, slot.shared
            if (pid := self.pids.get(rank)) and rank not in self._signalled and not shared.handles_stop:
                self._signalled.add(rank)
                # Not the whole group where the script is known: it would die of its loader's death.
                for target in {pid, shared.pid} if shared.pid and is_alive(shared.pid) else {-pid}:
                    send_signal(target, signal.SIGTERM)

    def let_exit(self, *, terminate: bool) -> None:
        """Gives the ranks that have raised, and then with `terminate` the others, a moment to exit."""

        def signalled_are_gone() -> bool:
            self.look_at_open_files()  # a handler may close one, or open one
            return self._are_all_gone or not any(
                is_alive(self.pids[rank]) or self._lives_on(rank) for rank in self._signalled
            )

        wait_until(lambda: self.exiting <= self._exit_codes.keys(), _EXIT_SECONDS)
        if terminate:
            self.terminate()
            wait_until(signalled_are_gone, _HANDLER_SECONDS)

    def await_messages_of_the_dead(self, seconds: float) -> None:
        dead = [
            each for rank, each in self._channels.items() if self._are_all_gone or rank in self._exit_codes
        ]
        wait_until(lambda: not any(channel.links for channel in dead), seconds)

    def kill(self, *, strays: bool) -> None:
        self.look_at_open_files(about_to_kill=True)
        self._server.link.send("kill")
        if not self.pids:
            self._server.kill()
            return
        for slot in self.live:
            send_signal(self.pids[slot.rank], signal.SIGKILL)
        if not self._are_all_gone:
            send_signal(self._server.pid, signal.SIGCONT)
            wait_until(lambda: self._are_all_gone, 1, self._kill_strays if strays else None)

    def close(self) -> bool:
        """Whether new ranks can start: every process is gone, and with it its GPU memory."""
        for channel in self._channels.values():
            channel.close()
        if self._stacks_server:
            self._stacks_server.close()
        if not self.can_restart:
            return False
        wait_until(lambda: self._are_all_gone, _DEATH_SECONDS, self._kill_strays)
        shutil.rmtree(self._folder, ignore_errors=True)
        return self._are_all_gone and self._server.alive

    def _kill_strays(self) -> None:
        """Those that have left their rank's process group."""
        import psutil

        if self._spares is None:  # the fork server has yet to name them
            return
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._server.pid).children():
                for process in [] if child.pid in self._spares else [*child.children(recursive=True), child]:
                    send_signal(process.pid, signal.SIGKILL)

    def _hear_fork_server(self, message: Json) -> None:
        match message["kind"]:
            case "started":
                self.pids = {int(rank): pid for rank, pid in message["pids"].items()}
                for remark in message["remarks"]:
                    log.info(remark)
            case "killing":
                self._spares = message["spares"]
            case "ended":
                self._inbox.put(Ended(Report.model_validate(message["report"])))
            case "died":
                self._exit_codes[message["rank"]] = message["code"]
                self._inbox.put(ProcessDied(message["rank"], message["code"]))
            case "reaped":
                self._are_all_gone = True
            case "exited":
                self._are_all_gone = True
                self._inbox.put(ProcessDied(None, message["code"]))
