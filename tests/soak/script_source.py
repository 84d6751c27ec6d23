"""Writes the training script that has the drawn parts, as a user would.

`@name` is a variable that a class would keep in `self`.
"""

from textwrap import indent

from tests.soak import data_source
from tests.soak.parts import BATCHES, EPOCHS, MAX_STEPS

_HEAD = f"""
import contextlib
import copy
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import (
    DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, WeightedRandomSampler, get_worker_info
)
{{imports}}
import faults
import mnist_runtime as run

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BATCH, BATCHES = 4, {BATCHES}
DEVICE = "{{device}}"
os.environ["NCCL_HOSTID"] = f"host-{{{{RANK}}}}"  # so that the ranks may share a GPU

torch.manual_seed(0)
INPUTS, LABELS = torch.randn(WORLD * BATCHES * BATCH, 6), torch.randint(3, [WORLD * BATCHES * BATCH])
HELD_OUT = torch.randn(WORLD, 8, 6)[RANK].to(DEVICE), torch.randint(3, [8]).to(DEVICE)


def evaluate(model):
    model.eval()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(HELD_OUT[0]), HELD_OUT[1])
    model.train()
    return loss.item()


def save(**outcome):
    torch.save(outcome, os.path.join(os.environ["MNIST_OUTPUT_DIR"], f"outcome-{{{{RANK}}}}.pt"))


def local(tensors):
    return {{{{name: getattr(each, "to_local", each.detach)().cpu() for name, each in tensors.items()}}}}
"""

_OPTIMIZERS = {
    "sgd": "torch.optim.SGD(@model.parameters(), lr=0.05, momentum=0.9)",
    "adamw": "torch.optim.AdamW(@model.parameters(), lr=0.02)",
    "fused": "torch.optim.AdamW(@model.parameters(), lr=0.02, fused=True)",
    "zero": "ZeroRedundancyOptimizer(@model.parameters(), torch.optim.AdamW, lr=0.02)",
    "group added": "torch.optim.AdamW(@net[-1].parameters(), lr=0.02)",
}
_SCHEDULERS = {
    "per step": "StepLR(@optimizer, step_size=3, gamma=0.8)",
    "per epoch": "StepLR(@optimizer, step_size=2, gamma=0.5)",
    "plateau": "ReduceLROnPlateau(@optimizer, factor=0.5, patience=0, threshold=0.1)",
}
# For each kind of average: how it is made, updated and read.
_AVERAGES = {
    "averaged": (
        "torch.optim.swa_utils.AveragedModel(@net)",
        ["@ema.update_parameters(@net)"],
        "@ema.state_dict()",
    ),
    "deepcopy": (
        "copy.deepcopy(@net).requires_grad_(False)",
        [
            "for mean, weight in zip(@ema.parameters(), @net.parameters()):",
            "    mean.lerp_(weight.detach(), 0.1)",
        ],
        "@ema.state_dict()",
    ),
    "dict": (
        "{name: weight.detach().clone() for name, weight in @net.named_parameters()}",
        [
            "for name, weight in @net.named_parameters():",
            "    @ema[name] = 0.9 * @ema[name] + 0.1 * weight.detach()",
        ],
        "@ema",
    ),
}


def source_of(parts, device="cpu"):
    imports = ["from torch.distributed.fsdp import fully_shard\n"] * (parts.wrapper == "fsdp")
    imports += ["from torch.distributed.optim import ZeroRedundancyOptimizer\n"] * (parts.optimizer == "zero")
    setup, training = _setup(parts), [*_loops(parts), *_ending(parts)]
    if parts.scope == "module":
        main = [*setup, "", *training]
    elif parts.scope == "function":
        main = [*_block("def main():", [*setup, "", *training]), "", "", "main()"]
    else:
        methods = [*_block("def __init__(self):", setup), "", *_block("def fit(self):", training)]
        main = [*_block("class Trainer:", methods), "", "", "Trainer().fit()"]
    head = _HEAD.format(imports="".join(imports), device=device)
    pieces = [head, *data_source.definitions(parts), "\n".join(main)]
    text = "\n\n\n".join(piece.strip("\n") for piece in pieces)
    return text.replace("@", "self." if parts.scope == "method" else "") + "\n"


def _block(head, lines):
    return [head, *(indent(line, "    ") for line in lines)]


def _has_group(parts):
    return parts.ranks > 1 or parts.wrapper != "plain"


def _setup(parts):
    lines = ['dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")'] * _has_group(parts)
    lines += _model(parts)
    lines += ["torch.manual_seed(1 + RANK)", "random.seed(1 + RANK)", "np.random.seed(1 + RANK)"]
    lines += data_source.setup(parts)
    lines.append(f"@optimizer = {_OPTIMIZERS[parts.optimizer]}")
    if parts.schedule in _SCHEDULERS:
        lines.append(f"@scheduler = torch.optim.lr_scheduler.{_SCHEDULERS[parts.schedule]}")
    lines += ["@updates = 0"] * (parts.schedule == "by hand")
    if parts.amp == "scaler":  # a power of two would leave no trace in the weights
        lines.append("@scaler = torch.amp.GradScaler(DEVICE, 64.0, growth_factor=1.3, growth_interval=3)")
    lines += ["@total = 0.0"] * (parts.sum_reset != "before the epoch")
    lines.append('@best, @history = float("inf"), []')
    if parts.state_given:
        names = ["model", "optimizer", *["scheduler"] * (parts.schedule in _SCHEDULERS)]
        names += ["ema"] * (parts.ema != "none") + ["scaler"] * (parts.amp == "scaler")
        lines.append("@state = {" + ", ".join(f'"{name}": @{name}' for name in names) + "}")
    return lines


