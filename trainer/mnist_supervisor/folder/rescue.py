"""Before new pods: the workers that are left store the newest snapshot of which they have every part.

Worker 0 leads that. If it is lost, worker 1 does, which has the copy of its parts.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from threading import Thread

from mnist_api.model import Json
from mnist_store import Checkpoint, HistoryRow, SaverState, StorageError
from mnist_store.checkpoints import CheckpointWriter
from mnist_store.history import HistoryWriter
from mnist_store.parts import FILES, copy_files
from mnist_store.starts import Start
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder.held import Part
from mnist_supervisor.folder.offers import Offer
from mnist_supervisor.folder.snapshots import Snapshots, key_of, payload_of

log = logging.getLogger(__name__)
_GATHERING_SECONDS = 6  # the other workers may have to end their ranks first
_LAST_SEGMENT = 900_000  # of the history, which worker 0 never comes to


class Rescue:
    def __init__(
        self,
        snapshots: Snapshots,
        seconds: float,
        absent: Callable[[], set[int]],
        store_rest: Callable[[], None],
    ) -> None:
        """`store_rest` stores the history and work/. Only a safe snapshot does without that."""
        self._snapshots, self._absent, self._store_rest = snapshots, absent, store_rest
        self._config, self._deadline = snapshots.config, time.monotonic() + seconds

    def run(self) -> SaverState | None:
        """Returns in time, whatever the storage does. The result is what this worker has published."""
        outcome: Future[SaverState | None] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._take_part())
            except Exception as error:
                outcome.set_result(None)
                log.warning("The last snapshot was not stored: %s", str(error) or "there was no time left")
            finally:
                self._snapshots.offers.end()

        Thread(target=work, name="rescue", daemon=True).start()
        if wait([outcome], max(0, self._seconds_left)).done:
            return outcome.result()
        log.warning("The last snapshot was not stored in time: raise terminationGracePeriodSeconds")
        return None

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _take_part(self) -> SaverState | None:
        if not (news := list(filter(self._snapshots.is_news, self._snapshots.held.all()))):
            return None
        for leader in range(min(2, self._config.workers)):
            if self._config.leads or leader == self._config.worker:
                return self._lead(news)
            if leader not in self._absent():
                with contextlib.suppress(OSError):
                    self._follow(leader, news)
                    break
        return None

    def _follow(self, leader: int, news: list[Part]) -> None:
        offer = {"worker": self._config.worker, "parts": [(each.key, each.rank) for each in news]}
        with self._snapshots.transfer.call(leader, "offer", **offer, seconds=self._seconds_left) as link:
            link.socket.settimeout(max(0.1, self._seconds_left))
            if order := link.receive():
                own = [each for each in news if each.key == key_of(order) and each.rank in order["ranks"]]
                link.send("stored", files=self._store(own, Start(*order["start"])))

    def _lead(self, news: list[Part]) -> SaverState | None:
        firsts = sorted((each for each in news if each.about), key=lambda each: each.key, reverse=True)
        try:
            self._store_rest()
        except StorageError:
            if self._config.workers == 1:  # whose snapshots are safe with nothing stored
                raise
            firsts = [each for each in firsts if each.key <= self._snapshots.safe]
        own, offers = {(each.key, each.rank) for each in news}, self._snapshots.offers

        def is_covered(first: Part) -> bool:
            held = own.union(*(each.parts for each in offers.open().values()))
            return all((first.key, rank) in held for rank in range(first.ranks))

        def has_heard_enough() -> bool:
            heard = {0, self._config.worker, *offers.open(), *self._absent()}
            return not firsts or is_covered(firsts[0]) or len(heard) == self._config.workers

        wait_until(has_heard_enough, min(_GATHERING_SECONDS, self._seconds_left / 2))
        if (first := next(filter(is_covered, firsts), None)) is None:
            return None
        start = self._snapshots.start
        assert start
        parts = [each for each in news if each.key == first.key]
        asked = self._ask(first, start, set(range(first.ranks)) - {each.rank for each in parts})
        files = self._store(parts, start)
        for offer in asked:
            offer.link.socket.settimeout(max(0.1, self._seconds_left))
            if (answer := offer.link.receive()) is None:
                raise StorageError("another worker could not store its part: see its log")
            files |= answer["files"]
        return self._publish(first, start, files)

    def _ask(self, first: Part, start: Start, ranks: set[int]) -> list[Offer]:
        """Each part is stored by its own worker, or if that has made no offer, by the one with the copy."""
        offers, orders = self._snapshots.offers.open(), dict[int, list[int]]()
        for rank in ranks:
            holders = [worker for worker, each in offers.items() if (first.key, rank) in each.parts]
            own = self._config.worker_of(rank)
            orders.setdefault(own if own in holders else holders[0], []).append(rank)
        for worker, offer in offers.items():
            offer.link.send("order", key=first.key, start=start, ranks=orders.get(worker, []))
        return [offers[worker] for worker in orders]

    def _store(self, parts: list[Part], start: Start) -> Json:
        listings = (self._snapshots.store(each, start, lambda: self._seconds_left > 0) for each in parts)
        return {name: listed for listing in listings for name, listed in listing.items()}

    def _publish(self, first: Part, start: Start, files: Json) -> SaverState:
        about, folder, stem = first.about, self._snapshots.folder, start.stem(first.step)
        for earlier, own in about["elsewhere"].items():
            copy_files(own, (folder, earlier), (folder, stem))
            files |= own
        if rows := about.get("history"):
            history = HistoryWriter(folder, start, first_segment=_LAST_SEGMENT)
            history.append(HistoryRow(**row) for row in rows)
            history.flush()
        if about["notes"]:
            folder.write(f"{stem}.notes", about["notes"].encode())
        header, now = about["header"] | ({FILES: files} if files else {}), datetime.now(UTC)
        CheckpointWriter(folder, start).write(Checkpoint(first.step, header, payload_of(first), now))
        return SaverState(step=first.step, time=now)
