"""Opens a listening socket without asking DNS anything."""

import contextlib
import socket

from mnist_api.failure import invalid_config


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


def stop_listening(listener: socket.socket) -> None:
    """Also wakes a thread that waits in `accept`."""
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
    listener.close()
