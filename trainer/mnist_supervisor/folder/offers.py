"""What the other workers hold, as they tell the one that stores the last snapshot."""

import threading
import time
from typing import NamedTuple

from mnist_api.model import Json
from mnist_runtime.link import Link
from mnist_supervisor.folder.held import Key


class Offer(NamedTuple):
    link: Link
    parts: set[tuple[Key, int]]
    """Each is a save and a rank."""
    until: float
    """When its worker has to exit."""


class Offers:
    def __init__(self) -> None:
        self._by_worker: dict[int, Offer] = {}
        self._are_over = threading.Event()

    def serve(self, link: Link, request: Json) -> None:
        """Keeps the link open for as long as the offer stands."""
        parts = {((key[0], key[1]), rank) for key, rank in request["parts"]}
        self._by_worker[request["worker"]] = Offer(link, parts, time.monotonic() + request["seconds"])
        self._are_over.wait(request["seconds"])

    def open(self) -> dict[int, Offer]:
        every = sorted(self._by_worker.copy().items())
        return {worker: each for worker, each in every if time.monotonic() < each.until}

    def end(self) -> None:
        self._are_over.set()
