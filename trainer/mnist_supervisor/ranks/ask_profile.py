"""Run in a worker's pod by `kubectl mnist profile`, with STEPS and RANK. It prints the trace, compressed.

It asks through the rank's own folder, as a trace is not for all who reach the worker's port.
"""

import fcntl
import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

from mnist_api.errors import MnistError
from mnist_api.names import MOST_PROFILED_STEPS
from mnist_runtime.channel import STATE_FILE
from mnist_runtime.profiler import ANSWER_FILE, REQUEST_FILE, TRACE_FILE
from mnist_runtime.state import SharedRankState
from mnist_supervisor import host, scratch
from mnist_supervisor.events import wait_until

_PATIENCE_SECONDS = 600
_MEMORY_SHARE = 1 / 16  # of what is free. Writing a trace takes several times the memory of recording it


def profile(channel: Path, steps: int, output: IO[bytes]) -> None:
    shared = SharedRankState.open(channel / STATE_FILE)
    with (channel / REQUEST_FILE).open("a") as request, tempfile.TemporaryDirectory("-profile") as folder:
        try:
            fcntl.flock(request, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_busy = shared.profile_steps
        except BlockingIOError:
            is_busy = True
        if is_busy:
            raise MnistError("the rank is being profiled already: try again when that has ended")
        request.truncate(0)
        json.dump({"folder": folder, "bytes": int(_MEMORY_SHARE * host.memory_available())}, request)
        request.flush()
        shared.profile_steps, pid = steps, shared.pid
        wait_until(lambda: not (shared.profile_steps and host.is_alive(pid)), _PATIENCE_SECONDS)
        if not (answer := Path(folder, ANSWER_FILE)).exists():
            if not host.is_alive(pid):
                raise MnistError("the rank ended before it had taken those steps: try again while it trains")
            raise MnistError("the rank has not taken those steps in 10 minutes: see `kubectl mnist stacks`")
        if refusal := answer.read_text():
            raise MnistError(refusal)
        with Path(folder, TRACE_FILE).open("rb") as trace, gzip.GzipFile("", "wb", 1, output) as packed:
            shutil.copyfileobj(trace, packed)


def main() -> None:
    steps, rank = map(int, sys.argv[1:])
    states = {path.parent: SharedRankState.open(path) for path in scratch.find(f"*/{rank}/{STATE_FILE}")}
    live = [channel for channel, shared in states.items() if shared.pid and host.is_alive(shared.pid)]
    if not live:
        sys.exit(f"rank {rank} has taken no step yet: try again once it trains")
    try:
        profile(live[0], min(steps, MOST_PROFILED_STEPS), sys.stdout.buffer)
    except MnistError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
