"""What is saved of a module and of an optimizer beyond their `state_dict`, and how it is put back."""

import contextlib
import copy
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from mnist_runtime.saving import libraries, shards
from mnist_runtime.saving.pickling import OnHost, is_dense

_OF_A_QUANTIZED_WEIGHT = re.compile(r"(.*)\.(weight(\..*)?|SCB|weight_format)")


def unwrapped(value: Any) -> Any:
    """So that keys are the same with and without DDP, torch.compile, Accelerate and Fabric."""
    if isinstance(value, nn.parallel.DistributedDataParallel):
        return unwrapped(value.module)
    if isinstance(value, nn.Module) and "_orig_mod" in vars(value).get("_modules", ()):
        return unwrapped(value._orig_mod)
    return value if (inner := libraries.inner(value)) is None else unwrapped(inner)


def save_module(module: nn.Module) -> dict[str, Any]:
    with _in_shards(module):
        state = copy.copy(module.state_dict())  # it has an attribute with its layers' versions
    for name in _quantized_keys(module, state):
        del state[name]
    for name, each in state.items():
        if libraries.is_a(each, "torch.ShardedTensor"):
            state[name] = [OnHost(shard.tensor) for shard in each.local_shards()]
            continue
        state[name] = OnHost(each) if isinstance(each, Tensor) and "_extra_state" not in name else each
    buffers = {
        (path, name): (OnHost(each.detach()), name not in layer._non_persistent_buffers_set)
        for path, layer in module.named_modules()
        if layer._buffers
        for name, each in layer.named_buffers(recurse=False, remove_duplicate=False)
    }
    frozen = [name for name, each in module.named_parameters() if not each.requires_grad]
    return {"state": state, "buffers": buffers, "frozen": frozen}


def load_module(module: nn.Module, saved: dict[str, Any], *, strict: bool = True) -> None:
    layers = dict(module.named_modules())
    device = next((each.device for each in module.parameters()), None)
    for (path, name), (value, persistent) in saved["buffers"].items():
        if path in layers:
            _prune_like(layers[path], name, f"{path}.{name}".lstrip("."), saved["state"])
            _set_buffer(layers[path], name, value, persistent, device)
    state, live = saved["state"], dict(module.named_parameters(remove_duplicate=False))
    for name, each in state.items():
        state[name] = shards.fit(each, live.get(name))
    with _in_shards(module) as is_sharded:
        if is_sharded:
            state = _filled(module.state_dict(), state)
        _load_state(module, state, strict=strict)
    frozen = set(saved["frozen"])
    for name, each in module.named_parameters():
        if each.requires_grad == (name in frozen):
            each.requires_grad_(name not in frozen)


def _load_state(module: nn.Module, state: dict[str, Any], *, strict: bool) -> None:
    if not (quantized := _quantized_weights(module)):
        module.load_state_dict(state) if strict else module.load_state_dict(state, strict=False)
        return
    missing, unexpected = module.load_state_dict(state, strict=False)
    if strict and (differing := [*unexpected, *(name for name in missing if name not in quantized)]):
        raise ValueError(f"only one of them has {differing[0]}")


def _quantized_weights(module: nn.Module) -> set[str]:
    """They are frozen, and the script makes them anew. Their layers refuse their own `state_dict`."""
    if "bitsandbytes" not in sys.modules:
        return set()
    kinds = "bitsandbytes.Params4bit", "bitsandbytes.Int8Params"
    own = module.named_parameters(remove_duplicate=False)
    return {name for name, each in own if libraries.is_a(each, *kinds) and not each.requires_grad}


def _quantized_keys(module: nn.Module, state: dict[str, Any]) -> list[str]:
    """Those weights, and what their layers write beside them."""
    if not (layers := {name.rpartition(".")[0] for name in _quantized_weights(module)}):
        return []
    return [
        name for name in state if (found := _OF_A_QUANTIZED_WEIGHT.fullmatch(name)) and found[1] in layers
    ]


