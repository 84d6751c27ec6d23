"""The end of the rendezvous that every worker but 0 holds."""

import logging
import socket
import threading
import time
from collections.abc import Callable

from mnist_api.model import Json
from mnist_api.rounds import FailedRound
from mnist_api.worker import Report
from mnist_runtime.link import Link
from mnist_store import SaverState
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import Inbox, Met, PeerEnded, PeerGone, PeerStopping, Saved
from mnist_supervisor.health.evidence import HoldUp, RankSample
from mnist_supervisor.health.usage import WorkerUsage
from mnist_supervisor.peers.server import FORGET_SECONDS, identity

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.05
_DECISION_SECONDS = 5
_SLOW_RETRY_SECONDS = 1.0
_EAGER_SECONDS = 30
_CONNECT_SECONDS = 2


class RendezvousClient:
    """Tries to join without limit, and joins once: a worker that has met its peers never meets others."""

    def __init__(self, config: WorkerConfig, inbox: Inbox, hear: Callable[[Json], None]) -> None:
        """`hear` gets what worker 0 posts to all."""
        self._config, self._inbox, self._hear = config, inbox, hear
        self._link: Link | None = None
        self._met = self._closed = False
        self._decided = threading.Event()
        self._restart: FailedRound | None = None
        self.gone: set[int] = set()
        self._answered = True
        self._heard, self._messages = time.monotonic(), 0
        self._obstacles: set[str] = set()
        self._silent: list[int] = []
        self._hold_up: HoldUp | None = None
        self._usage: WorkerUsage | None = None
        self.missing: list[int] = []
        log.info("waiting for the other workers at %s:%d", *config.master)
        threading.Thread(target=self._join, name="rendezvous", daemon=True).start()

    def exchange(
        self, own: list[RankSample], checkpoint: SaverState | None
    ) -> tuple[list[RankSample], dict[int, int]]:
        """Worker 0 judges the ranks, as it sees them all. What is left to watch here is worker 0."""
        link = self._link
        if link and not self._met and time.monotonic() - self._heard > FORGET_SECONDS:
            link.hang_up()
        elif link and self._answered:  # one at a time, so that a frozen server cannot make a send block
            self._answered = False
            usage, self._usage = self._usage, None
            link.send("status", ranks=own, usage=usage)
        return ([], {0: self._messages}) if self._met else (own, {})

    def share_usage(self, own: WorkerUsage) -> dict[int, WorkerUsage]:
        """It goes with the next exchange. There is none to judge here."""
        self._usage = own
        return {}

    def share_silent(self, unheard: list[int]) -> list[int]:
        """Worker 0 if it is silent, and else those that it says are."""
        return unheard or self._silent

    def share_hold_up(self, _: HoldUp | None) -> HoldUp | None:
        """What worker 0 says that this worker's ranks wait for."""
        return self._hold_up

    def post(self, message: Json) -> None:
        if link := self._link:
            link.send("post", message=message)

    def announce_stop(self, worker: int) -> None:
        if self._link and worker == self._config.worker:
            self._link.send("stop")

    def announce_end(self, worker: int, report: Report) -> None:
        if self._link and worker == self._config.worker:
            self._link.send("ended", report=report.to_json())

    def await_restart(self) -> FailedRound | None:
        """Worker 0's answer to the end of this round."""
        self._decided.wait(_DECISION_SECONDS if self._met else 0)
        return self._restart

    def close(self) -> None:
        self._closed = True
        if link := self._link:
            link.hang_up()

    def _join(self) -> None:
        if not self._config.round:
            from mnist_supervisor.peers.dns_wait import wait_for_record  # while the ranks import torch

            wait_for_record(self._config.master[0])
        began = time.monotonic()
        while not self._closed:
            try:
                connection = socket.create_connection(self._config.master, _CONNECT_SECONDS)
                connection.settimeout(None)
                self._converse(Link(connection))
            except OSError as error:
                self._explain(error.strerror or str(error))
            if self._met:
                self.gone.add(0)
                self._decided.set()
                self._inbox.put(PeerGone(0))
                return
            time.sleep(_RETRY_SECONDS if time.monotonic() - began < _EAGER_SECONDS else _SLOW_RETRY_SECONDS)

    def _converse(self, link: Link) -> None:
        server, own_address = link.socket.getpeername()[:2], link.socket.getsockname()[0]
        link.send("hello", identity=identity(self._config), worker=self._config.worker)
        self._heard, self._answered, self._link = time.monotonic(), True, link
        for message in link:
            self._heard, self._messages = time.monotonic(), self._messages + 1
            match message["kind"]:
                case "refused":
                    self._explain(f"refused: {message['why']}")
                case "met":
                    self._met = True
                    self._inbox.put(Met(server, message["token"], own_address))
                case "status":
                    self._answered, self._silent = True, message.get("silent", [])
                    self._hold_up = HoldUp(*seen) if (seen := message.get("hold_up")) else None
                    if message["checkpoint"] is not None:
                        self._inbox.put(Saved(SaverState.model_validate(message["checkpoint"])))
                case "post":
                    self._hear(message["message"])
                case "stop":
                    self._inbox.put(PeerStopping(message["worker"]))
                case "ended":
                    if restart := message.get("restart"):
                        self._restart = FailedRound.model_validate(restart)
                    self._decided.set()
                    self._inbox.put(PeerEnded(message["worker"], Report.model_validate(message["report"])))
        self._link = None
        link.close()

    def _explain(self, obstacle: str) -> None:
        if obstacle not in self._obstacles and not self._config.round:
            self._obstacles.add(obstacle)
            log.info("cannot join worker 0 yet (%s), and will keep trying", obstacle)
