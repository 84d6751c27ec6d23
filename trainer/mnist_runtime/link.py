"""JSON messages over a socket: between a rank and its supervisor, and between supervisors."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
_PIECE_BYTES = 1 << 20


class Link:
    """Never raises for the other end's sake: a broken link simply has no more messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(line)

    def receive(self, longest: int = -1) -> Json | None:
        """A message of more than `longest` bytes counts as a broken link."""
        try:
            message = json.loads(self._lines.readline(longest))
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) and "kind" in message else None

    def send_file(self, path: Path) -> None:
        """Its bare bytes, after a message that gives their number. Unlike that, it raises."""
        with self._sending, path.open("rb") as file:
            self.socket.sendfile(file)

    def receive_file(self, path: Path, size: int) -> None:
        """Over what the file holds, as the pages that it has are quicker to fill than new ones."""
        piece = memoryview(bytearray(min(size, _PIECE_BYTES)))
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.truncate(size)
            while left := size - file.tell():
                if not (count := self._lines.readinto(piece[:left])):
                    raise ConnectionError("the link has closed")
                file.write(piece[:count])

    def __iter__(self) -> Iterator[Json]:
        return iter(self.receive, None)

    def hang_up(self) -> None:
        """Also wakes a thread that waits in `receive`."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._lines.close()
        self.socket.close()