@contextlib.contextmanager
def _in_shards(module: nn.Module) -> Iterator[bool]:
    """FullyShardedDataParallel would otherwise gather the whole model on every GPU."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not any(isinstance(each, fsdp.FullyShardedDataParallel) for each in module.modules()):
        yield False
        return
    with fsdp.FullyShardedDataParallel.state_dict_type(module, fsdp.StateDictType.SHARDED_STATE_DICT):
        yield True


def _filled(live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """`saved`, with this rank's shards put into the sharded tensors of `live`."""
    for name, each in live.items():
        if libraries.is_a(each, "torch.ShardedTensor") and isinstance(parts := saved.get(name), list):
            if [shard.tensor.shape for shard in each.local_shards()] != [part.shape for part in parts]:
                raise ValueError("FullyShardedDataParallel needs the number of ranks that saved it")
            for shard, part in zip(each.local_shards(), parts, strict=True):
                shard.tensor.detach().copy_(part)
            saved[name] = each
    return saved


def save_other_gradients(module: nn.Module, optimized: set[int]) -> dict[str, Tensor | None]:
    """Of the parameters that no optimizer has. One may be given them later, and clipping counts them."""
    others = {name: each.grad for name, each in module.named_parameters() if id(each) not in optimized}
    return {name: None if each is None else each.detach() for name, each in others.items()}


def load_other_gradients(module: nn.Module, saved: dict[str, Tensor | None]) -> None:
    for name, each in module.named_parameters():
        if (gradient := saved.get(name)) is not None:
            _set_gradient(each, gradient)
        elif name in saved:
            each.grad = None


def _prune_like(layer: nn.Module, buffer: str, key: str, state: dict[str, Any]) -> None:
    """Makes room for a mask, if the loop has pruned the layer with torch's `prune`."""
    name = buffer.removesuffix("_mask")
    if buffer not in layer._buffers and name != buffer and f"{key.removesuffix('_mask')}_orig" in state:
        if f"{name}_orig" in layer._parameters:
            layer._parameters[name] = layer._parameters.pop(f"{name}_orig")
        prune.identity(layer, name)


def _set_buffer(layer: nn.Module, name: str, value: Tensor, persistent: bool, device: Any) -> None:
    """A cache may have grown, or have been made in the first forward pass."""
    live = getattr(layer, name, None)
    if isinstance(live, nn.UninitializedBuffer):
        live.materialize(value.shape)
    fits = isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype)
    if fits and persistent:
        return
    if fits and isinstance(live, Tensor) and not live.is_inference() and 0 not in live.stride():
        live.detach().copy_(shards.fit(value, live))
    else:
        layer.register_buffer(name, value.to(device if live is None else live.device), persistent)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def is_partitioned(optimizer: Optimizer) -> bool:
    """Whether each rank has the state of some parameters, as in a ZeroRedundancyOptimizer."""
    inner = vars(optimizer).get("optim")
    return hasattr(optimizer, "consolidate_state_dict") and isinstance(inner, Optimizer)


def is_flattened(optimizer: Optimizer) -> bool:
    """Whether its parameters are slices that FullyShardedDataParallel has cut for one number of ranks."""
    marks = ("_is_flat_param", "_fsdp_flattened")
    return any(getattr(each, mark, False) for each in parameters_of(optimizer) for mark in marks)


def save_optimizer(optimizer: Any, saved_elsewhere: set[int], spent: set[int]) -> dict[str, Any]:
    """With the parameters that belong to no module, and the gradients of those that are not `spent`.

    A spent gradient comes back as zeros, since optimizers skip a parameter that has none.
    """
    parameters = list(enumerate(parameters_of(optimizer)))
    if is_partitioned(optimizer):
        numbers = {id(each): at for at, each in parameters}
        state = {
            "state": {numbers[id(each)]: own for each, own in optimizer.optim.state.items()},
            "param_groups": Optimizer.state_dict(optimizer)["param_groups"],
        }
    else:
        state = optimizer.state_dict()
    if is_partitioned(optimizer) or _is_torchs(optimizer):
        state = state | {"state": {at: _on_host(own) for at, own in state["state"].items()}}
    return {
        "state": state,
        "parameters": {
            at: OnHost(each.detach()) for at, each in parameters if id(each) not in saved_elsewhere
        },
        "gradients": {
            at: None if id(each) in spent else each.grad.detach()
            for at, each in parameters
            if each.grad is not None and not (id(each) in spent and each.grad.is_sparse)
        },
    }


