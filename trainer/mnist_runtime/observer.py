"""Sees an unchanged script's steps, through torch's hook on all optimizers.

A step is a round of calls of `step()`. The next begins when an optimizer comes again for the same parameters.
So several optimizers that take turns make one step, as does one that DeepSpeed calls for each of its groups.
A call from within another optimizer's `step()` belongs to that one.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from mnist_runtime import build_locks, collectives, torch_hooks
from mnist_runtime import session as sessions
from mnist_runtime.clocks import GpuClock
from mnist_runtime.logged import Value, as_value, peek
from mnist_runtime.session import Session, attach

_is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)
_frame_compiler = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)
"""Gives None while torch.compile looks at no calls. Old releases of torch cannot tell."""
_OPTIMIZER_GLOBALS = vars(sys.modules[Optimizer.__module__])
_HOOK_MODULES = {__name__, Optimizer.__module__, "torch._compile", "torch._dynamo.eval_frame"}


class _Placeholder:
    """Lies in an attribute, so that its end shows that the attribute was set."""


class _CompiledStep:
    """Where compiled code leaves its optimizer. In a `__dict__`, the compiler would keep the placeholder."""

    __slots__ = ("optimizer",)
    optimizer: Optimizer | _Placeholder


class OptimizerObserver:
    def __init__(self) -> None:
        self._untaken: dict[int, weakref.ref[Optimizer]] = {}
        self._round = _Round()
        self._is_first, self._counted, self._has_clock = True, 0, False
        self._steps_loaded: Value | None = None
        """What the first optimizer's state said after its first step, until that is in the count."""
        self._steps_in_a_row = 0
        self._only_call: tuple[int, int] | None = None
        """If each of the last steps was just this call. The next like it is then a step too."""
        self._see: Callable[[Optimizer], None] = self._see_first
        self._compiled = _CompiledStep()
        self._await_compiled_step()

    def take_stepped(self) -> list[Optimizer]:
        """The optimizers that have stepped since the last call, inner ones too.

        Of several that are compiled into one graph, only the last is seen. A CUDA graph's replay shows none.
        """
        if not isinstance(self._compiled.optimizer, _Placeholder):  # something else held the placeholder
            self._see_compiled()
        if not self._untaken:
            return []
        untaken, self._untaken = self._untaken, {}
        return [optimizer for each in untaken.values() if (optimizer := each()) is not None]

    def watch(self) -> None:
        """Registers the hook. It is a plain function, as old releases of torch.compile break at a method."""
        compiled = self._compiled

        def see_step(optimizer: Optimizer, *_: object) -> None:
            # torch.compile traces this once, and from then on repeats only the assignment. It would compile
            # again for any count that was read here, and break the graph at any call.
            if _is_compiling():
                compiled.optimizer = optimizer
            elif _frame_compiler() is None:
                self._note(optimizer)  # hiding it from the compiler would double its cost
            else:
                self._see(optimizer)

        register_optimizer_step_post_hook(see_step)

    def _await_compiled_step(self) -> None:
        """Has the next assignment in `see_step` call us, by dropping the last reference to a placeholder."""
        placeholder = _Placeholder()
        self._on_assignment = weakref.ref(placeholder, self._see_compiled)
        self._compiled.optimizer = placeholder

    @_disable_dynamo
    def _see_compiled(self, _: object = None) -> None:
        if not isinstance(optimizer := self._compiled.optimizer, _Placeholder):
            self._await_compiled_step()
            self._see(optimizer)

    @_disable_dynamo
    def _see_first(self, optimizer: Optimizer) -> None:
        """Hides `_note` from the compiler, which the optimizer has imported by now.

        The decorator would do too, but in old releases of torch it costs 40 microseconds a call.
        """
        self._see = torch._dynamo.disable(self._note)
        self._note(optimizer)

    def _note(self, optimizer: Optimizer) -> None:
        self._untaken[key := id(optimizer)] = reference = weakref.ref(optimizer)
        if not (session := sessions.attached or attach()):
            return
        session.divergence.updated[key] = reference
        if not self._has_clock:
            self._has_clock = True
            session.shared.first_seed = torch.initial_seed() % (1 << 31)
            _time_on_its_gpu(session, optimizer)
        if not session.timer.clock.can_read():
            session.has_captured_step = True
        group = groups[0] if (groups := optimizer.param_groups) else {}
        if not session.counts_optimizer_steps:  # a loop counts, and has taken those of the step before
            is_first_of_step = len(self._untaken) == 1
            if session.trial_plan:
                session.see_call_in_trial()
        elif is_first_of_step := self._only_call == (key, id((group.get("params") or (None,))[0])):
            session.end_step(session.shared.step + 1)
        else:
            is_first_of_step = self._count_call(session, optimizer)
        if not is_first_of_step or (type(rate := group.get("lr")) is float and rate == session.learning_rate):
            return
        if (rate := _as_number(rate)) is not None:
            session.shared.learning_rate = session.learning_rate = rate

    def _count_call(self, session: Session, optimizer: Optimizer) -> bool:
        """Returns whether it begins a step."""
        if self._is_first:
            self._is_first, self._steps_loaded = False, _steps_in_state(optimizer)
        self._only_call = None
        if _is_inner_call(sys._getframe()) or not self._round.begins_with(optimizer):
            self._steps_in_a_row = 0
            return False
        self._count_step(session)
        self._steps_in_a_row += 1
        if self._steps_in_a_row > 2 and self._steps_loaded is None:
            self._only_call = self._round.only_call
        return True

    def _count_step(self, session: Session) -> None:
        shared, earlier = session.shared, 0
        self._counted += 1
        if self._steps_loaded is not None and (loaded := peek(self._steps_loaded)) is not None:
            self._steps_loaded = None
            if math.isfinite(loaded):
                earlier = max(0, int(loaded) + self._counted - 2 - shared.step)
                shared.first_step += earlier  # a device's answer comes some steps late, and is no speed
        session.end_step(shared.step + earlier + 1)


