"""Notes on the steps after each save. After a resume they are taken again, and the supervisor compares them.

A note samples. It can only accuse, and never decides what is stored.

The loop has to copy the samples, but any thread can sum and send them. After a snapshot, which comes every
second or so, the loop itself does that only up to the first update of the weights.
"""

import functools
import itertools
import math
import threading
import time
from collections import deque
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
_SUMMED_AT_ONCE = 32_000  # for more, torch would give the thread that sums a pool of threads of its own
_ROUNDING_ON_GPU, _ROUNDING_OF_THREADS = 0.05, 1e-4


class _Sketch:
    """A few sums over a sample of tensors. Unlike a hash, they tell rounding from a real difference."""

    def __init__(self, tensors: list[Tensor], among: int = 1) -> None:
        kinds: dict[Any, list[Tensor]] = {}
        for each in tensors:
            part = sample(local_part(each), among)
            kinds.setdefault((part.device, part.dtype), []).append(part)
        self.devices = {device for device, _ in kinds}
        self._copies = [torch.cat(alike).cpu() for alike in kinds.values()]

    @functools.cached_property
    def sums(self) -> list[float]:
        total = [0.0] * _SUMS
        for copy in self._copies:
            real = torch.view_as_real(copy).view(-1) if copy.is_complex() else copy
            for at in range(0, len(real), _SUMMED_AT_ONCE):
                values = real[at : at + _SUMMED_AT_ONCE].double().nan_to_num(0, 0, 0)
                if missing := -len(values) % _SUMS:
                    values = torch.nn.functional.pad(values, (0, missing))
                sums = values.view(-1, _SUMS).sum(0).tolist()
                total = [before + each for before, each in zip(total, sums, strict=True)]
        return total


class Notes:
    def __init__(
        self, tell: Callable[..., None], shape: str, sync: StepSync, *, every_step: bool = False
    ) -> None:
        """`shape` says how the work is divided, such as "2 ranks". `sync` is charged for their time."""
        self._sync = sync
        self._tell, self._shape, self._every_step = functools.partial(tell, "noted"), shape, every_step
        self._since, self._sketched, self._last = 0, -1, dict[str, _Sketch]()
        self._follows_snapshot = self._has_update = False
        self._batch: Callable[[], Json] = dict
        self._waiting: deque[tuple[int, int, Callable[[], Json]]] = deque()
        self._sending = threading.RLock()
        self.is_helped = False
        """Whether another thread calls `send` every so often."""
        self.next_step = -1
        """The next that is to be noted, counted from 1."""

    def begin(self, step: int, weights: Weights, *, snapshot: bool = False) -> None:
        """After a save or a resume at `step`."""
        self.send()
        self._since, self.next_step, self._follows_snapshot = step, step + 1, snapshot
        self._batch, self._has_update = dict, False
        weights = {name: own for name, each in weights.items() if (own := list(each))}
        if step != self._sketched:
            self._sketch(step, weights)
        devices = {each for name in weights.keys() & self._last.keys() for each in self._last[name].devices}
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
        sketch, hashed = _Sketch([*itertools.islice(floats, _MOST_TENSORS)]), digest(batch, whole=False)
        self._batch = lambda: {"batch": hashed, "batch_sums": sketch.sums}
        # A message costs as much as the note, so a later one waits for the step's.
        if self.next_step == self._since + 1 or self._every_step:
            self._add(dict)
            self._send()
        self._charge(began)

    def see_step(
        self, step: int, weights: Weights, logged: Mapping[str, float], *, updated: bool = True
    ) -> None:
        """`step` is past `next_step` if a framework counts several at once.

        A step that has not `updated` the weights, as within an accumulation, says little.
        """
        began, before, others = time.monotonic(), self._last, {"logged": dict(logged), "updated": updated}
        now = self._sketch(step, weights)
        self._add(lambda: _compared(now, before) | others)
        if not (self.is_helped and self._follows_snapshot and self._has_update):
            self._send()
        self._has_update |= updated
        self._charge(began)
        done = step - self._since
        self.next_step = step + (1 if done < _EACH_OF_FIRST or self._every_step or not updated else done)

    def send(self) -> None:
        """The notes that wait. From any thread."""
        began = time.monotonic()
        if self._waiting:
            self._send()
            self._charge(began)

    def _sketch(self, step: int, weights: Weights) -> dict[str, _Sketch]:
        sketches: dict[str, _Sketch] = {}
        for name, tensors in weights.items():
            if (every := list(tensors)) and len(sketches) < _MOST_NAMES:
                chosen = every[:: len(every) // _MOST_TENSORS + 1]
                sketches[name] = _Sketch(chosen, among=len(chosen))
        self._sketched, self._last = step, sketches
        return sketches

    def _add(self, note: Callable[[], Json]) -> None:
        batch, self._batch = self._batch, dict
        self._waiting.append((self._since, self.next_step, lambda: batch() | note()))

    def _send(self) -> None:
        with self._sending:
            while self._waiting:
                since, step, note = self._waiting.popleft()
                self._tell(since=since, step=step, note=note())

    def _charge(self, began: float) -> None:
        if self._follows_snapshot:
            self._sync.charge(time.monotonic() - began)


def _compared(now: dict[str, _Sketch], before: dict[str, _Sketch]) -> Json:
    return {
        "weights": {name: each.sums for name, each in now.items()},
        "moved": {name: math.dist(each.sums, before.get(name, each).sums) for name, each in now.items()},
    }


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
