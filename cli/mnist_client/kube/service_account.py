"""The API server as a pod reaches it without kubectl: with the token that the kubelet keeps fresh."""

import http.client
import io
import json
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote, urlencode

import websocket
from pydantic.alias_generators import to_camel

from mnist_api.model import Json
from mnist_api.names import API_VERSION, CONTAINER, KIND, PLURAL
from mnist_client.kube.channels import PROTOCOLS, Channels
from mnist_client.kube.connection import ClusterError, Connection, LogStream, Write

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_CONNECT_SECONDS = 30
_SILENT_SECONDS = 330  # a little more than a watch lasts


def is_available() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (ACCOUNT / "token").exists()


class ServiceAccount(Connection):
    def namespace(self) -> str:
        return self.flags.get("namespace") or (ACCOUNT / "namespace").read_text()

    def get(self, kind: str, name: str) -> Json | None:
        return self._call("GET", self._path(kind, name), may_be_gone=True)

    def items(
        self, kind: str, *, selector: str = "", fields: str = "", everywhere: bool = False
    ) -> list[Json]:
        query = urlencode({"labelSelector": selector, "fieldSelector": fields})
        return list(self.read(f"{self._path(kind, everywhere=everywhere)}?{query}")["items"])

    def create(self, resource: Json, *, dry_run: bool = False) -> Json:
        query = urlencode({"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {}))
        return self._call("POST", f"{self._path(resource['kind'])}?{query}", resource) or {}

    def patch(self, kind: str, name: str, changes: Json) -> Json:
        return self._call("PATCH", self._path(kind, name), changes) or {}

    def delete(self, kind: str, *names: str, force: bool = False) -> None:
        options: Json = {"propagationPolicy": "Background"} | ({"gracePeriodSeconds": 0} if force else {})
        for name in names:
            self._call("DELETE", self._path(kind, name), options, may_be_gone=True)

    def read(self, path: str) -> Json:
        return self._call("GET", path) or {}

    @contextmanager
    def watch(self, path: str) -> Iterator[IO[bytes]]:
        with self._connected() as connection:
            yield self._accepted(connection, path)

    def log(self, pod: str, **options: str | int | bool) -> str:
        with self.watch(self._log_path(pod, options)) as text:
            return text.read().decode(errors="replace")

    def follow_log(self, pod: str, **options: str | int | bool) -> LogStream:
        connection, path = _connection(), self._log_path(pod, options | {"follow": True})

        def lines() -> Iterator[bytes]:
            with suppress(OSError, http.client.HTTPException, ClusterError):
                yield from self._accepted(connection, path)
            connection.close()

        return LogStream(lines(), lambda: _hang_up(connection.sock))

    @contextmanager
    def execute(self, pod: str, *command: str, write: Write | None = None) -> Iterator[IO[bytes]]:
        with self._executing(pod, command, stdin=bool(write)) as channels:
            if write:
                channels.feed(write)
            yield (output := io.BufferedReader(channels, 1 << 16))
            output.read()  # the exit code comes last

    def _path(self, kind: str, name: str = "", *, everywhere: bool = False) -> str:
        """`kind` is as kubectl takes it. All that the client uses, but its own, are of the core group."""
        plural = PLURAL if kind.startswith((KIND, PLURAL)) else f"{kind.lower().removesuffix('s')}s"
        parts = [] if everywhere or plural == "nodes" else ["namespaces", self.namespace()]
        rest = "/".join(quote(part, safe="") for part in (*parts, plural, name) if part)
        return f"/apis/{API_VERSION}/{rest}" if plural == PLURAL else f"/api/v1/{rest}"

    def _log_path(self, pod: str, options: Json) -> str:
        query = {
            "tailLines" if name == "tail" else to_camel(name): "true" if value is True else value
            for name, value in options.items()
            if value not in ("", -1)
        }
        return f"{self._path('pod', pod)}/log?{urlencode(query)}"

    def _headers(self) -> dict[str, str]:
        user = {"Impersonate-User": self.flags["as"]} if "as" in self.flags else {}
        return {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text().strip()}", **user}

    def _call(
        self, method: str, path: str, body: Json | None = None, *, may_be_gone: bool = False
    ) -> Json | None:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self._connected() as connection:
            content = None if body is None else json.dumps(body)
            connection.request(method, path, content, self._headers() | {"Content-Type": kind})
            text = (answer := connection.getresponse()).read()
        if answer.status < 300:
            return dict(json.loads(text))
        if may_be_gone and answer.status == 404 and text.startswith(b"{"):
            return None
        raise _refusal(answer.status, text)

    def _accepted(self, connection: http.client.HTTPSConnection, path: str) -> http.client.HTTPResponse:
        connection.request("GET", path, headers=self._headers())
        connection.sock.settimeout(_SILENT_SECONDS)
        if (answer := connection.getresponse()).status >= 300:
            raise _refusal(answer.status, answer.read())
        return answer

    @contextmanager
    def _executing(self, pod: str, command: tuple[str, ...], *, stdin: bool) -> Iterator[Channels]:
        streams = dict.fromkeys(["stdout", "stderr", *["stdin"] * stdin], "true")
        query = urlencode({"container": CONTAINER, "command": command, **streams}, doseq=True)
        with self._connected() as connection:
            connection.sock.settimeout(None)
            try:
                opened = websocket.create_connection(
                    f"wss://kubernetes.default.svc{self._path('pod', pod)}/exec?{query}",
                    socket=connection.sock,
                    header=self._headers(),
                    subprotocols=PROTOCOLS,
                    suppress_origin=True,
                )
            except websocket.WebSocketBadStatusException as error:
                raise _refusal(error.status_code, error.resp_body or b"") from None
            yield Channels(opened)

    @contextmanager
    def _connected(self) -> Iterator[http.client.HTTPSConnection]:
        with closing(_connection()) as connection, self._checked(lambda: _hang_up(connection.sock)):
            try:
                connection.connect()
                yield connection
            except (OSError, http.client.HTTPException, websocket.WebSocketException) as error:
                if (
                    isinstance(error, OSError) and error.filename
                ):  # the caller's own, at a file of this machine
                    raise
                raise ClusterError(f"cannot reach the API server: {error}") from None


def _connection() -> http.client.HTTPSConnection:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    trust.verify_flags &= (
        ~ssl.VERIFY_X509_STRICT
    )  # Python 3.13's default, which older clusters' authorities fail
    return http.client.HTTPSConnection(host, port, timeout=_CONNECT_SECONDS, context=trust)


def _hang_up(connected: socket.socket | None) -> None:
    """Wakes the thread that waits on it."""
    with suppress(OSError):
        if connected:
            socket.socket.shutdown(connected, socket.SHUT_RDWR)


def _refusal(status: int, body: bytes) -> ClusterError:
    """In kubectl's words."""
    try:
        found = json.loads(body)
        return ClusterError(f"Error from server ({found.get('reason') or status}): {found['message']}")
    except (ValueError, KeyError):
        unknown = f'the server has no resource type "{PLURAL}"'
        return ClusterError(unknown if status == 404 else f"the API server answered {status}: try again")
