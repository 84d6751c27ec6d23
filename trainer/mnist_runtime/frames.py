"""Reads where this process's threads are, from a thread beside them.

It gives out no frames, as a frame keeps its local variables alive after its function has returned.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_SPARE_ALLOCATIONS = 100_000


class Call(NamedTuple):
    file: str
    function: str
    line: int
    instruction: int


Stack = list[Call]
"""The innermost call first. It stays the same while its thread is inside one call of native code."""


def main_stack() -> Stack:
    with _collection_put_off():
        return _stack(sys._current_frames().get(threading.main_thread().ident or 0))  # noqa: TID251


def all_stacks() -> dict[int, Stack]:
    """By each thread's `ident`."""
    with _collection_put_off():
        return {ident: _stack(frame) for ident, frame in sys._current_frames().items()}  # noqa: TID251


def _stack(frame: FrameType | None) -> Stack:
    stack = []
    while frame:
        stack.append(Call(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 0, frame.f_lasti))
        frame = frame.f_back
    return stack


@contextlib.contextmanager
def _collection_put_off() -> Iterator[None]:
    """Python 3.11 may collect garbage while it makes the object for another thread's frame.

    In `sys._current_frames` a finalizer can then deadlock (CPython issue 106883), and in `f_back` it can let
    that thread return from the frame, which crashes. The collector is not switched off, because the script
    or a process that it forks meanwhile could keep that setting. If one keeps the raised threshold, its
    garbage is only collected later. One thread alone may call this.
    """
    usual = gc.get_threshold()[0]
    if sys.version_info[:2] != (3, 11) or not usual:
        yield
        return
    gc.set_threshold(raised := max(usual, gc.get_count()[0] + _SPARE_ALLOCATIONS))
    try:
        yield
    finally:
        if gc.get_threshold()[0] == raised:  # else the script has set its own
            gc.set_threshold(usual)
