"""The three functions that a script calls."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from mnist_runtime import session as sessions
from mnist_runtime.errors import RunError
from mnist_runtime.logged import as_value
from mnist_runtime.session import attach

if TYPE_CHECKING:
    from mnist_runtime.loops.loop import Loop

_Batch = TypeVar("_Batch")
_OLDEST_TORCH = (2, 3)


def steps(
    loader: Iterable[_Batch],
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    state: Mapping[str, Any] | None = None,
) -> Iterator[tuple[int, _Batch]]:
    """Yields `(step, batch)`, going on from the newest checkpoint. `step` counts from 0 over all epochs.

    The loop ends after `epochs` or `max_steps`, whichever comes first, and with neither after one epoch.
    It keeps the models, optimizers and other state that the calling code holds, and whatever is in `state`.
    A name that `state` gives as None is left out. On a stop it saves, and the process ends.
    Every rank must call it, after `init_process_group`.
    """
    return _loop(loader, epochs, max_steps, state).steps()


def epochs(
    loader: Iterable[_Batch],
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    state: Mapping[str, Any] | None = None,
) -> Iterator[tuple[int, Iterator[tuple[int, _Batch]]]]:
    """As `steps`, for a loop with work between epochs: yields `(epoch, steps of that epoch)`, from 0."""
    return _loop(loader, epochs, max_steps, state).epochs()


def log(named: Mapping[str, Any] | None = None, /, **values: Any) -> None:
    """Records numbers, or tensors of one element, for this step. It never waits for a device or a peer."""
    if named:
        values = {str(name): value for name, value in named.items()} | values
    for name, value in values.items():
        values[name] = as_value(name, value)
    if session := sessions.attached or attach():
        session.log(values)


def _loop(loader: Any, epochs: Any, max_steps: Any, state: Mapping[str, Any] | None) -> "Loop":
    _require_torch()
    from mnist_runtime.loops.feed import Feed
    from mnist_runtime.loops.loop import Loop
    from mnist_runtime.loops.supervised import SupervisedLoop
    from mnist_runtime.saving.names import require_restorable
    from mnist_runtime.saving.variables import own_frames

    epochs, max_steps = _count("epochs", epochs), _count("max_steps", max_steps)
    epochs = 1 if epochs is None and max_steps is None else epochs
    if not isinstance(state := {} if state is None else state, Mapping):
        raise RunError(
            "InvalidConfig",
            f'steps() got a {type(state).__name__} as state: give a dict, as in {{"name": it}}',
        )
    package = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
    require_restorable(state, own_frames(package))
    if session := attach():
        return SupervisedLoop(session, Feed(loader, package), epochs, max_steps, state)
    return Loop(Feed(loader, package), epochs, max_steps)


def _count(name: str, value: Any) -> int | None:
    """Scripts write a large number as 1e5."""
    is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if value is not None and not (is_whole and value >= 0):
        raise RunError("InvalidConfig", f"steps() got {name}={value!r}: give a whole number from 0, or None")
    return None if value is None else int(value)


def _require_torch() -> None:
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise RunError(
            "InvalidConfig",
            f"steps() needs torch {oldest} or newer, and this Python has {torch.__version__}: "
            "use a newer torch, or run the script without steps()",
        )
