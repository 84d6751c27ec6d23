"""Reads where this process's threads are, from a thread beside them."""

import gc
import sys
from itertools import chain
from operator import methodcaller
from types import FrameType
from typing import Any

_call = methodcaller("__call__")
_read = sys._current_frames  # noqa: TID251
_CALLS_IF_COLLECTING: dict[bool, tuple[Any, ...]] = {
    True: (gc.disable, _read, gc.enable),
    False: (gc.disable, _read),
}


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame, by its `ident`.

    Python 3.11 may collect garbage in `sys._current_frames`, under a lock that a finalizer or a new thread
    never gets (CPython issue 106883), so the collector is off meanwhile. No Python code runs
    between these calls: a script's thread could find the collector off, or have its own setting undone.
    """
    calls = chain.from_iterable(map(_CALLS_IF_COLLECTING.__getitem__, map(_call, [gc.isenabled])))
    frames: dict[int, FrameType] = list(map(_call, calls))[1]
    return frames


def position_of(frame: FrameType | None) -> list[tuple[int, int]]:
    """Stays the same while a thread is inside one call."""
    position = []
    while frame:
        position.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return position
