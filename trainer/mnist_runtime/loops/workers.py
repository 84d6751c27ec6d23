"""What runs in a loader's worker, so that a batch is the same whatever the worker has read before."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mnist_runtime.saving import generators
from mnist_runtime.saving.walk import Kind, attributes, walk
from mnist_runtime.seeds import Seeds, as_left, mix, state_digest

_worker: "_Worker | None" = None


class SeededIndices:
    """Becomes plain indices in a worker, and seeds it on arrival, just before it reads them."""

    def __init__(self, series: Seeds, number: int, indices: Any) -> None:
        self._arguments = series, number, indices

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _arrive, self._arguments


def _arrive(series: Seeds, number: int, indices: Any) -> Any:
    assert _worker
    _worker.seed(series, number)
    return indices


class Collate:
    """The script's `collate_fn` and `worker_init_fn`, with a flag for workers that have a memory."""

    def __init__(
        self, collate: Callable[[Any], Any], init: Callable[[int], None] | None, package: str
    ) -> None:
        self.collate, self._init, self.package = collate, init, package
        self.remembers: Tensor = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()

    def begin(self, number: int) -> None:
        global _worker
        if self._init:
            self._init(number)
        _worker = _Worker(self, own=as_left() if self._init else None)

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        if _worker and _worker.has_changed():
            self.remembers.fill_(True)
        return batch


class _Worker:
    def __init__(self, collate: Collate, own: Seeds | None) -> None:
        """`own` is how the script's `worker_init_fn` has left the generators."""
        self._collate, self._own, self._batches = collate, own, 0
        self._numbers, found = self._look()
        self._generators = {path: (each, state_digest(each)) for path, each in found.items()}

    def seed(self, series: Seeds, number: int) -> None:
        (self._own.mixed(series.torch) if self._own else series).seed_host(number)
        for generator, own in self._generators.values():
            generators.set_seed(generator, mix(own, series.torch, number))

    def has_changed(self) -> bool:
        """Whether the data set counts, or has made itself a generator. It looks after ever more batches."""
        self._batches += 1
        if self._batches.bit_count() > 1 or self._collate.remembers:
            return False
        numbers, found = self._look()
        counts = any(numbers.get(path, before) != before for path, before in self._numbers.items())
        known = {path: each for path, (each, _) in self._generators.items()}
        return counts or any(each is not known.get(path) for path, each in found.items())

    def _look(self) -> tuple[dict[str, Any], dict[str, Any]]:
        info, numbers, found = torch.utils.data.get_worker_info(), dict[str, Any](), dict[str, Any]()
        assert info
        seen = set(map(id, generators.global_generators().values()))
        for name, root in (("dataset", info.dataset), ("collate", self._collate.collate)):
            for path, value, kind, *_ in walk(name, root, self._collate.package, seen, in_data=True):
                if kind is Kind.GENERATOR:
                    found[path] = value
                elif kind in (Kind.OBJECT, Kind.MODULE):
                    own = attributes(value).items()
                    numbers |= {f"{path}.{key}": each for key, each in own if type(each) is int}
        return numbers, found
