"""Tells a script that has diverged from one that only had a loss which is not finite.

A GradScaler, or the script itself, may skip such a step. So the weights decide. They are looked at after such
a loss, and before anything is saved.
"""

import math
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mnist_runtime.clocks import is_capturing
from mnist_runtime.logged import Value, as_value, peek
from mnist_runtime.state import SharedRankState

_SEARCHERS = ("optuna.", "ray.tune.", "hyperopt.", "skopt.", "wandb.agents.")
_PATIENT_SECONDS, _PATIENT_STEPS = 30, 50
_MOST_PENDING, _MOST_ACCUMULATED, _DEEPEST = 1000, 256, 8
_STATISTICS = ("running_mean", "running_var")
_Places = Collection[tuple[int, int]]
"""Addresses and sizes."""
UNSEEN = object()
"""In place of what a script saves, if that cannot be looked into."""


class Fault(NamedTuple):
    step: int
    what: str


class DivergenceCheck:
    def __init__(self, shared: SharedRankState) -> None:
        self._shared = shared
        self.updated: dict[int, weakref.ref[Any]] = {}
        """The optimizers that have stepped since the last look."""
        self._latest: list[weakref.ref[Any]] = []
        self._pending: deque[tuple[Value, int]] = deque(maxlen=_MOST_PENDING)
        self._modules: list[weakref.ref[Any]] = []
        self._exempt: set[int] = set()
        self.suspicion: Fault | None = None
        self.is_strict = False
        """Whether the first bad weights end the round. A script that we do not drive may be about to undo
        them, as a search for the learning rate does, and so has until it saves, ends or has gone on for long.
        """
        self._is_logged = self._is_in_search = False
        self._bad_since: float | None = None

    def see_own_loss(self, root: Any, step: int) -> None:
        """At the start of a backward pass, unless it is known to be finite."""
        if root.is_cpu:
            self._see(root.tolist(), step, is_own=True)
        elif root.is_cuda and not is_capturing():
            self._pending.append((as_value("loss", root), step))

    def see_logged_loss(self, loss: float, step: int) -> None:
        """From any thread. It may be a mean over the ranks."""
        if not math.isfinite(loss):
            self._is_logged = True
            self._see(loss, step, is_own=False)

    def collect(self) -> None:
        """Takes in the losses that a GPU has delivered. For one thread at a time."""
        while self._pending and (loss := peek(self._pending[0][0])) is not None:
            step = self._pending.popleft()[1]
            if not math.isfinite(loss):
                self._see(loss, step, is_own=True)

    def _see(self, loss: float, step: int, *, is_own: bool) -> None:
        if is_own and not self._shared.non_finite_step:
            self._shared.non_finite_step = step
        if self.suspicion is None:
            self._take_updated()
            self.suspicion = Fault(step, f"the loss is {loss}")

    def begin_loop(self, optimizers: list[Any], modules: list[Any]) -> None:
        """What is not finite from the start, as a mask may be, is meant to be so."""
        self._latest, self._modules = [*map(weakref.ref, optimizers)], [*map(weakref.ref, modules)]
        self.updated.clear()
        self._exempt = {id(each) for each, _ in not_finite(_weights(optimizers, modules))}
        self.is_strict = True

    def after_step(self) -> Fault | None:
        """While there is a suspicion, and at the step by which an earlier fault would have come back."""
        if not (fault := self._look()):
            return None
        assert self._bad_since is not None
        has_lasted = time.monotonic() - self._bad_since > _PATIENT_SECONDS
        has_lasted &= self._shared.step - fault.step > _PATIENT_STEPS and not self._is_in_search
        return fault if self.is_strict or self._is_logged or has_lasted else None

    def before_keeping(self, *, with_state: bool = True, unless: _Places = ()) -> Fault | None:
        """Before a save, and at the script's end, where the optimizers' state no longer matters.

        While nothing is suspected, it passes over the tensors at the places `unless`.
        """
        is_alert = self.suspicion or self._shared.suspect_step
        fault = self._look(with_state=with_state, unless=() if is_alert else unless)
        return None if self._is_in_search and not (self.is_strict or self._is_logged) else fault

    def before_own_save(self, content: Any) -> Fault | None:
        """A script may well save good weights after bad ones, or data with NaN while its weights are good."""
        if not (self.updated or self._latest or self._modules):
            return None
        if _may_hold_nan(content):
            return self.before_keeping()
        if not _alive([*self.updated.values(), *self._latest]):
            self._bad_since = None  # it was a trial that the script has thrown away
        return None

    def _take_updated(self) -> bool:
        if updated := list(self.updated.values()):
            self.updated.clear()
            self._latest = updated
        return bool(updated)

    def _look(self, *, with_state: bool = False, unless: _Places = ()) -> Fault | None:
        """What it has found stands if the script then frees the weights."""
        shared, has_updated = self._shared, self._take_updated()
        optimizers, modules = _alive(self._latest), _alive(self._modules if self.is_strict else [])
        if (optimizers or modules) and not is_capturing():
            if not self._is_spoiled(optimizers, modules, unless, with_state=with_state):
                self._bad_since = None
                # Until an update, the gradients of that loss may be still to come.
                if has_updated or (self.suspicion and shared.step > self.suspicion.step + _MOST_ACCUMULATED):
                    self.suspicion, self._is_logged, shared.non_finite_step = None, False, 0
            elif self._bad_since is None:
                self._bad_since, self._is_in_search = time.monotonic(), is_in_search()
                self.suspicion = self.suspicion or Fault(shared.step, "the weights are not finite")
        if self._bad_since is None and shared.step >= shared.suspect_step and not self.suspicion:
            shared.suspect_step = 0
        return None if self._bad_since is None else self.suspicion

    def _is_spoiled(
        self, optimizers: list[Any], modules: list[Any], unless: _Places, *, with_state: bool
    ) -> bool:
        """Infinities count only where those that are meant are known."""
        weights = (each for each in _weights(optimizers, modules) if id(each) not in self._exempt)
        if any(self.is_strict or math.isnan(worst) for _, worst in not_finite(weights, unless)):
            return True
        states = [[*each.state.values()] for each in optimizers] if with_state else []
        return _may_hold_nan(states, if_unsure=False, unless=unless)


