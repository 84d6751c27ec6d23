"""What connects a rank to its supervisor: a folder of a few files, so that it survives any exec.

Messages are handled in the order in which they were sent. Ranks never write to the run's storage.

| message | the rank |
| missing | asks which workers have not come yet |
| loop | asks, before it trains, for the other workers' address, when to save, and the checkpoint to resume |
| open | asks what the run's folder holds, and then accepts that, if it must check that first |
| fetch, restored | asks for a file of that checkpoint, and no longer needs those files |
| ready, compiled | has the run's folder, and has filled torch.compile's cache |
| room, piping, staged | asks for a folder for its part of a save, has made a pipe in it, and has filled it |
| staging | asks for a folder for the files of its result |
| logged, history, noted | has numbers of its own, whole rows of the history, or notes for checking a resume |
| publish | waits until all that it has handed over is stored, with the result if it has one |
| diverged | has weights that are not finite, and waits to be killed |
| may_abort | names the error that its death by SIGABRT would stand for |
| raised, leaving, done | has failed, has begun to exit, or has ended and waits to be killed |
"""

import contextlib
import faulthandler
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, NamedTuple

from mnist_runtime.errors import RunError, describe
from mnist_runtime.link import Json, Link
from mnist_runtime.state import SharedRankState
from mnist_runtime.waits import CHANNEL_THREAD, LIVENESS_THREAD, WaitMonitor

CHANNEL_VARIABLE: Final = "MNIST_RANK_CHANNEL"
TRIAL_VARIABLE: Final = "MNIST_TRIAL"
"""Holds the plan of `mnist-train verify` for a rank, as JSON."""
STEPS_WITHOUT_LOOP: Final = 200
"""After so many outside steps(), `verify` ends a script."""
TRAINS_ON_FILE: Final = "trains-on"
"""In the plan's folder, if those came after a loop."""
STATE_FILE: Final = "state"
SOCKET_FILE: Final = "socket"
STACKS_FILE: Final = "stacks"
PAYLOAD_FILE: Final = "payload"
"""Of rank 0's staged files, the one that is stored inside the checkpoint's own file and not beside it."""
# Scripts have their own uses for SIGUSR1 and SIGUSR2, where there is anything else to choose.
STACKS_SIGNAL: Final = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
_HEARTBEAT_SECONDS = 0.2  # as often as the supervisor looks
_ANSWER_SECONDS = 5


def connect(folder: Path) -> Link:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(folder / SOCKET_FILE))
    return Link(connection)


def tell_exception(error: BaseException) -> None:
    """From any process of a rank. It returns once the supervisor knows, so it comes before the exit."""
    with contextlib.suppress(KeyError, OSError):
        link = connect(Path(os.environ[CHANNEL_VARIABLE]))
        link.socket.settimeout(_ANSWER_SECONDS)
        link.send("raised", asks=True, pid=os.getpid(), exits=True, error=describe(error))
        link.receive()
        link.close()


class Room(NamedTuple):
    """For a rank's part of a save."""

    folder: Path | None
    """None if a snapshot does not fit. It may have the files of an earlier part."""
    needs_pipe: bool
    fits_copy: bool


class RankChannel:
    """Makes this process the rank: it shows signs of life, gives its stacks, and ends with its supervisor."""

    def __init__(self, folder: Path, on_heartbeat: Callable[[], None]) -> None:
        """`on_heartbeat` is called five times a second, in another thread."""
        self.shared = SharedRankState.open(folder / STATE_FILE)
        self._on_heartbeat = on_heartbeat
        self._link = connect(folder)
        self._asking = threading.Lock()
        self._answers: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._stacks = (folder / STACKS_FILE).open("ab")
        # Forked children inherit this. A signal handler cannot safely read other threads while they run.
        faulthandler.register(STACKS_SIGNAL, self._stacks, all_threads=False)
        self._waits = WaitMonitor(self.shared)
        self.shared.pid = os.getpid()
        threading.Thread(target=self._show_life, name=LIVENESS_THREAD, daemon=True).start()
        threading.Thread(target=self._listen, name=CHANNEL_THREAD, daemon=True).start()

    def tell(self, kind: str, **fields: Any) -> None:
        self._link.send(kind, **fields)

    def ask(self, kind: str, **fields: Any) -> Json:
        with self._asking:
            self._link.send(kind, asks=True, **fields)
            answer = self._answers.get()
        if answer["kind"] == "error":
            raise RunError(answer["reason"], answer["message"])
        return answer

    def staging_folder(self, size: int) -> Path:
        """A new one for about this many bytes, in memory where they fit. The supervisor removes it."""
        return Path(self.ask("staging", size=size)["path"])

    def part_folder(
        self, size: int, *, snapshot: bool, copy_size: int | None = None, alone: bool = False
    ) -> Room:
        """`copy_size` is the memory that a copy would take, from a rank that can also use a pipe.

        It leaves room for as much from the worker's other ranks, unless this one saves `alone`.
        """
        room = self.ask("room", size=size, snapshot=snapshot, copy_size=copy_size, alone=alone)
        return Room(room["path"] and Path(room["path"]), room["needs_pipe"], room["fits_copy"])

    def fits_copy(self, size: int) -> bool:
        """Whether there is memory for so many bytes from each of the worker's ranks."""
        return bool(self.ask("memory", size=size)["fits_copy"])

    def _show_life(self) -> None:
        shared = self.shared
        while True:
            shared.heartbeat += 1
            if shared.stacks_asked:
                faulthandler.dump_traceback(self._stacks)
                shared.stacks_asked = False
            self._waits.look()
            time.sleep(_HEARTBEAT_SECONDS)
            self._on_heartbeat()

    def _listen(self) -> None:
        for answer in self._link:
            self._answers.put(answer)
        os._exit(1)
