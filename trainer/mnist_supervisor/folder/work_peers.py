"""How worker 0 has all workers act on work/ together: it asks, and waits for every answer."""

import queue
from collections.abc import Callable
from typing import Any

from mnist_api.model import Json
from mnist_store import StorageError
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import wait_until

KIND = "work"


class GivenUpError(Exception):
    """A worker has left, or the answer is no longer wanted."""


class WorkPeers:
    def __init__(
        self,
        config: WorkerConfig,
        post: Callable[[Json], None],
        broadcast: Callable[[Json], None],
        absent: Callable[[], set[int]],
    ) -> None:
        """`post` reaches worker 0, and its `broadcast` every worker. Both come out in `hear`."""
        self._worker, self._post, self.broadcast, self.absent = config.worker, post, broadcast, absent
        self.everyone = frozenset(range(config.workers))
        self.orders: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self.ended: set[int] = set()
        """On worker 0, the workers whose ranks write no more."""
        self.savers: set[int] = set()
        """On worker 0, the workers that have written something other than logs."""
        self._serial = 0
        self._answers: dict[int, Json] = {}

    @property
    def have_all_ended(self) -> bool:
        return self.everyone <= self.ended | self.absent()

    def hear(self, message: Json) -> None:
        match message.get("says"):
            case None:
                self.orders.put(message)
            case "ended":
                self.ended.add(message["worker"])
            case "saves":
                self.savers.add(message["worker"])
            case "answer":
                self._answers[message["worker"]] = message

    def say(self, what: str, **fields: object) -> None:
        self._post({"kind": KIND, "says": what, "worker": self._worker, **fields})

    def tell(self, order: str, **arguments: object) -> None:
        self._serial += 1
        self.broadcast({"kind": KIND, "order": order, "serial": self._serial, "arguments": arguments})

    def ask(
        self, order: str, workers: frozenset[int], is_wanted: Callable[[], bool], **arguments: object
    ) -> dict[int, Any]:
        """The answers, in the order of the workers."""

        def have_answered() -> bool:
            return all(self._answers.get(each, {}).get("serial") == self._serial for each in workers)

        self.tell(order, **arguments)
        wait_until(lambda: have_answered() or workers & self.absent() or not is_wanted())
        if not have_answered():
            raise GivenUpError
        answers = {worker: self._answers[worker] for worker in sorted(workers)}
        if error := next((each["error"] for each in answers.values() if "error" in each), None):
            raise StorageError(*error)
        return {worker: each["value"] for worker, each in answers.items()}
