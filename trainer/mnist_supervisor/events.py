"""What the supervisor's threads and signal handlers tell its main loop, and how they wait for each other."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from mnist_api.worker import Report
from mnist_store import SaverState


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Met:
    """All workers have come."""

    server: tuple[str, int]
    token: str
    own_address: str


@dataclass(frozen=True)
class PeerStopping:
    worker: int


@dataclass(frozen=True)
class PeerEnded:
    worker: int
    report: Report


@dataclass(frozen=True)
class PeerGone:
    """Its connection closed without a report."""

    worker: int


@dataclass(frozen=True)
class Saved:
    state: SaverState


@dataclass(frozen=True)
class Ended:
    """A rank, or a thread of this supervisor, has a reason for the round to end."""

    report: Report


@dataclass(frozen=True)
class RankDone:
    """It has nothing more to do, and waits to be killed."""

    rank: int


@dataclass(frozen=True)
class ProcessDied:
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