def is_in_search() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(each.startswith(_SEARCHERS) for each in modules)


def _alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [found for each in references if (found := each()) is not None]


def _weights(optimizers: list[Any], modules: list[Any]) -> Iterable[Any]:
    """With the statistics of BatchNorm, which a step spoils for good even if it is skipped."""
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    found = [each for group in groups for each in group.get("params", ())]
    for module in modules:
        found += module.parameters()
        found += (each for name, each in module.named_buffers() if name.endswith(_STATISTICS))
    return {id(each): each for each in found}.values()


def _may_hold_nan(content: Any, *, if_unsure: bool = True, unless: _Places = ()) -> bool:
    parts = list(_tensors_in(content, _DEEPEST))
    if if_unsure and any(each is UNSEEN for each in parts):
        return True
    tensors = (each for each in parts if each is not UNSEEN)
    return any(math.isnan(worst) for _, worst in not_finite(tensors, unless))


def _tensors_in(content: Any, depth: int) -> Iterator[Any]:
    """With UNSEEN for what may have more of them."""
    torch, parts = sys.modules["torch"], list[Any]()
    if isinstance(content, torch.Tensor):
        yield content
    elif isinstance(content, torch.nn.Module):
        parts += _weights([], [content])
    elif isinstance(content, Mapping | list | tuple):
        parts += content.values() if isinstance(content, Mapping) else content
    elif content is UNSEEN or hasattr(type(content), "state_dict"):
        yield UNSEEN
    for each in parts if depth else ():
        yield from _tensors_in(each, depth - 1)


def not_finite(tensors: Iterable[Any], unless: _Places = ()) -> Iterator[tuple[Any, float]]:
    """Each of which this rank's part holds a NaN or an infinity, with the worse of the two.

    A sum or a norm clears the others, and takes no memory. A GPU is waited for once for all of one type.
    """
    from mnist_runtime.digests import local_part

    torch = sys.modules["torch"]
    doubted, on_gpus = list[tuple[Any, Any]](), dict[Any, list[tuple[Any, Any]]]()
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor) or not _has_floats(part := local_part(tensor)):
            continue
        if part.is_cuda:
            on_gpus.setdefault((part.device, part.dtype), []).append((tensor, part))
        elif (part.data_ptr(), part.nbytes) not in unless and not math.isfinite(part.sum().item()):
            doubted.append((tensor, part))
    for alike in on_gpus.values():
        norms = torch.stack(torch._foreach_norm([part for _, part in alike])).tolist()
        doubted += (each for each, norm in zip(alike, norms, strict=True) if not math.isfinite(norm))
    for tensor, part in doubted:
        if worst := math.nan if part.isnan().any() else math.inf if part.isinf().any() else 0:
            yield tensor, worst


def _has_floats(part: Any) -> bool:
    return bool(
        part.is_floating_point()
        and part.element_size() > 1
        and part.numel()
        and part.untyped_storage().size()
    )
