"""What the other workers hold, as they tell the one that stores the last snapshot."""

import threading
import time
from dataclasses import dataclass, field

from mnist_api.model import Json
from mnist_runtime.link import Link
from mnist_supervisor.folder.held import Key

PATIENCE_SECONDS = 10
"""How long a worker waits to hear what it is to store."""


@dataclass
class Offer:
    link: Link
    parts: set[tuple[Key, int]]
    """Each is a save and a rank."""
    made: float = field(default_factory=time.monotonic)
    is_over: threading.Event = field(default_factory=threading.Event)
    is_taken: bool = False


class Offers:
    def __init__(self) -> None:
        self._by_worker: dict[int, Offer] = {}

    def serve(self, link: Link, request: Json) -> None:
        """Keeps the link open until the offer is over."""
        offer = Offer(link, {((key[0], key[1]), rank) for key, rank in request["parts"]})
        self._by_worker[request["worker"]] = offer
        if not offer.is_over.wait(PATIENCE_SECONDS) and offer.is_taken:
            offer.is_over.wait()

    def open(self) -> dict[int, Offer]:
        every = sorted(self._by_worker.copy().items())
        return {worker: each for worker, each in every if time.monotonic() - each.made < PATIENCE_SECONDS - 1}

    def end(self) -> None:
        for offer in self._by_worker.copy().values():
            offer.is_over.set()
