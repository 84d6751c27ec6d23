"""One port for a worker's metrics, progress and probes."""

import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from mnist_api import names
from mnist_api.worker import Heartbeat
from mnist_supervisor.peers.listener import listen
from mnist_supervisor.serve.state import WorkerState

_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


def serve(
    state: Callable[[], WorkerState], heartbeat: Callable[[], Heartbeat], port: int, *, everywhere: bool
) -> int:
    """`state` gives that of the current round. Returns the port, which the system chooses if `port` is 0."""
    server = _Server(("", port), _Handler, bind_and_activate=False)
    server.socket.close()
    server.socket, server.state, server.heartbeat = listen(port, everywhere=everywhere), state, heartbeat
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
    return int(server.socket.getsockname()[1])


class _Server(socketserver.ThreadingTCPServer):
    """Not http.server's, which looks its own name up in DNS."""

    daemon_threads = True
    state: Callable[[], WorkerState]
    heartbeat: Callable[[], Heartbeat]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, content_type, body = self._answer(self.path.partition("?")[0], self.server.state())
        try:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # a probe that has given up
            self.close_connection = True

    def _answer(self, route: str, state: WorkerState) -> tuple[HTTPStatus, str, bytes]:
        match route:
            case names.METRICS_ROUTE:
                from mnist_supervisor.serve.metrics import render  # not needed to start

                return HTTPStatus.OK, _METRICS, render(state)
            case names.PROGRESS_ROUTE:
                body = self.server.heartbeat().model_dump_json(by_alias=True, exclude_none=True)
                return HTTPStatus.OK, "application/json", body.encode()
            case names.HEALTH_ROUTE if not state.watchdog_alive:
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"the watchdog has stopped\n"
            case names.READY_ROUTE if not (state.met or state.config.round):
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"waiting for the other workers\n"
            case names.HEALTH_ROUTE | names.READY_ROUTE:
                return HTTPStatus.OK, _TEXT, b"ok\n"
        return HTTPStatus.NOT_FOUND, _TEXT, b"not found\n"

    def log_message(self, *_: Any, **__: Any) -> None:
        """Probes would drown the log."""
