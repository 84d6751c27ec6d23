"""The state of a DeepSpeed engine, whose `state_dict` lacks its optimizer and, under ZeRO 3, weights."""

import sys
from typing import Any

import torch

from mnist_runtime.saving import stateful

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def is_engine(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def parts_of(engine: Any) -> list[Any]:
    """What is saved with the engine, and must not be saved again."""
    optimizer = engine.optimizer
    return [optimizer, getattr(optimizer, "optimizer", None), engine.client_optimizer, engine.lr_scheduler]


def save(engine: Any) -> dict[str, Any]:
    saved = {name: getattr(engine, name) for name in _COUNTERS}
    saved["module"] = stateful.save_module(engine.module)
    if engine.zero_optimization_partition_weights():  # the optimizer has their shards
        for name, _ in engine.module.named_parameters(remove_duplicate=False):
            saved["module"]["state"].pop(name, None)
    if isinstance(engine.optimizer, torch.optim.Optimizer):
        own = set(map(id, engine.module.parameters()))
        saved["optimizer"] = stateful.save_optimizer(engine.optimizer, own, spent=own)
    elif _has_optimizer(engine):
        saved["optimizer"] = engine.optimizer.state_dict()
    saved["schedule"] = engine.lr_scheduler and engine.lr_scheduler.state_dict()
    return saved


def load(engine: Any, saved: dict[str, Any], *, resized: bool) -> None:
    if resized and engine.zero_optimization():
        raise ValueError("DeepSpeed's ZeRO needs the number of ranks that saved it")
    has_all_weights = not engine.zero_optimization_partition_weights()
    stateful.load_module(engine.module, saved["module"], strict=has_all_weights)
    if isinstance(engine.optimizer, torch.optim.Optimizer):
        stateful.load_optimizer(engine.optimizer, saved["optimizer"], with_gradients=False)
    elif _has_optimizer(engine) and hasattr(engine.optimizer, "load_hp_checkpoint_state_from_checkpoint_dir"):
        # It wants a list with every rank's state, and reads only its own.
        everyones = [saved["optimizer"]] * engine.seq_dp_world_size
        engine.optimizer.load_state_dict(everyones, load_from_fp32_weights=True)
    elif _has_optimizer(engine):
        engine.optimizer.load_state_dict(saved["optimizer"])
    if engine.lr_scheduler:
        engine.lr_scheduler.load_state_dict(saved["schedule"])
    for name in _COUNTERS:
        setattr(engine, name, saved[name])


def _has_optimizer(engine: Any) -> bool:
    return hasattr(engine.optimizer, "load_state_dict")
