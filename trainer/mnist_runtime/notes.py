"""Notes on the steps after each save. After a resume they are taken again, and the supervisor compares them.

A note samples. It can only accuse, and never decides what is stored.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mnist_runtime.digests import digest, leaves, local_part, sample
from mnist_runtime.link import Json
from mnist_runtime.sync import StepSync

Weights = Mapping[str, Iterable[Tensor]]
SHARE_OF_GRACE = 0.25
"""Of the grace period: the most that a stop spends on steps that are only taken to be noted."""
_EACH_OF_FIRST = 4  # steps after a save. Then ever fewer are noted, since a difference in the weights stays
_SUMS, _MOST_TENSORS, _MOST_NAMES = 8, 128, 8
_ROUNDING_ON_GPU, _ROUNDING_OF_THREADS = 0.05, 1e-4


class Notes:
    def __init__(
        self, tell: Callable[..., None], shape: str, sync: StepSync, *, every_step: bool = False
    ) -> None:
        """`shape` says how the work is divided, such as "2 ranks". `sync` is charged for their time."""
        self._sync = sync
        self._tell, self._shape, self._every_step = functools.partial(tell, "noted"), shape, every_step
        self._since, self._last = 0, dict[str, list[float]]()
        self._sketched, self._devices = -1, dict[str, set[torch.device]]()
        self._follows_snapshot = False
        self._unsent: Json = {}
        self.next_step = -1
        """The next that is to be noted, counted from 1."""

    def begin(self, step: int, weights: Weights, *, snapshot: bool = False) -> None:
        """After a save or a resume at `step`."""
        self._since, self.next_step, self._follows_snapshot = step, step + 1, snapshot
        self._unsent = {}
        weights = {name: own for name, each in weights.items() if (own := list(each))}
        if step != self._sketched:
            self._sketch(step, weights)
        devices = {each for name in weights for each in self._devices.get(name, ())}
        # From the same seed, each kind of GPU draws other random numbers.
        gpus = ", ".join(
            sorted({torch.cuda.get_device_name(each) for each in devices if each.type == "cuda"})
        )
        shape = f"{self._shape} on {gpus}" if gpus else self._shape
        setup = {"shape": shape, "machine": _machine(gpus), "rounding": _rounding(devices)}
        self._tell(since=step, step=step, snapshot=snapshot, note={"setup": setup})

    def see_batch(self, batch: Any) -> None:
        """Before the step, which may change it, or fail."""
        began = time.monotonic()
        floats = (each for each in leaves(batch) if isinstance(each, Tensor) and each.is_floating_point())
        sums = _sums([sample(local_part(each)) for each in itertools.islice(floats, _MOST_TENSORS)])
        self._unsent = {"batch": digest(batch, whole=False), "batch_sums": sums}
        # A message costs as much as the note, so a later one waits for the step's.
        self._send({}, began, is_urgent=self.next_step == self._since + 1 or self._every_step)

    def see_step(
        self, step: int, weights: Weights, logged: Mapping[str, float], *, updated: bool = True
    ) -> None:
        """`step` is past `next_step` if a framework counts several at once.

        A step that has not `updated` the weights, as within an accumulation, says little.
        """
        began, before = time.monotonic(), self._last
        sketches = self._sketch(step, weights)
        moved = {name: math.dist(each, before.get(name, each)) for name, each in sketches.items()}
        self._send({"weights": sketches, "moved": moved, "logged": dict(logged), "updated": updated}, began)
        done = step - self._since
        self.next_step = step + (1 if done < _EACH_OF_FIRST or self._every_step or not updated else done)

    def _sketch(self, step: int, weights: Weights) -> dict[str, list[float]]:
        self._sketched, (self._last, self._devices) = step, _sketches(weights)
        return self._last

    def _send(self, note: Json, began: float, *, is_urgent: bool = True) -> None:
        if is_urgent:
            self._tell(since=self._since, step=self.next_step, note=self._unsent | note)
            self._unsent = {}
        if self._follows_snapshot:
            self._sync.charge(time.monotonic() - began)


def _sketches(weights: Weights) -> tuple[dict[str, list[float]], dict[str, set[torch.device]]]:
    """A few sums over a sample of each model. Unlike a hash, they tell rounding from a real difference."""
    sketches, devices = dict[str, list[float]](), dict[str, set[torch.device]]()
    for name, tensors in weights.items():
        if (every := list(tensors)) and len(sketches) < _MOST_NAMES:
            chosen = every[:: len(every) // _MOST_TENSORS + 1]
            parts = [sample(local_part(each), among=len(chosen)) for each in chosen]
            sketches[name] = _sums(parts)
            devices[name] = {each.device for each in parts}
    return sketches, devices


def _sums(parts: list[Tensor]) -> list[float]:
    kinds: dict[Any, list[Tensor]] = {}
    for part in parts:
        kinds.setdefault((part.device, part.dtype), []).append(part)
    total = [0.0] * _SUMS
    for alike in kinds.values():
        values = torch.cat(alike).cpu()
        values = (torch.view_as_real(values).view(-1) if values.is_complex() else values).double()
        if missing := -len(values) % _SUMS:
            values = torch.nn.functional.pad(values, (0, missing))
        sums = values.nan_to_num_(0, 0, 0).view(-1, _SUMS).sum(0).tolist()
        total = [before + each for before, each in zip(total, sums, strict=True)]
    return total


def _machine(gpus: str) -> str:
    cpu = f"{torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}"
    return f"torch {torch.__version__} on {gpus or cpu}"


def _rounding(devices: set[torch.device]) -> float:
    """The share of a step's change that may differ, because kernels add in no fixed order."""
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and not only_warns:
        return 0
    if any(each.type != "cpu" for each in devices):
        return _ROUNDING_ON_GPU
    return _ROUNDING_OF_THREADS if torch.get_num_threads() > 1 else 0
