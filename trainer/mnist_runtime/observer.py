"""Sees an unchanged script's steps, through torch's hook on all optimizers, and its loaders' batches."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mnist_runtime.session import attach, current

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


class OptimizerObserver:
    def __init__(self) -> None:
        self.calls = 0
        self._stepped: set[int] = set()
        """A script may have several optimizers. A new step has begun when one of them comes again."""
        self._untaken: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    def take_stepped(self) -> list[Optimizer]:
        """The optimizers that have stepped since the last call, inner ones too."""
        stepped = list(self._untaken.values())
        self._untaken.clear()
        return stepped

    def see_step(self, optimizer: Any, *_: object) -> None:
        if _is_compiling():
            return
        self._untaken[id(optimizer)] = optimizer
        if not (session := attach()):
            return
        self.calls += 1
        if isinstance(rate := optimizer.param_groups[0].get("lr"), float):
            session.shared.learning_rate = rate
        if not session.counts_optimizer_steps:
            return
        if not self._stepped:
            session.end_step(max(session.shared.step + 1, _steps_in_state(optimizer)))
        elif id(optimizer) in self._stepped:
            self._stepped.clear()
            session.end_step(session.shared.step + 1)
        self._stepped.add(id(optimizer))


@functools.cache
def observe() -> OptimizerObserver:
    observer = OptimizerObserver()
    register_optimizer_step_post_hook(observer.see_step)
    next_batch = _BaseDataLoaderIter.__next__

    @functools.wraps(next_batch)
    def seen(iterator: Any) -> Any:
        if session := current():
            session.shared.activity += 1
        return next_batch(iterator)

    _BaseDataLoaderIter.__next__ = seen  # type: ignore[method-assign, assignment]
    return observer


def _steps_in_state(optimizer: Any) -> int:
    """Adam and its kin count, so a script that has loaded its own snapshot does not show step 1 again."""
    try:
        return int(next(iter(optimizer.state.values()))["step"])
    except (StopIteration, KeyError, TypeError, ValueError, RuntimeError):
        return 0
