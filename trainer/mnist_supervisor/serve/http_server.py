"""One port for a worker's metrics, progress and probes."""

import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from mnist_api import names
from mnist_api.worker import Heartbeat
from mnist_supervisor.peers.listener import listen

_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True, kw_only=True)
class Routes:
    heartbeat: Callable[[], Heartbeat]
    is_ready: Callable[[], bool]
    is_alive: Callable[[], bool] = lambda: True
    metrics: Callable[[], bytes] = lambda: b""


def serve(routes: Routes, port: int, *, everywhere: bool) -> int:
    """Returns the port, which the system chooses if `port` is 0."""
    server = _Server(("", port), _Handler, bind_and_activate=False)
    server.socket.close()
    server.socket, server.routes = listen(port, everywhere=everywhere), routes
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
    return int(server.socket.getsockname()[1])


class _Server(socketserver.ThreadingTCPServer):
    """Not http.server's, which looks its own name up in DNS."""

    daemon_threads = True
    routes: Routes


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, content_type, body = self._answer(self.path.partition("?")[0], self.server.routes)
        try:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # a probe that has given up
            self.close_connection = True

    @staticmethod
    def _answer(route: str, routes: Routes) -> tuple[HTTPStatus, str, bytes]:
        match route:
            case names.METRICS_ROUTE:
                return HTTPStatus.OK, _METRICS, routes.metrics()
            case names.PROGRESS_ROUTE:
                body = routes.heartbeat().model_dump_json(by_alias=True, exclude_none=True)
                return HTTPStatus.OK, "application/json", body.encode()
            case names.HEALTH_ROUTE if not routes.is_alive():
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"the watchdog has stopped\n"
            case names.READY_ROUTE if not routes.is_ready():
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"waiting for the other workers\n"
            case names.HEALTH_ROUTE | names.READY_ROUTE:
                return HTTPStatus.OK, _TEXT, b"ok\n"
        return HTTPStatus.NOT_FOUND, _TEXT, b"not found\n"

    def log_message(self, *_: Any, **__: Any) -> None:
        """Probes would drown the log."""
