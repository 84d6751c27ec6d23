"""The parent of a worker's ranks. It is forked before any thread, and starts them anew for each round.

| message | from | meaning |
| start, kill | the supervisor | Begin a round's ranks, and end them. They come in turns |
| started, died | the fork server | With each rank's process, and with one's exit code |
| killing | the fork server | With its children that belong to no round, and so are no strays |
| reaped | the fork server | No process of the round is left |
| ended | the fork server | Its report, if it cannot start them |
"""

import contextlib
import faulthandler
import functools
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from mnist_api.model import Json
from mnist_runtime.channel import STACKS_FILE, STACKS_SIGNAL, STATE_FILE
from mnist_runtime.link import Link
from mnist_runtime.state import SharedRankState
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.health.explanations import explain
from mnist_supervisor.scratch import Scratch
from mnist_supervisor.serve.console import log_to


@dataclass(frozen=True, kw_only=True)
class RankSlot:
    rank: int
    local_rank: int
    channel: Path
    """The folder that a RankChannel opens."""
    shared: SharedRankState
    output: int
    """This process's end of the pipe for what it prints."""


@dataclass(frozen=True)
class Started:
    ranks: dict[int, int]
    """The rank of each process."""
    remarks: Sequence[str] = ()
    """For the log."""
    spares: Callable[[], set[int]] = set
    """Gives the processes that outlast the round, once that is ending."""


StartRanks = Callable[[list[RankSlot], Json], Started]
"""Runs in the fork server, with a round's order."""
Preload = Callable[[Path, Json], StartRanks]
"""Runs in the fork server, once, and does what all rounds share.

It gets a temporary folder, and the first order if the run has code or requirements, which it must wait for.
"""


class ForkServer:
    """The supervisor's end. Make it before any thread."""

    def __init__(self, config: WorkerConfig, preload: Preload, scratch: Scratch) -> None:
        pipes = [os.pipe() for _ in config.ranks]
        self.outputs, inputs = [each[0] for each in pipes], [each[1] for each in pipes]
        self.stacks_file = scratch.channels / STACKS_FILE
        self.alive = True
        self.link, theirs = map(Link, socket.socketpair())
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.link.close()  # so that the supervisor's death closes all these for good
                for pipe in self.outputs:
                    os.close(pipe)
                _serve(config, functools.partial(preload, scratch.disk), inputs, theirs, self.stacks_file)
            finally:
                os._exit(1)
        theirs.close()
        for pipe in inputs:
            os.close(pipe)
        self._follower = threading.Thread(target=self._follow, daemon=True)

    def follow(self, on_message: Callable[[Json], None]) -> None:
        """`on_message` also gets `exited`, with the fork server's own exit code."""
        self._on_message = on_message
        if self._follower.ident is None:
            self._follower.start()

    def kill(self) -> None:
        if self.alive:
            host.send_signal(self.pid, signal.SIGKILL)

    def _hear(self) -> None:
        for message in self.link:
            self._on_message(message)

    def _follow(self) -> None:
        listener = threading.Thread(target=self._hear, daemon=True)
        listener.start()
        _, status = os.waitpid(self.pid, 0)
        self.alive = False
        listener.join(1)  # its last messages come first
        self._on_message({"kind": "exited", "code": os.waitstatus_to_exitcode(status)})


def slots_in(folder: Path, config: WorkerConfig, pipes: list[int]) -> list[RankSlot]:
    return [
        RankSlot(
            rank=rank,
            local_rank=config.first_local_rank + index,
            channel=folder / str(rank),
            shared=SharedRankState.open(folder / str(rank) / STATE_FILE),
            output=pipes[index],
        )
        for index, rank in enumerate(config.ranks)
    ]


def print_to(pipe: int) -> None:
    for descriptor in (1, 2):
        os.dup2(pipe, descriptor)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def _serve(
    config: WorkerConfig, preload: Callable[[Json], StartRanks], pipes: list[int], link: Link, stacks: Path
) -> NoReturn:
    # The supervisor decides when to stop. A Ctrl-C reaches every process of the terminal.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    host.name_process("mnist-forks")
    host.adopt_orphans()
    faulthandler.register(STACKS_SIGNAL, stacks.open("ab"), all_threads=False)
    print_to(pipes[0])
    log_to(logging.StreamHandler())
    try:
        start_ranks = None if config.spec.code or config.spec.requirements else preload({})
        while (order := link.receive()) and order["kind"] == "start":
            start_ranks = start_ranks or preload(order)
            _reap(start_ranks(slots_in(Path(order["channels"]), config, pipes), order), link)
    except BaseException as error:
        link.send("ended", report=explain(error, f"worker {config.worker}", config).to_json())
        os._exit(1)
    os._exit(0)


def _reap(started: Started, link: Link) -> None:
    """Returns once the round's processes are gone and the supervisor has ended it, or has died."""
    ranks = started.ranks
    groups = [-pid for pid in ranks]

    def end_all() -> None:
        link.receive()
        for target in (*groups, *ranks):
            host.send_signal(target, signal.SIGKILL)
        link.send("killing", spares=list(started.spares()))

    link.send("started", pids={rank: pid for pid, rank in ranks.items()}, remarks=started.remarks)
    (ender := threading.Thread(target=end_all, daemon=True)).start()
    with contextlib.suppress(ChildProcessError):
        while ranks or not _are_only_children(started.spares()):
            pid, status = os.wait()
            if (rank := ranks.pop(pid, None)) is not None:
                link.send("died", rank=rank, code=os.waitstatus_to_exitcode(status))
    groups.clear()
    link.send("reaped")
    ender.join()


def _are_only_children(spares: set[int]) -> bool:
    """Without any, `os.wait` tells when no child is left."""
    if not spares:
        return False
    import psutil

    return all(child.pid in spares for child in psutil.Process().children())
