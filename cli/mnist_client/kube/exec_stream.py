"""A command in a pod, whose input, output and exit code the API server sends through one WebSocket.

The WSClient of `kubernetes` cannot do this: it drops the header that impersonates a user, cannot be ended
while it waits for a dead node, and buffers the output without limit while more of it keeps coming.
"""

import io
import json
import socket
from contextlib import suppress
from typing import IO, Any, cast

import websocket
from kubernetes.stream import ws_client as protocol

from mnist_api.errors import MnistError
from mnist_client.kube.connection import ClusterError, Write

_VERSIONS = [protocol.V5_CHANNEL_PROTOCOL, protocol.V4_CHANNEL_PROTOCOL]
_PIECE_BYTES = 1 << 16
_BROKEN = (OSError, websocket.WebSocketException)


class ExecStream(io.RawIOBase):
    """Reading gives the output, and raises at its end if the command has failed."""

    def __init__(self, connection: socket.socket, url: str, headers: dict[str, str]) -> None:
        self._output, self._errors, self._ended = b"", b"", False
        try:
            self._socket = websocket.create_connection(
                url, socket=connection, header=headers, subprotocols=_VERSIONS, suppress_origin=True
            )
        except websocket.WebSocketBadStatusException as error:
            raise ClusterError.refused(error.status_code, error.resp_body or b"") from None
        except _BROKEN as error:
            raise ClusterError.unreachable(error) from None

    def feed(self, write: Write) -> None:
        """Lets `write` give the command all its input."""
        if self._socket.getsubprotocol() != _VERSIONS[0]:  # the older one cannot end the input
            raise MnistError("an upload without kubectl needs Kubernetes 1.30 or newer: install kubectl")
        with suppress(BrokenPipeError):  # the command's own error says why
            write(cast(IO[bytes], self))
            self._send(protocol.CLOSE_CHANNEL, bytes([protocol.STDIN_CHANNEL]))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output and not self._ended:
            self._receive()
        piece, self._output = self._output[: len(buffer)], self._output[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)

    def write(self, content: Any) -> int:
        for first in range(0, len(content), _PIECE_BYTES):
            self._send(protocol.STDIN_CHANNEL, content[first : first + _PIECE_BYTES])
        return len(content)

    def _send(self, channel: int, content: bytes) -> None:
        try:
            self._socket.send_binary(bytes([channel]) + content)
        except _BROKEN as error:
            raise BrokenPipeError(error) from None

    def _receive(self) -> None:
        try:
            kind, message = self._socket.recv_data()
        except _BROKEN as error:
            raise ClusterError.unreachable(error) from None
        if kind == websocket.ABNF.OPCODE_CLOSE:
            raise ClusterError("the connection to the pod was closed before its command had ended: try again")
        channel, content = message[0], message[1:]
        if channel == protocol.STDOUT_CHANNEL:
            self._output = content
        elif channel == protocol.STDERR_CHANNEL:
            self._errors = (self._errors + content)[-4096:]
        elif channel == protocol.ERROR_CHANNEL and content:
            self._ended = True
            if (ending := json.loads(content)).get("status") != "Success":
                raise ClusterError(self._errors.decode(errors="replace") or ending.get("message", ""))