class _Round:
    """The calls that make one step: of each, the ids of its optimizer and of its first parameter.

    Ids, as `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
    """

    def __init__(self) -> None:
        self._calls: set[tuple[int, int]] = set()
        self._calls_before: set[tuple[int, int]] = set()
        self._first: weakref.ref[Optimizer] | None = None
        self._first_parameter = 0

    @property
    def only_call(self) -> tuple[int, int] | None:
        """Of this step and the one before."""
        return next(iter(self._calls)) if self._calls == self._calls_before else None

    def begins_with(self, optimizer: Optimizer) -> bool:
        """Notes a call, and says whether it is the first of a step."""
        parameter = next(_parameter_ids(optimizer), 0)
        call = (id(optimizer), parameter)
        begins = call in self._calls or (call not in self._calls_before and self._replaces_first(optimizer))
        if begins or self._first is None or self._first() is None:
            self._calls_before, self._calls = self._calls, {call}
            self._first, self._first_parameter = weakref.ref(optimizer), parameter
            return True
        self._calls.add(call)
        return False

    def _replaces_first(self, optimizer: Optimizer) -> bool:
        """Whether a call of a new kind takes the place of the step's first, rather than following it.

        It does if that optimizer has been given new parameters, or this one has taken over its parameters.
        """
        first = None if self._first is None else self._first()
        if first is optimizer:
            return bool(optimizer.state) and self._first_parameter not in map(id, optimizer.state)
        is_settled = (id(first), self._first_parameter) in self._calls_before
        return is_settled and self._first_parameter in _parameter_ids(optimizer)


@functools.cache
def observe() -> OptimizerObserver:
    observer = OptimizerObserver()
    observer.watch()
    collectives.watch_groups(_meet)
    collectives.meet_promptly()
    build_locks.release_with_process()
    torch_hooks.watch_loaders()
    torch_hooks.watch_backward()
    return observer


def _meet() -> None:
    """Attaches now, so that a hang before the first step shows who waits for whom."""
    if attach():
        torch_hooks.watch_collectives()


def _time_on_its_gpu(session: Session, optimizer: Optimizer) -> None:
    parameters = (each for group in optimizer.param_groups for each in group.get("params", ()))
    first = next((each for each in parameters if each.is_cuda), None)
    if first is not None or (
        torch.cuda.is_initialized() and torch.cuda.memory_allocated()
    ):  # it is offloaded
        session.timer.use(GpuClock(torch.cuda.current_device() if first is None else first.device.index))
        torch_hooks.watch_gpu_collectives()


def join(_: object) -> None:
    observe()


def _is_inner_call(frame: FrameType | None) -> bool:
    """Whether another optimizer's `step()` is further up the stack.

    A depth kept by hooks would go wrong with an exception, and compiled code could not keep it.
    """
    while frame and frame.f_globals.get("__name__") in _HOOK_MODULES:
        frame = frame.f_back
    while frame and frame.f_globals is not _OPTIMIZER_GLOBALS:
        frame = frame.f_back
    return frame is not None


def _parameter_ids(optimizer: Optimizer) -> Iterator[int]:
    return (id(parameter) for group in optimizer.param_groups for parameter in group.get("params", ()))


def _as_number(rate: Any) -> float | None:
    """A learning rate, unless it lies on a device."""
    if not isinstance(rate, float):
        is_on_host = isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1
        rate = float(rate.item()) if is_on_host else math.nan
    return rate if math.isfinite(rate) else None


def _steps_in_state(optimizer: Optimizer) -> Value | None:
    """Adam and its kin count, so a script that has loaded its own snapshot does not show step 1 again."""
    try:
        return as_value("step", next(iter(optimizer.state.values()))["step"])
    except (StopIteration, AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return None
