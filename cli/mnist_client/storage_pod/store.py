"""The commands of `mnist_store`, which are the client's only way to a storage."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

from mnist_api.export import COMMANDS_MODULE
from mnist_client.kube.connection import Write


@dataclass(frozen=True)
class StoreCommands:
    python: Callable[..., AbstractContextManager[IO[bytes]]]
    """Runs `python -m` with its arguments, in a pod or on this machine, and yields the output."""
    root: str
    namespace: str = ""
    """The pod's."""

    def stream(
        self, module: str, *arguments: str, write: Write | None = None
    ) -> AbstractContextManager[IO[bytes]]:
        return self.python(module, f"--root={self.root}", *arguments, write=write)

    def run(self, module: str, *arguments: str, write: Write | None = None) -> str:
        with self.stream(module, *arguments, write=write) as output:
            return output.read().decode(errors="replace").strip()

    def ask(self, verb: str, *paths: str) -> Any:
        return json.loads(self.run(COMMANDS_MODULE, verb, "--", *paths))
