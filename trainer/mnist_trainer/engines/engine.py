"""What the loop needs from an engine."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from mnist_api.failure import invalid_config
from mnist_trainer.data.batches import Batch
from mnist_trainer.models.own_state import OwnState
from mnist_trainer.models.weights import from_bytes, to_bytes

OptimizerState = dict[str, dict[str, Tensor]]
"""For each parameter's name, its state under torch.optim's names."""


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """Whole, contiguous copies on the CPU, which belong to no engine and no world size."""

    weights: dict[str, Any]
    """Rank 0's state_dict. What is no tensor in it is a module's extra state."""
    optimizer: OptimizerState
    loss_scale: Tensor | None
    rank_states: list[OwnState] = field(default_factory=list)
    answers: Tensor | None = None
    """Of the epoch that the result would be of: see Evaluation."""
    best_weights: dict[str, Any] | None = None
    """That epoch's, under keepBest."""


class Engine(Protocol):
    def train_step(self, batches: list[Batch], learning_rate: float) -> Tensor:
        """One optimizer step. Returns this rank's part of the loss, still on the device."""

    def predict(self, images: Tensor) -> Tensor:
        """Logits. Every rank must call it equally often."""

    def export(self) -> TrainingState:
        """Every rank must call it."""


def cpu_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def cpu_copies(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _copy(name, value) for name, value in state.items()}


def _copy(name: str, value: Any) -> Any:
    """What is no dense tensor is saved and loaded, which also proves that a resume can load it."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return cpu_copy(value)
    try:
        return from_bytes(to_bytes(value))
    except (pickle.PickleError, AttributeError, TypeError):
        raise invalid_config(
            f"the model's {name} holds an object that cannot be loaded without running code: "
            "let get_extra_state() return only tensors, numbers, strings, and lists or dicts of those"
        ) from None
