"""torch's key-value store, served by worker 0's supervisor.

TCPStore asks DNS for the name of its peer, which costs seconds where DNS has no answer, and it would
admit a rank of another start.
"""

from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store, TCPStore

from mnist_runtime.key_value import KeyValueClient


class RendezvousStore(Store):
    def __init__(self, server: tuple[str, int], token: str) -> None:
        super().__init__()
        self._client, self._host = KeyValueClient(server, token), server[0]

    def native(self, rank: int, timeout: timedelta) -> Store:
        """Makes a store for NCCL, which polls it from threads that should not have to run Python.

        The port is a fresh one, and only the ranks of this start are told it.
        """
        if rank == 0:
            store = TCPStore(self._host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
            self.set("port", str(store.port))
            return store
        return TCPStore(self._host, int(self.get("port")), timeout=timeout)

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
