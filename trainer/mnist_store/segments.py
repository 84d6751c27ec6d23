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

    def __init__(
        self, folder: Folder, name: Callable[[int], str], *, header: bytes = b"", first: int = 0
    ) -> None:
        self._folder = folder
        self._name = name
        self._header = header
        self._open: deque[_Segment] = deque()
        self.count = first

    @property
    def room(self) -> int:
        """The bytes that fill the open segment. 0 if the next record begins a new one."""
        return max(0, SEGMENT_BYTES - len(self._open[-1].content)) if self._open else 0

    def append(self, record: bytes) -> None:
        if not self.room:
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
        self._wake, self._closed = threading.Event(), False
        self._failing = False
        self._thread = threading.Thread(target=self._work, name=what, daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        """Flushes now, unless the storage is away."""
        if not (self._failing or self._wake.is_set()):
            self._wake.set()

    def close(self, timeout: float | None) -> bool:
        """Whether everything was stored within `timeout`."""
        self._closed = True
        self._wake.set()
        self._thread.join(timeout)
        return self.has_ended and not self._failing

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def _work(self) -> None:
        closed = False
        while not closed:
            self._wake.wait(self._seconds)
            self._wake.clear()
            closed = self._closed
            try:
                self._flush()
                self._failing = False
            except Exception as error:
                if not self._failing:  # once for each outage: the warning itself goes to the log
                    log.warning("The %s could not be stored: %s", self._what, error)
                self._failing = True