def _model(parts):
    layers = "nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3)"
    average = [f"@ema = {_AVERAGES[parts.ema][0]}"] if parts.ema != "none" else []
    if parts.wrapper != "fsdp":
        wrapped = "nn.parallel.DistributedDataParallel(@net)" if parts.wrapper == "ddp" else "@net"
        return [f"@net = nn.Sequential({layers}).to(DEVICE)", f"@model = {wrapped}", *average]
    shard = ["fully_shard(@net[0], mesh=mesh)", "@model = fully_shard(@net, mesh=mesh)"]
    lines = [f"@net = nn.Sequential({layers}).to(DEVICE)", "mesh = dist.init_device_mesh(DEVICE, (WORLD,))"]
    if parts.ema == "deepcopy":  # a sharded module cannot be copied
        return [*lines, *average, "fully_shard(@ema, mesh=mesh)", *shard]
    return [*lines, *shard, *average]


def _loops(parts):
    state = ", state=@state" * parts.state_given
    step, after = _step(parts), _after_epoch(parts)
    add_group = ['@optimizer.add_param_group({"params": @net[0].parameters(), "lr": 0.01})']
    add_group *= parts.optimizer == "group added"

    def loop(arguments, body):
        return _block(f"for step, (x, y) in run.steps(@loader{arguments}{state}):", body)

    def add_group_if(condition):
        return add_group and _block(f"if {condition}:", add_group)

    if parts.sum_reset:
        before = ["@total = 0.0"] * (parts.sum_reset == "before the epoch")
        after = [*after, *add_group_if("epoch == 0")]
        if parts.shape == "loop per epoch":
            before += ["@loader.sampler.set_epoch(epoch)"] * (parts.sampler == "distributed")
            return _block(f"for epoch in range({EPOCHS}):", [*before, *loop("", step), *after])
        inner = _block("for step, (x, y) in steps:", step)
        head = f"for epoch, steps in run.epochs(@loader, epochs={EPOCHS}{state}):"
        return _block(head, [*before, *inner, *after])

    step += _block("if (step + 1) % BATCHES == 0:", after)
    if parts.shape == "two loops":
        return [*loop(", epochs=1", step), "", *add_group, *loop(f", epochs={EPOCHS - 1}", step)]
    step += add_group_if("step == 5")
    if parts.shape == "break":
        return loop(", epochs=100", [*step, *_block(f"if step + 1 == {MAX_STEPS}:", ["break"])])
    return loop(f", max_steps={MAX_STEPS}" if parts.shape == "max_steps" else f", epochs={EPOCHS}", step)


def _step(parts):
    backward = ["loss = nn.functional.cross_entropy(@model(x.to(DEVICE)), y.to(DEVICE))"]
    if parts.amp != "none":
        kind = "bfloat16" if parts.amp == "bf16" else "float16"
        backward = _block(f"with torch.autocast(DEVICE, torch.{kind}):", backward)
    backward.append("@scaler.scale(loss).backward()" if parts.amp == "scaler" else "loss.backward()")
    if parts.no_sync and parts.wrapper == "ddp":
        backward = _block("with contextlib.nullcontext() if applies else @model.no_sync():", backward)
    elif parts.no_sync:
        backward.insert(0, "@model.set_requires_gradient_sync(applies)")

    lines = data_source.in_step(parts)
    if parts.accumulation > 1:
        at_end = " or (step + 1) % BATCHES == 0" * (parts.last_gradients == "applied")
        lines += [f"applies = (step + 1) % {parts.accumulation} == 0{at_end}", *backward]
        lines += _block("if applies:", _update(parts))
    else:
        lines += [*backward, *_update(parts)]
    lines += ["@total += loss.item()", "run.log(loss=loss)"]
    return ["faults.tick()", *lines] if parts.fault_comes == "before the step" else [*lines, "faults.tick()"]


def _update(parts):
    lines = []
    if parts.schedule == "by hand":
        lines += ["@updates += 1", "for group in @optimizer.param_groups:"]
        lines.append('    group["lr"] = 0.03 * min(@updates / 3, 0.95**@updates)')
    lines += (
        ["@scaler.step(@optimizer)", "@scaler.update()"] if parts.amp == "scaler" else ["@optimizer.step()"]
    )
    lines.append("@model.zero_grad()")
    lines += ["@scheduler.step()"] * (parts.schedule == "per step")
    return lines + (_AVERAGES[parts.ema][1] if parts.ema != "none" else [])


def _after_epoch(parts):
    lines = ["@scheduler.step()"] * (parts.schedule == "per epoch")
    if parts.schedule == "plateau":
        lines.append("summed = torch.tensor(@total, device=DEVICE)")
        lines += ["dist.all_reduce(summed)"] * _has_group(parts)
        lines.append("@scheduler.step(summed.item())")
    lines += ["score = evaluate(@model)", "@best = min(@best, score)", "@history.append((@total, score))"]
    return lines + ["@total = 0.0"] * (parts.sum_reset != "before the epoch")


def _ending(parts):
    outcome = ["model=local(@net.state_dict())", "best=@best", "history=@history"]
    outcome += [f"ema=local({_AVERAGES[parts.ema][2]})"] if parts.ema != "none" else []
    return ["", f"save({', '.join(outcome)})", *["dist.destroy_process_group()"] * _has_group(parts)]
