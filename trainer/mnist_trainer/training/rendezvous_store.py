"""torch's key-value store, served by worker 0's supervisor.

TCPStore asks DNS for the name of its peer, which costs seconds where DNS has no answer, and it would
admit a rank of another start.
"""

from typing import Any

from torch._C._distributed_c10d import Store

from mnist_runtime.key_value import KeyValueClient


class RendezvousStore(Store):
    def __init__(self, server: tuple[str, int], token: str) -> None:
        super().__init__()
        self._client = KeyValueClient(server, token)

    def set(self, key: str, value: str | bytes) -> None:
        self._client.set(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._client.get(key)

    def add(self, key: str, value: int) -> int:
        return self._client.add(key, value)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(map(self._client.has, keys))

    def clone(self) -> "RendezvousStore":
        return self
