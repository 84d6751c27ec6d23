"""The supervisor's end of each rank's channel. mnist_runtime/channel.py lists the messages."""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from mnist_runtime.channel import SOCKET_FILE, STATE_FILE
from mnist_runtime.link import Link
from mnist_runtime.state import SharedRankState
from mnist_supervisor.peers.listener import stop_listening


class Channels:
    def __init__(self, folder: Path, ranks: Iterable[int]) -> None:
        self.folder = folder
        self._listeners = {rank: _make_channel(folder / str(rank)) for rank in ranks}
        self._open: dict[Link, int] = {}
        self._closed = False

    @property
    def connected(self) -> set[int]:
        """The ranks that may still have messages to be handled."""
        return set(self._open.copy().values())

    def serve(self, converse: Callable[[int, Link], None]) -> None:
        """Calls `converse` for each connection of a rank, in a thread of its own."""

        def follow(rank: int, link: Link) -> None:
            converse(rank, link)
            del self._open[link]
            link.close()

        def accept(rank: int, listener: socket.socket) -> None:
            while not self._closed:
                try:
                    link = Link(listener.accept()[0])
                except OSError:  # the round is over, or descriptors are short for now
                    time.sleep(0.05)
                    continue
                self._open[link] = rank
                threading.Thread(target=follow, args=(rank, link), daemon=True).start()

        for rank_and_listener in self._listeners.items():
            threading.Thread(target=accept, args=rank_and_listener, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        for listener in self._listeners.values():
            stop_listening(listener)
        for link in self._open.copy():
            link.hang_up()


def _make_channel(folder: Path) -> socket.socket:
    folder.mkdir(parents=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(folder / SOCKET_FILE))
    listener.listen()
    SharedRankState.create(folder / STATE_FILE)
    return listener
