"""Serves a claim that only one node can mount to the workers of one run. See docs/storage.md.

It keeps nothing but the files, so another pod can take its place at any moment.
"""

import argparse
import contextlib
import hmac
import logging
import os
import secrets
import signal
import socket
import socketserver
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mnist_api.failure import TrainingError
from mnist_api.model import Json
from mnist_api.names import GENERATIONS_FOLDER, SERVER_PORT, SERVER_TOKEN_VARIABLE, WORK_FOLDER
from mnist_store.folder import Guard, StorageError
from mnist_store.plain_work import flatten_work, mark_as_served
from mnist_store.starts import Start, SupersededError, require_newest
from mnist_store.volume import VolumeFolder
from mnist_store.wire import BLOCK_BYTES, VERSION, Wire, WireError, proof
from mnist_store.work_files import parents_of
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder.work_undo import close_journal, journals_beside, whole_work

log = logging.getLogger(__name__)
_GREETING_SECONDS = 5
_READING = ("read", "list", "measure", "examine", "scan")
_CHANGING = ("write", "join", "copy", "extend", "delete", "clean", "flatten")


class ClaimServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], root: Path, own_folder: str, token: str) -> None:
        """Workers may read all of `root`, as for resumeFrom, and change only their run's `own_folder`."""
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, _Conversation)
        self.root, self.own_folder, self.token = root, own_folder, token
        self.workers: set[Wire] = set()
        self.appending, self.reshaping = threading.Lock(), threading.Lock()


