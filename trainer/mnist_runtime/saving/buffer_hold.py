"""Holds a buffer's memory just before a save, so that the loop does not wait for new pages."""

import atexit
import threading
import time
from collections.abc import Callable

from mnist_runtime.saving.buffer import Buffer
from mnist_runtime.waits import HOLD_THREAD


class BufferHold:
    """Only if there `is_room`, and for at most `seconds`. The buffer's content must be no longer needed."""

    def __init__(self, buffer: Buffer, is_room: Callable[[], bool], seconds: float) -> None:
        self._buffer, self._ended, self._cost = buffer, threading.Event(), 0.0
        arguments = is_room, seconds
        self._thread = threading.Thread(target=self._hold, args=arguments, name=HOLD_THREAD, daemon=True)
        self._thread.start()
        atexit.register(self.end)  # a thread that is still inside torch would abort the process

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    def end(self) -> float:
        """Leaves the buffer to the caller, who must set it aside. Returns the CPU time that it has taken."""
        self._ended.set()
        self._thread.join()
        atexit.unregister(self.end)
        return self._cost

    def _hold(self, is_room: Callable[[], bool], seconds: float) -> None:
        if is_room():
            self._buffer.take_back()
        self._cost = time.thread_time()
        if not self._ended.wait(seconds):
            self._buffer.set_aside()
