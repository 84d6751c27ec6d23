"""Makes DDP sum a resumed run's first gradients in the order of an undisturbed run's.

After its first backward pass DDP rearranges its buckets in the order in which the gradients came. With more
than two ranks that changes how the sums round. So the order is saved, and played to DDP with zeros.
"""

import hashlib
import weakref
from typing import Any

import torch
import torch.distributed as dist

_played: "weakref.WeakSet[Any]" = weakref.WeakSet()


def record(wrappers: list[Any]) -> dict[str, list[str] | None]:
    """For each DDP model its parameters' names in that order, or None. Every rank must call it."""
    return {key: _order(model) for key, model in _models(wrappers).items()}


def replay(wrappers: list[Any], orders: dict[str, list[str] | None]) -> bool:
    """Whether it could for every model. Every rank must call it."""
    known = [(model, orders.get(key)) for key, model in _models(wrappers).items()]
    for model, order in known:
        if order is not None and model not in _played:
            _played.add(model)
            _play(model, order)
    return all(order is not None for _, order in known)


def _order(model: Any) -> list[str] | None:
    if model.static_graph or not hasattr(model.reducer, "_get_zeros_like_grad_buckets"):
        return None
    if model.reducer._rebuild_buckets():  # as its next forward pass would
        model._has_rebuilt_buckets = True
    names = {id(each): name for name, each in model.module.named_parameters()}
    found = model.reducer._get_zeros_like_grad_buckets()
    return [names[id(each)] for bucket in found for each in bucket.parameters()]


def _play(model: Any, order: list[str]) -> None:
    parameters = dict(model.module.named_parameters())
    model.reducer.prepare_for_forward()
    model.reducer._rebuild_buckets()  # if the script has already made a pass of its own
    model.reducer.prepare_for_backward([])
    for name in order:
        parameters[name].backward(torch.zeros_like(parameters[name]))
    model.zero_grad(set_to_none=True)


def _models(wrappers: list[Any]) -> dict[str, Any]:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 2):
        return {}
    found: dict[str, Any] = {}
    for model in wrappers:
        if model.static_graph or not model.find_unused_parameters:  # which never rearranges
            shapes = [(name, each.shape) for name, each in model.module.named_parameters()]
            key = hashlib.blake2s(repr(shapes).encode(), digest_size=8).hexdigest()
            while key in found:
                key += "+"
            found[key] = model
    return dict(sorted(found.items()))
