"""A growing stream as numbered files, and the thread that stores it now and then."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from mnist_store.folder import Folder

log = logging.getLogger(__name__)
# S3 cannot append, so a flush uploads the open segment again. This bounds what that costs.
SEGMENT_BYTES = 256 * 1024


@dataclass
class _Segment:
    number: int
    content: bytearray
    stored: int = 0


class Segments:
    """Not thread-safe. What could not be stored stays for the next flush."""

    def __init__(self, folder: Folder, name: Callable[[int], str], *, header: bytes = b"") -> None:
        self._folder = folder
        self._name = name
        self._header = header
        self._open: deque[_Segment] = deque()
        self.count = 0

    def append(self, record: bytes) -> None:
        if not self._open or len(self._open[-1].content) >= SEGMENT_BYTES:
            self._open.append(_Segment(self.count, bytearray(self._header)))
            self.count += 1
        self._open[-1].content += record

    def flush(self) -> None:
        while self._open:
            segment = self._open[0]
            if segment.stored < len(segment.content):
                self._folder.extend(self._name(segment.number), bytes(segment.content), segment.stored)
                segment.stored = len(segment.content)
            if len(self._open) == 1:
                return
            self._open.popleft()


class Flusher:
    """Calls `flush` in a thread every `seconds`, and once more when closed."""

    def __init__(self, what: str, flush: Callable[[], None], seconds: float) -> None:
        self._what = what
        self._flush = flush
        self._seconds = seconds
        self._closed = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._work, name=what, daemon=True)
        self._thread.start()

    def close(self, timeout: float | None) -> bool:
        """Whether everything was stored within `timeout`."""
        self._closed.set()
        self._thread.join(timeout)
        return self.has_ended and not self._failing

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def _work(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(self._seconds)
            try:
                self._flush()
                self._failing = False
            except Exception as error:
                if not self._failing:  # once for each outage: the warning itself goes to the log
                    log.warning("The %s could not be stored: %s", self._what, error)
                self._failing = True