class _Conversation(socketserver.BaseRequestHandler):
    server: ClaimServer

    def handle(self) -> None:
        self._wire = wire = Wire(self.request)
        try:
            if self._admit():
                self.server.workers.add(wire)
                while True:
                    self._answer(**wire.hear())
        except WireError:
            pass
        finally:
            self.server.workers.discard(wire)

    def _admit(self) -> bool:
        wire, challenge = self._wire, secrets.token_hex(16)
        wire.socket.settimeout(_GREETING_SECONDS)
        wire.say(version=VERSION, challenge=challenge)
        given = ascii(wire.hear(1024).get("proof"))
        if not hmac.compare_digest(given, ascii(proof(self.server.token, challenge))):
            log.warning("Refused %s, which lacks the run's token", self.client_address[0])
            wire.say(error="the claim's server refuses this token: suspend and resume the run", lasting=True)
            return False
        wire.say(address=wire.socket.getsockname()[:2])
        wire.socket.settimeout(None)
        return True

    def _answer(self, verb: str, folder: str, name: str, arguments: Json) -> None:
        self._content: Iterator[Any] = self._wire.content() if verb in ("write", "extend") else iter(())
        try:
            self._check(verb, folder, [name, *arguments.get("sources", ())])
            answer = getattr(self, f"_{verb}")(VolumeFolder(self.server.root / folder), name, **arguments)
        except TrainingError as error:
            lasting = error.lasting if isinstance(error, StorageError) else True
            answer = {"error": error.message, "lasting": lasting}
            answer["superseded"] = isinstance(error, SupersededError)
            for _ in self._content:  # the worker listens only once it has sent all
                pass
        if answer is not None:
            self._wire.say(**answer)

    def _check(self, verb: str, folder: str, names: list[str]) -> None:
        for path in (folder, *names):
            if path.startswith("/") or "\0" in path or ".." in path.split("/"):
                raise StorageError(f"{path!r} leads out of the claim: give a path within it", lasting=True)
        if verb in _READING:
            return
        if verb not in _CHANGING or folder != self.server.own_folder:
            raise StorageError(
                f"cannot {verb} in {folder!r}: a run changes only its own folder", lasting=True
            )
        if any((self.server.root / folder / parent).is_symlink() for parent in parents_of(names[0])):
            raise StorageError(f"cannot {verb} {names[0]}, which is behind a link: remove that", lasting=True)

    # Reading

    def _read(self, folder: VolumeFolder, name: str, start: int, stop: int | None) -> Json | None:
        with contextlib.ExitStack() as stack:
            if (found := stack.enter_context(folder.stream(name))) is None:
                return {"size": None}
            size = max(0, min(found[0], found[0] if stop is None else stop) - start)
            self._wire.say(size=size)
            with contextlib.suppress(OSError):
                if not size or self._wire.socket.sendfile(found[1], start, size) == size:
                    return None
        raise WireError("the file was not sent whole")

    def _list(self, folder: VolumeFolder, subfolder: str) -> Json:
        with self.server.reshaping:  # a new start must not go on from a generation that is being removed
            pass
        return {"names": folder.names(subfolder)}

    def _measure(self, folder: VolumeFolder, beginning: str) -> Json:
        return {"files": [(name, size, time.timestamp()) for name, size, time in folder.files(beginning)]}

    def _examine(self, folder: VolumeFolder, _: str) -> Json:
        return {"space": folder.space()}

    def _scan(self, folder: VolumeFolder, _: str) -> Json:
        """Of a work/ that a script wrote to on the mounted claim, or that has been flattened."""
        with self.server.reshaping:
            if folder.path == self.server.root / self.server.own_folder:
                for journal in journals_beside(folder.path / WORK_FOLDER):
                    close_journal(journal, undo=True)
            work = whole_work(folder)
        sources = {
            name: os.path.relpath(path, folder.path.resolve())
            for name, path in work.paths.items()
            if Path(path) != folder.path / WORK_FOLDER / name
        }
        return {"entries": work.entries, "sources": sources}

    # Changing

    def _write(self, folder: VolumeFolder, name: str, guarded: bool) -> Json:
        if name.startswith(f"{GENERATIONS_FOLDER}/"):
            mark_as_served(folder)
        folder.write_pieces(name, self._content, guard=self._guard(guarded))
        return {}

    def _join(self, folder: VolumeFolder, name: str, sources: list[str], guarded: bool) -> Json:
        folder.write_pieces(name, _blocks(folder, sources), guard=self._guard(guarded))
        return {}

    def _copy(self, folder: VolumeFolder, name: str, sources: list[str]) -> Json:
        return {"is_done": folder.copy(sources[0], name)}

    def _guard(self, guarded: bool) -> Guard:
        def await_the_workers_guard() -> None:
            self._wire.say()
            self._wire.hear()

        return await_the_workers_guard if guarded else None

    def _extend(self, folder: VolumeFolder, name: str, stored: int) -> Json:
        content = b"".join(map(bytes, self._content))
        with self.server.appending:  # a request that was given up may still be under way
            folder.extend(name, content, stored)
        return {}

    def _delete(self, folder: VolumeFolder, name: str) -> Json:
        folder.delete(name)
        return {}

    def _clean(self, folder: VolumeFolder, subfolder: str) -> Json:
        folder.cancel_writes(subfolder, below=subfolder == WORK_FOLDER)
        return {}

    def _flatten(self, folder: VolumeFolder, _: str, start: list[Any]) -> Json:
        with self.server.reshaping:
            require_newest(folder, Start(*start))
            flatten_work(folder)
        return {}


def _blocks(folder: VolumeFolder, names: Iterable[str]) -> Iterator[bytes]:
    for name in names:
        with folder.stream(name) as found:
            if found is None:
                raise StorageError(f"{folder.location}/{name} is gone: try again")
            while block := found[1].read(BLOCK_BYTES):
                yield block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="where the claim is mounted")
    parser.add_argument("--folder", required=True, help="the run's, within it")
    parser.add_argument("--host", required=True, help="the address to listen on")
    parser.add_argument("--port", type=int, default=SERVER_PORT)
    flags = parser.parse_args()
    if not (token := os.environ.get(SERVER_TOKEN_VARIABLE)):
        sys.exit(f"{SERVER_TOKEN_VARIABLE} is not set: set it to the token that the workers have")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    signal.pthread_sigmask(signal.SIG_BLOCK, stops := {signal.SIGTERM, signal.SIGINT})
    server = ClaimServer((flags.host, flags.port), flags.root.resolve(), flags.folder, token)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    log.info("Serving %s on port %d", flags.root, server.server_address[1])
    number = signal.sigwait(stops)
    # A drain evicts a worker and this pod together, and the workers have yet to save.
    log.info("Stopping once the workers have left")
    wait_until(lambda: not server.workers)
    sys.exit(128 + number)  # never 0, or its Job would count as complete


if __name__ == "__main__":
    main()
