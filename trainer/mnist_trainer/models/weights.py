"""Weights as bytes, and back into a model."""

import io
from typing import Any

import torch
from torch import Tensor, nn

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.reasons import Reason


def to_bytes(tensors: object) -> bytes:
    torch.save(tensors, stream := io.BytesIO())
    return stream.getvalue()


def from_bytes(content: bytes) -> Any:
    """Onto the CPU, and without running code."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def read_state_dict(content: bytes | None, source: str, fix: str) -> dict[str, Tensor]:
    try:
        return dict(from_bytes(content or b""))
    except Exception as error:  # what torch raises depends on where the bytes go wrong
        problem = f"is missing, damaged or not a plain state_dict ({type(error).__name__})"
        raise invalid_config(f"{source} {problem}: {fix}") from None


def load_weights(network: nn.Module, weights: dict[str, Tensor], reason: Reason, source: str) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n")[1:2]).strip()[:300]
        raise TrainingError(
            reason, f"{source} does not fit the model ({detail}): use the model that it was trained with"
        ) from None
