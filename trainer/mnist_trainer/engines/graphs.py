"""Replays a training step as a CUDA graph, for as long as that gives what an eager step gives."""

import logging
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnist_api.worker import one_line
from mnist_trainer.data.batches import Batches
from mnist_trainer.engines.ddp import DdpEngine
from mnist_trainer.models import own_state

log = logging.getLogger(__name__)
VARIABLE = "MNIST_CUDA_GRAPH"
_CHECKED_STEPS = 3
_COPIES = 3  # of a step's memory: the eager step's, and a graph's for each of two sizes

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]
"""It may run the step."""


class CaptureError(Exception):
    """The step works, but cannot be recorded. No collective has run in the attempt."""


def capture_on_gpu(step: Step) -> Step:
    side, usual, graph = torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    side.wait_stream(usual)
    with torch.cuda.stream(side):  # which also leaves that stream after a capture that has failed
        step()  # cuBLAS and cuDNN set up each stream at its first use
        try:
            # Other threads go on asking for events meanwhile.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                loss = step()
        except RuntimeError as error:
            raise CaptureError(str(error)) from error
        finally:
            usual.wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


@dataclass
class _Graph:
    indices: list[Tensor]
    """Its only input, besides the learning rate and the seed."""
    replay: Step
    checks_left: int = _CHECKED_STEPS


class CapturedSteps:
    """One graph for each size of batch. Every rank takes the same way, as the graphs hold collectives."""

    def __init__(
        self,
        engine: DdpEngine,
        batches: Batches,
        *,
        count: Callable[[bool], int],
        capture: Capture = capture_on_gpu,
    ) -> None:
        """`count` tells on how many ranks something holds."""
        self._engine, self._classifier, self._batches = engine, engine.classifier, batches
        self._stopwatch, self._count, self._capture = engine.stopwatch, count, capture
        self._has_peers = count(True) > 1
        self._graphs: dict[int, _Graph] = {}
        self.obstacle: str | None = None
        """Why the steps are eager, once they are."""

    def train_step(self, step: int, learning_rate: float, reseed: Callable[[], None]) -> Tensor:
        self._engine.optimizer.set_rate(learning_rate)
        graph = self._graphs.get(self._batches.size(step))
        if graph and not graph.checks_left:
            reseed()
            return self._replay(graph, step)
        if self.obstacle or (not graph and self._batches.times_left(step) <= _CHECKED_STEPS):
            reseed()
            return self._engine.step(self._batches.train(step))
        return self._step_and_check(step, graph, reseed)

    def _step_and_check(self, step: int, graph: _Graph | None, reseed: Callable[[], None]) -> Tensor:
        """The eager step counts, whatever the replay gives."""
        before, buffers = self._read(), list(self._classifier.buffers())
        reseed()
        generators = _host_generators(with_torch=not self._engine.tensors[0].is_cpu)
        batches = self._batches.train(step)
        with _watching_device(batches[0].images.device) as findings:
            loss = self._engine.step(batches)
        after, problem = self._read(), None
        if findings:
            problem = findings[0]
        elif generators != _host_generators(with_torch=not loss.is_cpu):
            problem = "the model draws random numbers on the host"
        elif list(map(id, buffers)) != list(map(id, self._classifier.buffers())) or any(
            name.endswith("_extra_state") for name in after[1]
        ):
            problem = "the model keeps state outside its tensors"
        if self._agree(problem) and (graph := graph or self._record(step)):
            self._write(before)
            reseed()
            is_same = _same([self._replay(graph, step), self._read()], [loss, after])
            graph.checks_left -= self._agree(None if is_same else "a replay differs from the eager step")
            if not graph.checks_left:
                log.info("replaying the steps of %d images as a CUDA graph", self._batches.size(step))
        self._write(after)
        return loss

    def _record(self, step: int) -> _Graph | None:
        passes, problem, graph = self._batches.choose(step), None, None
        indices, weights = [each.clone() for each, _ in passes], [weight for _, weight in passes]
        try:
            replay = self._capture(
                lambda: self._engine.step(list(map(self._batches.gather, indices, weights)))
            )
            graph = self._graphs[self._batches.size(step)] = _Graph(indices, replay)
        except CaptureError as error:
            problem = f"the step cannot be captured ({one_line(str(error), 200)})"
            self._classifier.zero_grad()
        return graph if self._agree(problem) else None

    def _replay(self, graph: _Graph, step: int) -> Tensor:
        for static, (indices, _) in zip(graph.indices, self._batches.choose(step), strict=True):
            static.copy_(indices)
        with self._stopwatch.waiting(timed=False) if self._has_peers else nullcontext():
            return graph.replay().clone()

    def _agree(self, problem: str | None) -> bool:
        if self._count(problem is not None):
            self.obstacle, self._graphs = problem or "another rank cannot replay its step", {}
            log.info("going on without a CUDA graph, as %s", self.obstacle)
        return self.obstacle is None

    def _read(self) -> tuple[list[Tensor], own_state.OwnState]:
        return [each.detach().clone() for each in self._engine.tensors], own_state.read(self._classifier)

    @torch.no_grad()
    def _write(self, state: tuple[list[Tensor], own_state.OwnState]) -> None:
        torch._foreach_copy_(self._engine.tensors, state[0])
        own_state.write(self._classifier, state[1])


@contextmanager
def _watching_device(device: torch.device) -> Iterator[list[str]]:
    """Finds in an eager step what would break a capture, which CUDA may not recover from."""
    findings: list[str] = []
    if device.type != "cuda":
        yield findings
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield findings
        finally:
            torch.cuda.set_sync_debug_mode("default")
    if any("called a synchronizing CUDA operation" in str(each.message) for each in caught or ()):
        findings.append("the step waits for a value from the device")
    needed = _COPIES * torch.cuda.max_memory_allocated(device)
    if needed > torch.cuda.get_device_properties(device).total_memory:
        findings.append("the GPU has no room for a graph's own activations")


def _host_generators(*, with_torch: bool) -> Any:
    of_torch = torch.get_rng_state().tolist() if with_torch else None
    return random.getstate(), pickle.dumps(np.random.get_state()), of_torch


def _same(one: Any, other: Any) -> bool:
    try:
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True
