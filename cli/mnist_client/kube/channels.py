"""A command's input, output and exit code, which the API server sends through one WebSocket."""

import io
import json
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

import websocket

from mnist_api.errors import MnistError
from mnist_client.kube.connection import ClusterError

PROTOCOLS = ["v5.channel.k8s.io", "v4.channel.k8s.io"]
# The first byte of a message.
_INPUT, _OUTPUT, _ERRORS, _EXIT, _CLOSE = 0, 1, 2, 3, 255
_PIECE_BYTES = 1 << 16


class Channels(io.RawIOBase):
    """Reading gives the output, and raises at its end if the command has failed."""

    def __init__(self, socket: websocket.WebSocket) -> None:
        self._socket, self._output, self._errors, self._ended = socket, b"", b"", False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output and not self._ended:
            self._receive()
        piece, self._output = self._output[: len(buffer)], self._output[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)

    def write(self, content: Any) -> int:
        try:
            for first in range(0, len(content), _PIECE_BYTES):
                self._socket.send_binary(bytes([_INPUT]) + content[first : first + _PIECE_BYTES])
        except (OSError, websocket.WebSocketException) as error:
            raise BrokenPipeError(error) from None
        return len(content)

    def feed(self, write: Callable[[IO[bytes]], object]) -> None:
        if self._socket.getsubprotocol() != PROTOCOLS[0]:  # the older one cannot end the input
            raise MnistError("an upload without kubectl needs Kubernetes 1.30 or newer: install kubectl")
        with suppress(BrokenPipeError):  # the command's complaint says why
            write(cast(IO[bytes], self))
        with suppress(OSError, websocket.WebSocketException):
            self._socket.send_binary(bytes([_CLOSE, _INPUT]))

    def _receive(self) -> None:
        kind, message = self._socket.recv_data()
        if kind == websocket.ABNF.OPCODE_CLOSE:
            raise ClusterError("the connection to the pod was closed before its command had ended: try again")
        channel, content = message[0], message[1:]
        if channel == _OUTPUT:
            self._output = content
        elif channel == _ERRORS:
            self._errors = (self._errors + content)[-4096:]
        elif channel == _EXIT and content:
            self._ended = True
            if (ending := json.loads(content)).get("status") != "Success":
                raise ClusterError(self._errors.decode(errors="replace") or ending.get("message", ""))
