"""Listens without asking DNS anything, and serves those who connect."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from mnist_api.failure import invalid_config
from mnist_runtime.link import Link


def listen(port: int, *, everywhere: bool) -> socket.socket:
    """On every IPv4 and IPv6 address, or else on loopback only."""
    try:
        if everywhere and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
            )
        return socket.create_server(("0.0.0.0" if everywhere else "127.0.0.1", port), backlog=4096)
    except OSError as error:
        raise invalid_config(
            f"cannot listen on port {port} ({error.strerror}): free it, or choose another"
        ) from None


class LinkServer:
    """Calls `converse` for each connection, in a thread of its own."""

    def __init__(self, listener: socket.socket, converse: Callable[[Link], None]) -> None:
        self._listener, self._converse, self._closed = listener, converse, False
        self.links: set[Link] = set()
        """Those that may still have messages to be handled."""
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits in `accept`
        self._listener.close()
        for link in self.links.copy():
            link.hang_up()

    def _accept(self) -> None:
        while not self._closed:
            try:
                self.links.add(link := Link(self._listener.accept()[0]))
                threading.Thread(target=self._follow, args=(link,), daemon=True).start()
            except OSError:  # the caller has already left, or descriptors are short for now
                time.sleep(0.05)

    def _follow(self, link: Link) -> None:
        self._converse(link)
        self.links.discard(link)
        link.close()