def load_optimizer(optimizer: Any, saved: dict[str, Any], *, with_gradients: bool) -> None:
    parameters, state = parameters_of(optimizer), saved["state"]
    if is_partitioned(optimizer):
        _load_partition(optimizer, state)
    elif _is_torchs(optimizer):
        _load_in_place(optimizer, state)
    else:
        optimizer.load_state_dict(state)
    with torch.no_grad():
        for at, value in saved["parameters"].items():
            parameters[at].copy_(shards.fit(value, parameters[at]))
    for at, parameter in enumerate(parameters):
        if with_gradients and at in saved["gradients"]:
            _set_gradient(parameter, saved["gradients"][at])
        else:  # an earlier loop may have left one
            parameter.grad = None
    vars(optimizer)["_opt_called"] = True  # or a scheduler warns that it never stepped


def _set_gradient(parameter: Tensor, saved: Tensor | None) -> None:
    gradient = torch.zeros_like(parameter) if saved is None else saved
    if parameter.grad is None or parameter.grad.is_sparse or gradient.is_sparse:
        parameter.grad = gradient
    else:
        parameter.grad.detach().copy_(gradient)  # a captured step writes to this very tensor


def _is_torchs(optimizer: Any) -> bool:
    kind = type(optimizer)
    return kind.state_dict is Optimizer.state_dict and kind.load_state_dict is Optimizer.load_state_dict


def _on_host(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {name: OnHost(each) if isinstance(each, Tensor) else each for name, each in state.items()}


def _load_in_place(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """torch replaces the groups and the state, which the script may hold, and casts the state's type."""
    groups, parameters = optimizer.param_groups, parameters_of(optimizer)
    own = [(parameters[at], each) for at, each in _by_number(state) if at < len(parameters)]
    for parameter, values in own:
        values.update({name: shards.fit(each, parameter) for name, each in values.items()})
    earlier = dict(optimizer.state)
    in_use = (each for own in parameters for each in (own, own.grad)) if earlier else ()
    taken = {each.data_ptr() for each in in_use if each is not None and is_dense(each)}
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        _update_group(group, loaded)
    optimizer.param_groups = groups
    for parameter, values in own:
        for name, each in values.items():
            cast = optimizer.state[parameter][name]
            if isinstance(each, Tensor) and name != "step" and cast.dtype != each.dtype:
                optimizer.state[parameter][name] = each.to(cast.device)
        if isinstance(live := earlier.get(parameter), dict):
            _keep_tensors(live, optimizer.state[parameter], taken)


def _keep_tensors(live: dict[str, Any], loaded: dict[str, Any], taken: set[int]) -> None:
    """A captured step goes on with the very tensors that it had. Those at `taken` addresses hold more."""
    for name, new in loaded.items():
        old: Any = live.get(name)
        if is_dense(new) and is_dense(old) and _form(new) == _form(old) and old.data_ptr() not in taken:
            taken.add(old.data_ptr())
            old.detach().copy_(new)
            loaded[name] = old


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_inference()


def _by_number(state: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((at, each) for at, each in state["state"].items() if type(at) is int and isinstance(each, dict))


def _update_group(group: dict[str, Any], loaded: dict[str, Any]) -> None:
    for name, value in loaded.items():
        if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
            group[name].copy_(value)  # a captured or compiled step reads this very tensor
        elif name != "params":
            group[name] = value


def _load_partition(optimizer: Any, state: dict[str, Any]) -> None:
    inner, numbers = optimizer.optim, {id(each): at for at, each in enumerate(parameters_of(optimizer))}
    groups = zip(optimizer.param_groups, inner.param_groups, state["param_groups"], strict=True)
    for group, inner_group, saved in groups:
        _update_group(group, saved)
        _update_group(inner_group, saved)
    own = enumerate(numbers[id(each)] for each in parameters_of(inner))
    part = {at: state["state"][number] for at, number in own if number in state["state"]}
    _load_in_place(inner, {"state": part, "param_groups": inner.state_dict()["param_groups"]})
