"""Worker 0's end of the rendezvous. It admits the others, hears from them, and passes on how the run ends."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mnist_api.model import Json
from mnist_api.rounds import FailedRound
from mnist_api.worker import Report
from mnist_runtime.link import Link
from mnist_store import SaverState
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import Inbox, Met, PeerEnded, PeerGone, PeerStopping
from mnist_supervisor.health.evidence import HoldUp, RankSample
from mnist_supervisor.health.usage import WorkerUsage
from mnist_supervisor.peers.listener import LinkServer, listen

log = logging.getLogger(__name__)
FORGET_SECONDS = 10
"""Before all have met, a silent peer is forgotten after this long, and may come again."""
_LONGEST_HELLO = 1 << 16  # anyone may connect


def identity(config: WorkerConfig) -> Json:
    return {
        "uid": config.uid,
        "attempt": config.attempt,
        "round": config.round,
        "workers": config.workers,
        "worldSize": config.world_size,
    }


@dataclass
class _Member:
    link: Link
    heard: float
    messages: int = 0
    samples: list[RankSample] = field(default_factory=list)
    usage: WorkerUsage | None = None


class RendezvousServer:
    """Also the key-value store through which ranks find each other. Only the admitted know its token."""

    def __init__(self, config: WorkerConfig, inbox: Inbox, hear: Callable[[Json], None]) -> None:
        """`hear` gets what any worker posts, in the sender's order and not in the main loop."""
        self._config, self._inbox, self.post = config, inbox, hear
        self._token = secrets.token_hex(16)
        self._changed = threading.Condition()
        self._members: dict[int, _Member] = {}
        self._values: dict[str, str] = {}
        self._checkpoint: SaverState | None = None
        self._silent: list[int] = []
        self._hold_up: HoldUp | None = None
        self._met = self._closed = False
        self.gone: set[int] = set()
        """The workers that have left since all met."""
        alone = config.workers == 1
        host, port = ("127.0.0.1", 0) if alone else config.master
        listener = listen(port, everywhere=not host.startswith("127."))
        self._address = ("127.0.0.1", listener.getsockname()[1])
        if alone:
            self._meet("127.0.0.1")
        else:
            log.info("waiting for the other workers on port %d", self._address[1])
        self._server = LinkServer(listener, self._serve)

    @property
    def missing(self) -> list[int]:
        return [worker for worker in range(1, self._config.workers) if worker not in self._members]

    def exchange(
        self, own: list[RankSample], checkpoint: SaverState | None
    ) -> tuple[list[RankSample], dict[int, int]]:
        """The samples of all ranks, and the count of messages from each worker, for the watchdog."""
        self._checkpoint = checkpoint
        with self._changed:
            members = dict(self._members)
            if not self._met:
                for member in members.values():
                    if time.monotonic() - member.heard > FORGET_SECONDS:
                        member.link.hang_up()
                return own, {}
        samples = own + [sample for member in members.values() for sample in member.samples]
        return samples, {worker: member.messages for worker, member in members.items()}

    def share_usage(self, own: WorkerUsage) -> dict[int, WorkerUsage]:
        """The newest of each worker."""
        with self._changed:
            return {own.worker: own} | {
                worker: each.usage for worker, each in self._members.items() if each.usage
            }

    def share_silent(self, unheard: list[int]) -> list[int]:
        """Every silent worker, given those that this one does not hear itself."""
        self._silent = unheard
        return unheard

    def share_hold_up(self, seen: HoldUp | None) -> HoldUp | None:
        """What the ranks wait for, which only this worker can see."""
        self._hold_up = seen
        return seen

    def announce_stop(self, worker: int) -> None:
        self._broadcast("stop", worker=worker)

    def announce_end(self, worker: int, report: Report, restart: FailedRound | None) -> None:
        """With `restart`, all workers are to meet again."""
        failed = restart and restart.to_json()
        self._broadcast("ended", worker=worker, report=report.to_json(), restart=failed)

    def post_to_all(self, message: Json) -> None:
        self._broadcast("post", message=message)
        self.post(message)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._values.clear()  # with the parts of a snapshot
            self._changed.notify_all()
        self._server.close()

    def _broadcast(self, kind: str, **fields: object) -> None:
        with self._changed:
            members = list(self._members.values()) if self._met else []
        for member in members:
            member.link.send(kind, **fields)

    def _serve(self, link: Link) -> None:
        link.socket.settimeout(FORGET_SECONDS)
        hello = link.receive(_LONGEST_HELLO) or {}
        link.socket.settimeout(None)
        if hello.get("kind") == "store" and hello.get("token") == self._token:
            self._serve_store(link)
        elif hello.get("kind") == "hello" and self._admit(link, hello):
            self._serve_worker(link, hello["worker"])

    def _admit(self, link: Link, hello: Json) -> bool:
        config, worker = self._config, hello.get("worker", 0)
        is_stranger = hello.get("identity") != identity(config) or worker not in range(1, config.workers)
        with self._changed:
            if is_stranger:
                refusal = "worker 0 belongs to another run or attempt"
            elif self._met:
                refusal = "worker 0 has already started with other workers"
            elif worker in self._members:
                refusal = f"another worker {worker} has already joined"
            else:
                self._members[worker] = _Member(link, time.monotonic())
                log.info("worker %d has joined", worker)
                if not self.missing:
                    self._meet(link.socket.getsockname()[0])
                return True
        link.send("refused", why=refusal)
        return False

    def _meet(self, own_address: str) -> None:
        self._met = True
        self._inbox.put(Met(self._address, self._token, own_address))
        self._broadcast("met", token=self._token)

    def _serve_worker(self, link: Link, worker: int) -> None:
        member = self._members[worker]
        for message in link:
            member.heard, member.messages = time.monotonic(), member.messages + 1
            if message["kind"] == "status":
                member.samples = [RankSample.parse(sample) for sample in message["ranks"]]
                member.usage = WorkerUsage.parse(message["usage"]) if message["usage"] else member.usage
                saved = self._checkpoint and self._checkpoint.to_json()
                hold_up = (seen := self._hold_up) and seen.among(member.samples)
                link.send("status", checkpoint=saved, silent=self._silent, hold_up=hold_up)
            elif message["kind"] == "post" and self._met:
                self.post(message["message"])
            elif message["kind"] == "stop" and self._met:
                self._inbox.put(PeerStopping(worker))
            elif message["kind"] == "ended" and self._met:
                self._inbox.put(PeerEnded(worker, Report.model_validate(message["report"])))
        with self._changed:
            if self._met:
                self.gone.add(worker)
                self._inbox.put(PeerGone(worker))
            else:
                del self._members[worker]
                log.info("worker %d has left", worker)

    def _serve_store(self, link: Link) -> None:
        for request in link:
            key = request["key"]
            with self._changed:
                if request["kind"] == "set":
                    self._values[key] = request["value"]
                elif request["kind"] == "add":
                    total = int(bytes.fromhex(self._values.get(key, "")) or 0) + request["value"]
                    self._values[key] = str(total).encode().hex()
                if request["kind"] in ("set", "add"):
                    self._changed.notify_all()
                while request["kind"] == "get" and key not in self._values:
                    if self._closed:
                        return
                    self._changed.wait()
                value = self._values.get(key)
            link.send("value", value=value)
