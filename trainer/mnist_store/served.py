"""A folder on a claim that another pod has mounted and serves. See mnist_supervisor/claim_server.py."""

import contextlib
import functools
import io
import os
import select
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import IO, Any

from mnist_api.model import Json
from mnist_api.pod import STORAGE_MOUNT
from mnist_store.folder import Guard, ServerAwayError, Space, StorageError
from mnist_store.starts import Start, SupersededError
from mnist_store.wire import VERSION, Wire, WireError, proof

_CONNECT_SECONDS = 2
_ANSWER_SECONDS = 600  # for a server that lives, and syncs or joins a large file


class _Server:
    """Keeps connections open. While one is, a server that is asked to stop goes on for this worker."""

    def __init__(self, address: str, token: str) -> None:
        host, _, port = address.rpartition(":")
        self._service, self._token = (host, int(port)), token
        self._pod: tuple[str, int] | None = None
        self._idle = deque[Wire]()

    @contextlib.contextmanager
    def connection(self) -> Iterator[Wire]:
        wire = self._idle_wire() or self._connect()
        try:
            yield wire
        except BaseException:
            wire.socket.close()  # which makes the server drop a write that is not complete
            raise
        if wire.socket.fileno() >= 0:
            self._idle.append(wire)

    def _idle_wire(self) -> Wire | None:
        with contextlib.suppress(IndexError):
            while True:
                wire, ends = self._idle.pop(), select.poll()
                ends.register(wire.socket, select.POLLIN)
                if not ends.poll(0):
                    return wire
                wire.socket.close()
        return None

    def _connect(self) -> Wire:
        """To the pod that last answered, if it still does: a deleted run saves after its Service is gone."""
        if pod := self._pod:
            with contextlib.suppress(OSError, WireError, StorageError):
                return self._greet(pod)
            self._pod = None
        try:
            return self._greet(self._service)
        except OSError as error:
            raise WireError(error.strerror or str(error)) from None

    def _greet(self, address: tuple[str, int]) -> Wire:
        with contextlib.ExitStack() as on_failure:
            wire = Wire(on_failure.enter_context(socket.create_connection(address, _CONNECT_SECONDS)))
            wire.socket.settimeout(5 * _CONNECT_SECONDS)
            greeting = wire.hear(1024)
            if greeting.get("version") != VERSION:
                fix = "use a trainer image of the operator's version"
                raise StorageError(f"the claim's server is of another release: {fix}", lasting=True)
            wire.say(proof=proof(self._token, greeting["challenge"]))
            self._pod = tuple(_answer(wire)["address"])
            wire.socket.settimeout(_ANSWER_SECONDS)
            on_failure.pop_all()
            return wire


@functools.cache
def _server(address: str, token: str, process: int) -> _Server:
    """One for each process, because a forked rank must not share its parent's connections."""
    return _Server(address, token)


def _answer(wire: Wire) -> Json:
    if "error" in (answer := wire.hear()):
        raise (SupersededError if answer.get("superseded") else StorageError)(
            answer["error"], answer["lasting"]
        )
    return answer


class _Download(io.RawIOBase):
    def __init__(self, wire: Wire, size: int) -> None:
        self._wire, self.left = wire, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._wire.fill(wanted := memoryview(buffer).cast("B")[: self.left])
        self.left -= len(wanted)
        return len(wanted)

    def readall(self) -> bytes:
        return self.read(self.left) or b""


class ServedFolder:
    """The server carries out each call on a VolumeFolder, so the files and the fence are a volume's."""

    def __init__(self, address: str, token: str, folder: str) -> None:
        """`folder` is relative to the claim."""
        self._address, self._token, self._folder = address, token, folder
        self.location = f"{STORAGE_MOUNT}/{folder}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        with self.stream(name) as found:
            return found[1].read() if found else None

    @contextlib.contextmanager
    def stream(
        self, name: str, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, IO[bytes]] | None]:
        with self._request("read", name, start=start, stop=stop) as wire:
            size = _answer(wire)["size"]
            download: Any = _Download(wire, size or 0)
            yield None if size is None else (size, download)
            if download.left:
                wire.socket.close()

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with self.stream(name, start, stop) as found:
            if found is None:
                raise StorageError(f"{self.location}/{name} is gone: restore it", lasting=True)
            return found[1].read()

    def names(self, subfolder: str) -> list[str]:
        return list(self._ask("list", subfolder)["names"])

    def sizes(self, beginning: str = "") -> Iterator[tuple[str, int]]:
        return ((name, size) for name, size, _ in self.files(beginning))

    def files(self, beginning: str) -> Iterator[tuple[str, int, datetime]]:
        for name, size, time in self._ask("measure", beginning)["files"]:
            yield name, size, datetime.fromtimestamp(time, UTC)

    def space(self) -> Space:
        return Space(*self._ask("examine", "")["space"])

    def write(self, name: str, content: bytes, *, guard: Guard = None) -> None:
        self.write_pieces(name, [content], guard=guard)

    def write_pieces(self, name: str, pieces: Iterable[bytes], *, guard: Guard = None) -> None:
        with self._request("write", name, guarded=guard is not None) as wire:
            wire.send_content(pieces)
            self._publish(wire, guard)

    def join(self, name: str, sources: list[str], *, guard: Guard, before_each: Callable[[], None]) -> None:
        before_each()
        with self._request("join", name, sources=sources, guarded=guard is not None) as wire:
            self._publish(wire, guard)

    def copy(self, name: str, new_name: str) -> bool:
        return bool(self._ask("copy", new_name, sources=[name])["is_done"])

    def cancel_writes(self, subfolder: str = "") -> None:
        self._ask("clean", subfolder)

    def extend(self, name: str, content: bytes, stored: int) -> None:
        with self._request("extend", name, stored=stored) as wire:
            wire.send_content([content])
            _answer(wire)

    def delete(self, name: str) -> None:
        self._ask("delete", name)

    def lock(self) -> contextlib.AbstractContextManager[object]:
        """Only pods have such a folder. Of two starts, the fence stops the older."""
        return contextlib.nullcontext()

    def scan_work(self) -> Json:
        """The `entries` of a work/ that has no generation, and the `sources` of those that lie elsewhere."""
        return self._ask("scan", "")

    def flatten_work(self, start: Start) -> None:
        """Behind the fence, makes work/ what its newest generation says, and removes the generations."""
        self._ask("flatten", "", start=start)

    def _publish(self, wire: Wire, guard: Guard) -> None:
        if guard:
            _answer(wire)  # the file lies aside, where a successor finds it and deletes it
            guard()
            wire.say()
        _answer(wire)

    def _ask(self, verb: str, name: str, **arguments: object) -> Json:
        with self._request(verb, name, **arguments) as wire:
            return _answer(wire)

    @contextlib.contextmanager
    def _request(self, verb: str, name: str, **arguments: object) -> Iterator[Wire]:
        try:
            with _server(self._address, self._token, os.getpid()).connection() as wire:
                wire.say(verb=verb, folder=self._folder, name=name, arguments=arguments)
                yield wire
        except WireError as error:
            raise ServerAwayError(
                f"the server of the run's claim does not answer ({error}): see the run's status"
            ) from None
