"""DeepSpeed's collectives, which it scatters over the whole step: their time, and their time limit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.comm import comm

from mnist_trainer.engines.stopwatch import NO_TIMEOUT, Stopwatch

_COLLECTIVES = (
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_reduce",
    "all_reduce_coalesced",
    "barrier",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
)


def without_timeouts() -> None:
    """DeepSpeed trains on a copy of the group, whose timeout would end the ranks that wait."""
    deepspeed.init_distributed()
    comm.cdb.new_group = partial(dist.new_group, timeout=NO_TIMEOUT)


def time_collectives(stopwatch: Stopwatch) -> None:
    backend = comm.cdb
    for name in _COLLECTIVES:
        collective = getattr(type(backend), name).__get__(backend)  # not an earlier engine's wrapper
        setattr(backend, name, _timed(collective, stopwatch))


class _TimedWork:
    def __init__(self, work: Any, stopwatch: Stopwatch) -> None:
        self._work = work
        self.wait = _timed(work.wait, stopwatch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _timed(call: Callable[..., Any], stopwatch: Stopwatch) -> Callable[..., Any]:
    def timed(*args: Any, **keywords: Any) -> Any:
        with stopwatch.waiting():
            result = call(*args, **keywords)
        return _TimedWork(result, stopwatch) if hasattr(result, "wait") else result

    return timed
