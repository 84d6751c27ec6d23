"""Sees where a script waits inside torch: for a batch, in a collective, and after a backward pass."""

import functools
from collections.abc import Callable
from math import isfinite
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mnist_runtime import session as sessions
from mnist_runtime.compiled import never_compiled
from mnist_runtime.timing import PEERS, READ, StepTimer

_set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier", "alltoall", "alltoall_base"),
    *("allgather", "_allgather_base", "allgather_into_tensor_coalesced", "gather", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)
_has_peers = False


def watch_loaders() -> None:
    next_batch = _BaseDataLoaderIter.__next__

    @functools.wraps(next_batch)
    def read(iterator: Any) -> Any:
        if (session := sessions.attached) is None:
            return next_batch(iterator)
        session.shared.activity += 1
        session.loader_workers = iterator._num_workers
        if not (timer := session.timer).may_begin():
            return next_batch(iterator)
        if session.shared.profile_steps:  # an evaluation has no steps, and may be long
            session.profiler.stop_if_large()
        timer.is_in_span, began = True, timer.mark()
        try:
            return next_batch(iterator)
        finally:
            timer.end_span(READ, began)

    _BaseDataLoaderIter.__next__ = read  # type: ignore[method-assign, assignment]


def watch_backward() -> None:
    """Its root is the rank's own loss, whether the script logs it or not."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    @never_compiled
    def wrapped_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
        session = sessions.attached
        if not (session and roots and options.get("accumulate_grad")):
            return run(roots, *arguments, **options)
        is_loss = type(root := roots[0]) is Tensor and not root.ndim
        is_fine = is_loss and root.is_cpu and isfinite(root.tolist())
        if is_fine and not _has_peers:
            return run(roots, *arguments, **options)
        compiler = _set_compiler(None)
        try:
            if is_loss and not is_fine:
                session.divergence.see_own_loss(root, session.shared.step + 1)
            wait = _WaitAfterBackward(session.timer, root) if _has_peers else None
        finally:
            _set_compiler(compiler)
        try:
            return run(roots, *arguments, **options)
        finally:
            if wait:
                wait.end()

    autograd._engine_run_backward = wrapped_backward


class _WaitAfterBackward:
    """DDP waits for its sums in a callback at the end of the pass. One queued earlier comes first."""

    def __init__(self, timer: StepTimer, root: Any) -> None:
        self._timer, self._began, self._hook = timer, list[Any](), None
        if timer.is_in_backward:  # as under activation checkpointing
            return
        if timer.may_begin() and (node := getattr(root, "grad_fn", None)) and not _compiles_backward():
            timer.is_in_backward, self._hook = True, node.register_prehook(self._queue)

    @never_compiled
    def _queue(self, _: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._begin)

    @never_compiled
    def _begin(self) -> None:
        self._timer.is_in_span = True
        self._began.append(self._timer.mark())

    @never_compiled
    def end(self) -> None:
        if self._hook:
            self._timer.is_in_backward = False
            self._hook.remove()
        if self._began:
            self._timer.end_span(PEERS, self._began[0])


def _compiles_backward() -> bool:
    """Compiled autograd would trace the hook."""
    module = getattr(vars(torch).get("_dynamo"), "compiled_autograd", None)
    return bool(getattr(module, "compiled_autograd_enabled", False))


@functools.cache
def watch_collectives() -> None:
    """Once the script has peers."""
    global _has_peers
    _has_peers = True
    for owner, name in ((dist.Work, "wait"), (dist, "_broadcast_coalesced")):  # the second is DDP's buffers
        setattr(owner, name, _waiting(getattr(owner, name)))


@functools.cache
def watch_gpu_collectives() -> None:
    """NCCL may run one on the caller's own stream, and then gives nothing to wait for."""
    for name in _COLLECTIVES if _has_peers else ():
        if collective := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, _waiting(collective))


def _waiting(call: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def wrapped_collective(*arguments: Any, **options: Any) -> Any:
        timer = (session := sessions.attached) and session.timer
        # On a GPU, the backward pass runs in another thread.
        if not timer or not (timer.may_begin() or (timer.is_in_backward and not timer.is_in_span)):
            return call(*arguments, **options)
        timer.is_in_span, began = True, timer.mark()
        try:
            return call(*arguments, **options)
        finally:
            timer.end_span(PEERS, began)

    return wrapped_collective
