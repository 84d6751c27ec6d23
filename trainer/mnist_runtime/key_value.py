"""The client of the key-value store that worker 0 serves to those who have met."""

import socket
import threading
from typing import Any

from mnist_runtime.errors import RunError
from mnist_runtime.link import Link


class KeyValueClient:
    """Waits without limit, because the supervisor ends a worker whose peers are gone."""

    def __init__(self, server: tuple[str, int], token: str) -> None:
        try:
            self._link = Link(socket.create_connection(server))
        except OSError:
            raise _lost() from None
        self._link.send("store", token=token)
        self._asking = threading.Lock()

    def set(self, key: str, value: bytes) -> None:
        self._ask("set", key, value.hex())

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._ask("get", key))

    def add(self, key: str, value: int) -> int:
        return int(bytes.fromhex(self._ask("add", key, value)))

    def has(self, key: str) -> bool:
        return self._ask("check", key) is not None

    def _ask(self, kind: str, key: str, value: str | int | None = None) -> Any:
        with self._asking:
            self._link.send(kind, key=key, value=value)
            if (answer := self._link.receive()) is None:
                raise _lost()
        return answer["value"]


def _lost() -> RunError:
    return RunError("PeerLost", "worker 0 was lost while the ranks were meeting: see why it ended")
