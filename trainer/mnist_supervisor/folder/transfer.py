"""How workers pass parts of saves to each other: on links of their own, as a part may be gigabytes."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from mnist_api.model import Json
from mnist_runtime.key_value import KeyValueClient
from mnist_runtime.link import Link
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.folder.held import HeldParts, Key, Part
from mnist_supervisor.peers.listener import LinkServer

_CONNECT_SECONDS, _SILENT_SECONDS = 2, 10
_LONGEST_HELLO = 1 << 10  # anyone may connect


class Transfer:
    """Lasts over a worker's rounds. What calls another worker raises OSError if that fails."""

    def __init__(self, config: WorkerConfig, held: HeldParts, on_offer: Callable[[Link, Json], None]) -> None:
        self._config, self._held, self._on_offer = config, held, on_offer
        self._token = ""
        self._addresses: list[tuple[str, int]] = []
        self._receiving = threading.Lock()
        self.has_met = threading.Event()

    def meet(self, own_address: str, server: tuple[str, int], token: str) -> None:
        """Once, when the workers have met for the first time. It waits for them all."""
        config, self._token = self._config, token
        family = socket.AF_INET6 if ":" in own_address else socket.AF_INET
        LinkServer(listener := socket.create_server((own_address, 0), family=family), self._serve)
        values = KeyValueClient(server, token)
        values.set(f"transfer/{config.worker}", json.dumps([own_address, listener.getsockname()[1]]).encode())
        if config.leads:
            every = [json.loads(values.get(f"transfer/{each}")) for each in range(config.workers)]
            values.set("transfer", json.dumps(every).encode())
        self._addresses = [(host, port) for host, port in json.loads(values.get("transfer"))]
        self.has_met.set()

    @contextlib.contextmanager
    def call(self, worker: int, kind: str, /, **fields: object) -> Iterator[Link]:
        if not self.has_met.is_set():
            raise ConnectionError("the workers have not met")
        with contextlib.closing(
            Link(socket.create_connection(self._addresses[worker], _CONNECT_SECONDS))
        ) as link:
            link.socket.settimeout(_SILENT_SECONDS)
            link.send("hello", token=self._token)
            link.send(kind, **fields)
            yield link

    def send_copy(self, worker: int, part: Part) -> None:
        sizes = {name: (part.folder / name).stat().st_size for name in part.files}
        fields = {name: value for name, value in vars(part).items() if name not in ("folder", "about")}
        with self.call(worker, "copy", part=fields, sizes=sizes) as link:
            _expect(link)
            for name in sizes:
                link.send_file(part.folder / name)
            _expect(link)

    def send_about(self, worker: int, key: Key, about: Json) -> None:
        """To the worker that has the copy of rank 0's part."""
        with self.call(worker, "about", key=key, about=about) as link:
            _expect(link)

    def fetch(self, worker: int, key: Key, name: str, folder_for: Callable[[int], Path]) -> Path:
        with self.call(worker, "fetch", key=key, name=name) as link:
            size = _expect(link)["size"]
            link.receive_file(path := folder_for(size) / "file", size)
            return path

    def _serve(self, link: Link) -> None:
        link.socket.settimeout(_SILENT_SECONDS)
        if (link.receive(_LONGEST_HELLO) or {}).get("token") == self._token and (request := link.receive()):
            answers = {"copy": self._take_copy, "about": self._take_about, "fetch": self._give_file}
            try:
                answers.get(request["kind"], self._on_offer)(link, request)
            except OSError as error:
                link.send("refused", why=error.strerror or str(error))

    def _take_copy(self, link: Link, request: Json) -> None:
        fields, sizes = request["part"], request["sizes"]
        with self._receiving:  # a sender that has given up may have begun again
            folder = self._held.lend(fields["rank"], sum(sizes.values()), times=len(self._config.ranks))
            if folder is None:
                raise OSError("it has no room")
            link.send("answer")
            for stale in [each for each in folder.iterdir() if each.name not in sizes]:
                stale.unlink()
            for name, size in sizes.items():
                link.receive_file(folder / Path(name).name, size)
            self._held.add(Part(**fields | {"key": tuple(fields["key"]), "folder": folder}))
        link.send("answer")

    def _take_about(self, link: Link, request: Json) -> None:
        if part := self._held.of(tuple(request["key"])).get(0):
            part.about = request["about"]
            link.send("answer")

    def _give_file(self, link: Link, request: Json) -> None:
        for part in self._held.of(tuple(request["key"])).values():
            if request["name"] in part.files:
                link.send("answer", size=(path := part.folder / request["name"]).stat().st_size)
                link.send_file(path)


def _expect(link: Link) -> Json:
    answer = link.receive() or {"kind": "refused", "why": "it does not answer"}
    if answer["kind"] == "refused":
        raise OSError(answer["why"])
    return answer
