"""Shows what a kubeconfig's login plugin asks of the user, which kubectl mixes with its own errors."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import Popen
from typing import IO

from mnist_client.kube.connection import is_noise

_LOOK_SECONDS = 0.25
_OF_KUBECTL = ("error:", "Error from server")


class ErrorOutput:
    """kubectl exits after an error. So what it writes and then outlives is a prompt."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._shown = file, 0

    def text(self) -> str:
        """What the user has yet to see, or else all."""
        return (self._since(self._shown) or self._since(0)).decode(errors="replace")

    @contextmanager
    def showing_prompts(self, process: Popen[bytes]) -> Iterator[None]:
        done = threading.Event()

        def show() -> None:
            new = b""
            while not done.wait(_LOOK_SECONDS) and process.poll() is None:
                lines = new.decode(errors="replace").splitlines(keepends=True)
                if not any(line.startswith(_OF_KUBECTL) for line in lines):
                    print(*(line for line in lines if not is_noise(line)), sep="", end="", file=sys.stderr)
                    sys.stderr.flush()
                    self._shown += len(new)
                new = self._since(self._shown)

        (thread := threading.Thread(target=show, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _since(self, offset: int) -> bytes:
        """Without moving the place at which kubectl writes."""
        return os.pread(self._file.fileno(), 1 << 20, offset)
