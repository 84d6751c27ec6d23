"""The API server as a pod reaches it without kubectl: with its service account, through `kubernetes`.

That package takes half a second to import, so this module is imported only where it is needed.
"""

import io
import json
import queue
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlencode, urlsplit

from kubernetes.client import ApiClient, Configuration
from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME, load_incluster_config
from pydantic.alias_generators import to_camel
from urllib3.exceptions import HTTPError

from mnist_api.model import Json
from mnist_api.names import API_VERSION, CONTAINER, KIND, PLURAL
from mnist_client.kube.connection import ClusterError, Connection, LogStream, Write
from mnist_client.kube.exec_stream import ExecStream

TOKEN = Path(SERVICE_TOKEN_FILENAME)
_ANSWER_SECONDS = 30
_STREAM_SECONDS = 330  # a little more than a watch lasts


class InCluster(Connection):
    def namespace(self) -> str:
        return self.flags.get("namespace") or TOKEN.with_name("namespace").read_text()

    def get(self, kind: str, name: str) -> Json | None:
        return self._call("GET", self._path(kind, name), may_be_gone=True) or None

    def items(
        self, kind: str, *, selector: str = "", fields: str = "", everywhere: bool = False
    ) -> list[Json]:
        query = urlencode({"labelSelector": selector, "fieldSelector": fields})
        return list(self.read(f"{self._path(kind, everywhere=everywhere)}?{query}")["items"])

    def create(self, resource: Json, *, dry_run: bool = False) -> Json:
        query = urlencode({"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {}))
        return self._call("POST", f"{self._path(resource['kind'])}?{query}", resource)

    def patch(self, kind: str, name: str, changes: Json) -> Json:
        return self._call("PATCH", self._path(kind, name), changes)

    def delete(self, kind: str, *names: str, force: bool = False) -> None:
        options: Json = {"propagationPolicy": "Background"} | ({"gracePeriodSeconds": 0} if force else {})
        for name in names:
            self._call("DELETE", self._path(kind, name), options, may_be_gone=True)

    def read(self, path: str) -> Json:
        return self._call("GET", path)

    def watch(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return self._request("GET", path, None, _STREAM_SECONDS)

    def log(self, pod: str, **options: str | int | bool) -> str:
        with self.watch(self._log_path(pod, options)) as text:
            return text.read().decode(errors="replace")

    def follow_log(self, pod: str, **options: str | int | bool) -> LogStream:
        closed, path = threading.Event(), self._log_path(pod, options | {"follow": True})

        def check() -> None:
            if closed.is_set():
                raise ClusterError("the log was closed")

        def lines() -> Iterator[bytes]:
            with suppress(ClusterError), self.checking(check).watch(path) as log:
                yield from log

        return LogStream(lines(), closed.set)

    @contextmanager
    def execute(self, pod: str, *command: str, write: Write | None = None) -> Iterator[IO[bytes]]:
        streams = {"stdin": "true" if write else "false", "stdout": "true", "stderr": "true"}
        query = urlencode({"container": CONTAINER, "command": command, **streams}, doseq=True)
        url = f"wss://kubernetes.default.svc{self._path('pod', pod)}/exec?{query}"
        with _connect() as connection, self._checked(lambda: _interrupt(connection)):
            stream = ExecStream(connection, url, self._headers())
            if write:
                stream.feed(write)
            yield (output := io.BufferedReader(stream, 1 << 16))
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
        return {"Authorization": _configuration().auth_settings()["BearerToken"]["value"], **user}

    def _call(self, method: str, path: str, body: Json | None = None, *, may_be_gone: bool = False) -> Json:
        """Empty if the object is gone, and may be."""
        try:
            with self._request(method, path, body, _ANSWER_SECONDS) as answer:
                return dict(json.loads(answer.read()))
        except ClusterError as error:
            if may_be_gone and error.not_found:
                return {}
            raise

    @contextmanager
    def _request(self, method: str, path: str, body: Json | None, seconds: float) -> Iterator[IO[bytes]]:
        with self._reading(self._retrying(lambda: self._accepted(method, path, body, seconds))) as answer:
            yield answer

    def _accepted(self, method: str, path: str, body: Json | None, seconds: float) -> Any:
        """Sends it from another thread, because a request that awaits its headers cannot be interrupted."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers, answers = self._headers() | {"Content-Type": kind}, queue.SimpleQueue[Any]()

        def send() -> None:
            try:
                answers.put(_send(method, path, headers, body, seconds))
            except Exception as error:
                answers.put(error)

        threading.Thread(target=send, daemon=True).start()
        with self._checked(lambda: answers.put(InterruptedError())):
            if isinstance(answer := answers.get(), Exception):
                raise ClusterError.unreachable(answer)
        if answer.status >= 300:
            with self._reading(answer):
                raise ClusterError.refused(
                    answer.status, answer.read(), answer.headers.get("Retry-After", "")
                )
        return answer

    @contextmanager
    def _reading(self, answer: Any) -> Iterator[IO[bytes]]:
        with answer, self._checked(lambda: _interrupt(answer.connection and answer.connection.sock)):
            try:
                yield answer
            except HTTPError as error:
                raise ClusterError.unreachable(error) from None


@cache
def _configuration() -> Any:
    """It reads the token anew once a minute. The pod's own API server is never behind its HTTPS_PROXY."""
    load_incluster_config(configuration := Configuration(proxy="", retries=False))
    return configuration


def _trust() -> ssl.SSLContext:
    trust = ssl.create_default_context(cafile=_configuration().ssl_ca_cert)
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13's default, which older clusters fail
    return trust


def _send(method: str, path: str, headers: dict[str, str], body: Json | None, seconds: float) -> Any:
    """Each request has a connection of its own, so that none is shared with a forked process."""
    api, url = ApiClient(_configuration()), _configuration().host + path
    api.rest_client.pool_manager.connection_pool_kw["ssl_context"] = _trust()
    return api.call_api(method, url, headers, body, _request_timeout=(_ANSWER_SECONDS, seconds)).response


def _connect() -> ssl.SSLSocket:
    server = urlsplit(_configuration().host)
    try:
        plain = socket.create_connection((server.hostname, server.port), _ANSWER_SECONDS)
        connection = _trust().wrap_socket(plain, server_hostname=server.hostname)
    except OSError as error:
        raise ClusterError.unreachable(error) from None
    connection.settimeout(None)  # a command may be silent for long
    return connection


def _interrupt(connection: socket.socket | None) -> None:
    """Wakes the thread that waits on it."""
    with suppress(OSError):
        if connection:
            socket.socket.shutdown(connection, socket.SHUT_RDWR)
