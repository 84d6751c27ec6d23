"""Runs that need a pass. Each waits once however often it is added, and is never in two passes."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from mnist_operator.cluster import ApiError

logger = logging.getLogger(__name__)

_LONGEST_BACKOFF = 30.0
# In a burst, giving each new run its Job matters more than reporting on the others, which still get turns.
_NEW_PER_KNOWN = 15


class WorkQueue:
    def __init__(self, is_new: Callable[[str], bool] = lambda key: False) -> None:
        self._is_new = is_new
        self._new: deque[str] = deque()
        self._known: deque[str] = deque()
        self._waiting = asyncio.Semaphore(0)
        self._turns = itertools.cycle([self._new] * _NEW_PER_KNOWN + [self._known])
        self._wanted: set[str] = set()
        self._busy: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: str) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._enqueue(key)

    def _enqueue(self, key: str) -> None:
        (self._new if self._is_new(key) else self._known).append(key)
        self._waiting.release()

    async def work(self, handle: Callable[[str], Awaitable[float | None]]) -> None:
        """Handles keys for ever. `handle` says in how many seconds it wants its key again, if at all."""
        while True:
            await self._waiting.acquire()
            key = (next(self._turns) or self._new or self._known).popleft()
            self._wanted.discard(key)
            self._busy.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                delay = await handle(key)
                self._failures.pop(key, None)
            except Exception as error:  # one bad run must not hold up the others
                failures = self._failures[key] = self._failures.get(key, 0) + 1
                delay = min(0.25 * 2 ** min(failures, 10), _LONGEST_BACKOFF)
                message = f"a pass failed, retrying in {delay:g} s: {error}"
                logger.warning(message, extra={"uid": key}, exc_info=not isinstance(error, ApiError))
            finally:
                self._busy.discard(key)
            if key in self._wanted:
                self._enqueue(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(0)  # a long queue of passes without calls must not starve the watches
