"""Transfers in threads, with a bound on what is in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def ordered_map(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """As `Executor.map`, but it takes an item only when a thread is free for it, and none after a failure.

    No call is still running when it has ended or raised.
    """
    with ThreadPoolExecutor(threads) as pool:
        running = deque[Future[_Result]]()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
