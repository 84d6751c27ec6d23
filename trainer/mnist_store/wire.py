"""The connection between a worker and the server of its run's claim.

A frame is four bytes of length and then that many bytes. A message is a frame of JSON. The server speaks
first, with its version and a challenge, so the run's token never crosses the network.
"""

import hmac
import json
import socket
from collections.abc import Iterable, Iterator

from mnist_api.model import Json

VERSION = 1
BLOCK_BYTES = 256 << 10  # stays in the processor's cache between the network and the file
_LARGEST_FRAME = 1 << 30
# A dead node is silent, and so is a disk that syncs. Only the kernel's probes tell them apart.
_PROBING = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 15_000}


def proof(token: str, challenge: str) -> str:
    return hmac.new(token.encode(), challenge.encode(), "sha256").hexdigest()


class WireError(Exception):
    """The connection has failed. It is no OSError, which would be taken for a fault of the disk."""


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _PROBING.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def say(self, **message: object) -> None:
        content = json.dumps(message).encode()
        self.send(len(content).to_bytes(4) + content)

    def hear(self, most: int = _LARGEST_FRAME) -> Json:
        if (size := self._length()) > most:
            raise WireError("the message is too long")
        try:
            return dict(json.loads(self.receive(size)))
        except (ValueError, TypeError):
            raise WireError("the message cannot be read") from None

    def send_content(self, pieces: Iterable[bytes]) -> None:
        """An empty frame ends it, so that content which is cut off never counts as whole."""
        for piece in pieces:
            view = memoryview(piece).cast("B")
            for at in range(0, len(view), _LARGEST_FRAME):
                frame = view[at : at + _LARGEST_FRAME]
                self.send(len(frame).to_bytes(4))
                self.send(frame)
        self.send(bytes(4))

    def content(self) -> Iterator[memoryview]:
        """Each block is valid until the next is asked for."""
        buffer = memoryview(bytearray(BLOCK_BYTES))
        while left := self._length():
            while left:
                self.fill(block := buffer[:left])
                left -= len(block)
                yield block

    def send(self, content: bytes | memoryview) -> None:
        view = memoryview(content)
        try:
            while view:  # not sendall, whose timeout is for the whole
                view = view[self.socket.send(view) :]
        except OSError as error:
            raise WireError(error.strerror or str(error)) from None

    def receive(self, size: int) -> bytes:
        self.fill(memoryview(content := bytearray(size)))
        return bytes(content)

    def fill(self, buffer: memoryview) -> None:
        try:
            while buffer:
                if not (count := self.socket.recv_into(buffer)):
                    raise WireError("the connection was closed")
                buffer = buffer[count:]
        except OSError as error:
            raise WireError(error.strerror or str(error)) from None

    def _length(self) -> int:
        return int.from_bytes(self.receive(4))
