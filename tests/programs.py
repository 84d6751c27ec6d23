"""What tests need in order to run a real server: its program, a port and patience."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import pytest

from mnist_runtime.spares import LINK_VARIABLE


def require_program(name: str) -> str:
    return shutil.which(name) or missing(name)


def oldest_python() -> str:
    """The oldest Python that a script may use, with the oldest torch, numpy and nothing of this project."""
    return str(Path(require_program("oldest-python")).resolve())


def missing(program: str) -> NoReturn:
    reason = f'{program} is not on PATH: run hack/cluster tools, and set PATH="$(hack/cluster path):$PATH"'
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def free_ports(host: str, count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((host, 0))).getsockname()[1] for _ in range(count)]


def wait_until_serving(process: subprocess.Popen[bytes], serving: Callable[[], bool], log: Path) -> None:
    """Ends the process, and fails with its last words, if it dies or does not serve in two minutes."""
    deadline = time.monotonic() + 120
    try:
        while not serving():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text(errors='replace')[-3000:]}")
            time.sleep(0.1)
    except BaseException:
        process.kill()
        process.wait()
        raise


def is_spare(pid):
    """Whether the process waits to become a rank."""
    try:
        return f"\0{LINK_VARIABLE}=".encode() in Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False
