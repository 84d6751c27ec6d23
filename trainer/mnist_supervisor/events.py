"""What the supervisor's threads and signal handlers tell its main loop, and how they wait for each other."""

import math
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from mnist_api.worker import Report
from mnist_store import SaverState


class Signalled(NamedTuple):
    number: int


class Met(NamedTuple):
    """All workers have come."""

    server: tuple[str, int]
    token: str
    own_address: str


class PeerStopping(NamedTuple):
    worker: int


class PeerEnded(NamedTuple):
    worker: int
    report: Report


class PeerGone(NamedTuple):
    """Its connection closed without a report."""

    worker: int


class Saved(NamedTuple):
    state: SaverState


class Ended(NamedTuple):
    """A rank, or a thread of this supervisor, has a reason for the round to end."""

    report: Report


class RankDone(NamedTuple):
    """It has nothing more to do, and waits to be killed."""

    rank: int


class ProcessDied(NamedTuple):
    rank: int | None
    """None for the process that forks the ranks."""
    code: int
    """Negative for a signal."""


Event = Signalled | Met | PeerStopping | PeerEnded | PeerGone | Saved | Ended | RankDone | ProcessDied
Inbox = SimpleQueue[Event]


def wait_until(
    condition: Callable[[], object], seconds: float = math.inf, nudge: Callable[[], None] | None = None
) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
        if nudge and not condition():
            nudge()
