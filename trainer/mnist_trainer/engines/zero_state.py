"""Moves state between ZeRO's flat partitions and whole tensors. Every rank must make the same calls."""

from typing import Any

import torch
from deepspeed import utils as fragments
from deepspeed.runtime.zero import GatheredParameters
from torch import Tensor, nn

from mnist_trainer.engines.engine import OptimizerState, cpu_copies, cpu_copy
from mnist_trainer.engines.optimizer import moment_names
from mnist_trainer.recipe.settings import OptimizerSettings


def weights(stage: int, network: nn.Module) -> dict[str, Any]:
    """Only stage 3 splits the parameters themselves."""
    state: dict[str, Any] = network.state_dict(keep_vars=True)
    whole: dict[str, Any] = {}
    for name, value in state.items():
        if stage < 3 or not isinstance(value, nn.Parameter):
            whole |= cpu_copies({name: value})
        elif value.requires_grad:
            whole[name] = cpu_copy(fragments.safe_get_full_fp32_param(value))
        else:
            with GatheredParameters([value]):
                whole[name] = cpu_copy(value)
    return whole


def optimizer_state(
    optimizer: torch.optim.Optimizer, stage: int, parameters: dict[str, Tensor], settings: OptimizerSettings
) -> OptimizerState:
    exported: OptimizerState = {}
    for name, parameter in parameters.items():
        if stage == 0:
            state = optimizer.state[parameter]
        else:
            read = fragments.safe_get_full_optimizer_state
            state = {moment: read(parameter, moment) for moment in moment_names(settings)}
            if settings.name != "sgd":
                state["step"] = next(iter(optimizer.state.values()))["step"]
        exported[name] = {key: cpu_copy(value) for key, value in state.items()}
    return exported


def restore(
    engine: Any, stage: int, parameters: dict[str, Tensor], settings: OptimizerSettings, saved: OptimizerState
) -> None:
    """Also for a fresh start, so that there is state to export even if fp16 skipped every step so far."""
    zero, optimizer = engine.optimizer, engine.basic_optimizer
    moments = moment_names(settings)
    if stage == 3:
        partitions = zero.fp32_partitioned_groups_flat
    else:
        partitions = [partition for group in optimizer.param_groups for partition in group["params"]]
    steps = max((float(state["step"]) for state in saved.values() if "step" in state), default=0.0)
    for partition in partitions:
        optimizer.state[partition] = {moment: torch.zeros_like(partition) for moment in moments}
        if settings.name != "sgd":
            optimizer.state[partition]["step"] = torch.tensor(steps, device=partition.device)
    if stage in (1, 2):
        zero._lazy_init_hp_params_optimizer_state()  # DeepSpeed would link these only after a step

    for name, state in saved.items():
        parameter = parameters[name]
        if stage == 0:
            for key, value in state.items():
                optimizer.state[parameter][key].copy_(value)
            continue
        for moment in moments:
            value = state[moment].to(engine.device)
            if stage == 3:  # its setter for whole tensors fails on sizes that the ranks do not divide
                part = _own_part(value, parameter, engine)
                fragments.safe_set_local_optimizer_state(parameter, part, moment)
            else:
                fragments.safe_set_full_optimizer_state(parameter, value, moment)


def _own_part(value: Tensor, parameter: Any, engine: Any) -> Tensor:
    size = parameter.ds_tensor.numel()
    padded = nn.functional.pad(value.flatten(), (0, size * engine.world_size - value.numel()))
    return padded.narrow(0, size * engine.global_rank, size)
