"""ZeRO exchanges layer by layer, so ranks that run different layers would hang or add up the wrong values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from mnist_api.failure import TrainingError, invalid_config
from mnist_trainer.engines.collectives import same_on_all_ranks
from mnist_trainer.models.classifier import Classifier
from mnist_trainer.models.own_state import without_trace


class LayerOrder:
    """Stages 1 and 2 exchange in backward, so the ranks compare their orders after each forward pass.

    Stage 3 exchanges in forward, so each rank compares its order, call by call, with one that all had.
    """

    def __init__(
        self, classifier: Classifier, stage: int, images: Tensor, device: torch.device | None = None
    ) -> None:
        """Make it before DeepSpeed's engine, so that its hooks come first."""
        self._classifier, self._stage, self._device = classifier, stage, device or images.device
        self._calls: list[str] | None = None
        self._agreed: dict[bool, list[str]] = {}
        for name, module in classifier.network.named_modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_pre_hook(partial(self._called, name))
        for training in (False, True) if stage == 3 else ():
            with torch.no_grad(), without_trace(classifier), self._recording() as calls:
                classifier.train(training)(images)
            self._compare(calls)
            self._agreed[training] = calls

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Around a forward pass."""
        with self._recording() as calls:
            yield
        if self._stage < 3 and self._classifier.training:
            self._compare(calls)
        elif self._stage == 3 and calls != self._agreed[self._classifier.training]:
            raise self._refusal()

    @contextmanager
    def _recording(self) -> Iterator[list[str]]:
        self._calls = calls = list[str]()
        yield calls
        self._calls = None

    def _called(self, name: str, *_: object) -> None:
        if (calls := self._calls) is not None:
            agreed = self._agreed.get(self._classifier.training)
            if agreed is not None and agreed[len(calls) : len(calls) + 1] != [name]:
                raise self._refusal()
            calls.append(name)

    def _compare(self, calls: list[str]) -> None:
        if not same_on_all_ranks(" ".join(calls), self._device):
            raise self._refusal()

    def _refusal(self) -> TrainingError:
        return invalid_config(
            f"the model does not run the same layers in every pass, which ZeRO {self._stage} needs: "
            "set engine to ddp, or run every layer and multiply by 0 what it skips"
        )
