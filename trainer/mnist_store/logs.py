"""Each worker's log, stored beside the result so that it outlives the pod."""

import re
import secrets
import threading
from collections import deque
from datetime import UTC, datetime

from mnist_api.names import LOGS_FOLDER
from mnist_store.folder import Folder
from mnist_store.segments import Flusher, Segments

LOG_NAME = re.compile(rf"{LOGS_FOLDER}/worker-\d+/(\d+-\d{{8}}T\d{{12}}Z-[0-9a-f]{{4}})\.(\d+)\.log")
# Of one start's log, the first segment and this many of the last are kept: about 64 MiB.
KEPT_SEGMENTS = 256
# What may wait in memory while the storage is away.
BACKLOG_BYTES = 8 * 1024 * 1024
_PIECE_BYTES = 16 * 1024


class LogShipper:
    """Starts a thread, and never raises or blocks for the storage's sake."""

    def __init__(self, folder: Folder, attempt: int | None, worker: int, *, every_seconds: float = 5) -> None:
        start = f"{attempt or 0:06d}-{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{secrets.token_hex(2)}"
        self._folder = folder
        self._stem = f"{LOGS_FOLDER}/worker-{worker}/{start}"
        self._segments = Segments(folder, self._name)
        self._oldest_kept = 1
        self._lock = threading.RLock()  # a signal handler may log while its thread holds this
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._dropped_bytes = 0
        self._flusher = Flusher("log", self._flush, every_seconds)

    def write(self, text: str) -> None:
        content = text.encode(errors="backslashreplace")
        with self._lock:
            self._backlog.extend(
                content[at : at + _PIECE_BYTES] for at in range(0, len(content), _PIECE_BYTES)
            )
            self._backlog_bytes += len(content)
            while self._backlog_bytes > BACKLOG_BYTES:  # the last lines matter most
                size = len(self._backlog.popleft())
                self._backlog_bytes -= size
                self._dropped_bytes += size

    def close(self, timeout: float | None) -> bool:
        """Whether the log was stored to its end within `timeout`."""
        return self._flusher.close(timeout)

    def _name(self, number: int) -> str:
        return f"{self._stem}.{number:06d}.log"

    def _flush(self) -> None:
        self._segments.flush()  # first, so that in an outage the text stays in the bounded backlog
        with self._lock:
            pieces, dropped = self._backlog, self._dropped_bytes
            self._backlog, self._backlog_bytes, self._dropped_bytes = deque(), 0, 0
        if dropped:
            self._segments.append(f"\n[{dropped} bytes of the log could not be stored in time]\n".encode())
        for piece in pieces:
            self._segments.append(piece)
        self._segments.flush()
        while self._oldest_kept < self._segments.count - KEPT_SEGMENTS:
            self._folder.delete(self._name(self._oldest_kept))
            self._oldest_kept += 1


def read_log(folder: Folder, worker: int) -> str:
    """The worker's log over all its starts, oldest first."""
    parts, expected = [], dict[str, int]()
    for match in filter(None, map(LOG_NAME.fullmatch, folder.names(f"{LOGS_FOLDER}/worker-{worker}"))):
        if int(match[2]) != expected.get(match[1], 0):
            parts.append(b"\n[the middle of this long log was not kept]\n")
        expected[match[1]] = int(match[2]) + 1
        parts.append(folder.read(match[0]) or b"")
    return b"".join(parts).decode(errors="replace")
