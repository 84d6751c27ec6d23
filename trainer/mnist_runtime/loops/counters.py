"""The `enumerate`, `islice` or `zip` that a script has put around its loop, which starts anew on a resume."""

import ctypes
import gc
import inspect
import itertools
import sys
import traceback
from types import FrameType, GeneratorType
from typing import Any

# Neither can be told to count on while it is asking for an item. So these are the places, in words after the
# object's header, of the count and of the iterator that is counted.
_LAYOUTS: dict[type, tuple[int, int]] = {enumerate: (0, 1), itertools.islice: (4, 0)}
_WRAPPERS = (*_LAYOUTS, zip, map)


def advance(items: int) -> list[str]:
    """Moves on all that counts the items of the calling generator. Returns the names of those it cannot."""
    frames = {
        *itertools.takewhile(_passes_on, (frame for frame, _ in traceback.walk_stack(sys._getframe(1))))
    }
    found = [each for each in gc.get_objects() if type(each) in _WRAPPERS]
    return [type(each).__name__ for each in found if _is_asking(each, frames) and not _move(each, items)]


def _passes_on(frame: FrameType) -> bool:
    """Whether it hands the items on. What is around the first call that does not counts something else."""
    code, is_ours = frame.f_code, str(frame.f_globals.get("__name__")).startswith("mnist_runtime.")
    return is_ours or code.co_name == "__next__" or bool(code.co_flags & inspect.CO_GENERATOR)


def _sources(wrapper: Any) -> list[Any]:
    """The iterators that it reads. The first tuple of `zip` and `map` holds them."""
    parts = gc.get_referents(wrapper)
    if type(wrapper) in _LAYOUTS:
        return [each for each in parts if hasattr(type(each), "__next__")]
    return next((list(each) for each in parts if type(each) is tuple), [])


def _is_asking(wrapper: Any, frames: set[FrameType]) -> bool:
    if type(wrapper) is GeneratorType:
        return wrapper.gi_frame in frames
    return type(wrapper) in _WRAPPERS and any(_is_asking(each, frames) for each in _sources(wrapper))


def _move(wrapper: Any, items: int) -> bool:
    sources = _sources(wrapper)
    if type(wrapper) not in _LAYOUTS:
        return len(sources) == 1
    count, source = _LAYOUTS[type(wrapper)]
    words = ctypes.cast(id(wrapper) + object.__basicsize__, ctypes.POINTER(ctypes.c_ssize_t))
    if is_as_expected := words[source] == id(sources[0]):
        words[count] += items
    return bool(is_as_expected)
