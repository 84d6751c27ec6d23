"""What a model keeps besides its parameters: buffers and extra state. Each rank's go their own way."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mnist_api.failure import invalid_config

OwnState = dict[str, Any]
"""By their names in a state_dict. Buffers that are not persistent, or None, are in it too."""
_EXTRA = "_extra_state"


def read(network: nn.Module) -> OwnState:
    """Copies, on the devices where they are."""
    state: OwnState = {}
    for prefix, module in _modules(network):
        for key, buffer in module._buffers.items():
            state[prefix + key] = None if buffer is None else buffer.detach().clone()
        if _overrides(module, "get_extra_state"):
            if not _overrides(module, "set_extra_state"):
                raise invalid_config(
                    f"{type(module).__name__} has get_extra_state() but no set_extra_state(), "
                    "so it could never be loaded: add one"
                )
            state[prefix + _EXTRA] = copy.deepcopy(module.get_extra_state())
    return state


@torch.no_grad()
def write(network: nn.Module, state: OwnState) -> None:
    """A buffer may have had another shape, as torch's quantization observers have before a first pass."""
    device = next(network.parameters()).device
    for prefix, module in _modules(network):
        for key, buffer in list(module._buffers.items()):
            if (value := state.get(prefix + key, buffer)) is None:
                module._buffers[key] = None
            elif buffer is not None and (value.shape, value.dtype) == (buffer.shape, buffer.dtype):
                buffer.copy_(value)
            else:
                module._buffers[key] = value.to(device, copy=True)
        if prefix + _EXTRA in state:
            module.set_extra_state(copy.deepcopy(state[prefix + _EXTRA]))


@contextmanager
def without_trace(network: nn.Module) -> Iterator[None]:
    """Undoes the passes that are made inside it."""
    before = read(network)
    yield
    network.zero_grad()
    write(network, before)


def _modules(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name and f"{name}.", module) for name, module in network.named_modules())


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)
