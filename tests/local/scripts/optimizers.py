"""Takes STEPS steps with optimizers of many kinds, and writes how each was counted to the file counts.json.

One process tries all kinds, as an import of torch costs more than they do. Its arguments choose among them.
"""

import contextlib
import gc
import json
import os
import sys
import weakref
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam, Optimizer

from mnist_runtime.observer import observe
from mnist_runtime.session import attach

STEPS = 12
HOOKS = sys.modules[Optimizer.__module__]._global_optimizer_post_hooks


class Lookahead(Optimizer):
    def __init__(self, inner, calls=1):
        super().__init__(inner.param_groups, {})
        self.inner, self.calls = inner, calls

    def step(self):
        for _ in range(self.calls):
            self.inner.step()


class Clipped(Adam):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.clamp_(-1, 1)
        super().step()


class Sign(Optimizer):
    """Unlike torch's own, it compiles without a graph break."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(0.1 * parameter.grad.sign())


def backward(model):
    model(torch.ones(2, 4)).sum().backward()


def stepping(model, *optimizers):
    """A whole step, in which each optimizer has a backward pass of its own."""

    def step():
        for optimizer in optimizers:
            backward(model)
            optimizer.step()

    return step


def in_backward(model):
    for parameter in model.parameters():
        optimizer = Adam([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    return lambda: backward(model)


def new_parameters(model):
    optimizer, old = Adam(model.parameters()), []

    def step():
        old.append(model.weight)
        model.weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(model.weight.detach())
        optimizer.state.pop(old[-1], None)
        stepping(model, optimizer)()

    return step


def in_phases(model):
    head, whole = stepping(model, Adam([model.bias])), stepping(model, Adam(model.parameters()))
    steps = iter([head] * 4 + [whole] * STEPS)
    return lambda: next(steps)()


def after_an_exception(model):
    optimizer = Sign(model.parameters())
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    return stepping(model, optimizer)


def zero(stage):
    def make(model):
        import deepspeed.ops

        vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
        small = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 100)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 2,
            "zero_optimization": {"stage": stage, "sub_group_size": 1, **small},
        }
        model = nn.Sequential(model, nn.Linear(2, 2))
        optimizer = Adam([{"params": list(layer.parameters())} for layer in model])
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

        def step():
            for _ in range(2):
                engine.backward(engine(torch.ones(2, 4)).sum())
                engine.step()

        return step

    return make


def compiled(*kinds, backend="eager", eager_steps=0, whole=False, scheduled=False):
    def make(model):
        optimizers = [kind(model.parameters()) for kind in kinds]
        schedules = [torch.optim.lr_scheduler.StepLR(each, 100) for each in optimizers if scheduled]

        def update():
            if whole:
                backward(model)
            for optimizer in optimizers:
                optimizer.step()

        updates = iter([update] * eager_steps + [torch.compile(update, backend=backend)] * STEPS)

        def step():
            backward(model)
            next(updates)()
            for schedule in schedules:
                schedule.step()

        return step

    return make


KINDS = {
    "plain": lambda model: stepping(model, Adam(model.parameters())),
    "taking turns": lambda model: stepping(model, Adam([model.weight]), SGD([model.bias], 0.1)),
    "sharing parameters": lambda model: stepping(model, Adam(model.parameters()), Adam([model.weight])),
    "one for each parameter": in_backward,
    "subclass": lambda model: stepping(model, Clipped(model.parameters())),
    "wrapper": lambda model: stepping(model, Lookahead(Adam(model.parameters()))),
    "wrapper that calls twice": lambda model: stepping(model, Lookahead(Adam(model.parameters()), 2)),
    "sharded": lambda model: stepping(model, ZeroRedundancyOptimizer(model.parameters(), Adam)),
    "new optimizers": lambda model: lambda: stepping(model, SGD(model.parameters(), 0.1))(),
    "new parameters": new_parameters,
    "in phases": in_phases,
    "after an exception": after_an_exception,
    **{f"zero {stage}": zero(stage) for stage in (1, 2, 3)},
    "compiled": compiled(Adam),
    "compiled after eager steps": compiled(Adam, backend="aot_eager", eager_steps=3, scheduled=True),
    "compiled with backward": compiled(Adam, whole=True),
    "compiled without a break": compiled(Sign, backend="aot_eager"),
    "compiled subclass": compiled(Clipped),
    "compiled wrapper": compiled(lambda parameters: Lookahead(Sign(parameters))),
    "compiled pair": compiled(Sign, Adam),
    "inductor": compiled(Adam, backend="inductor", eager_steps=2),
}


def forget_earlier_optimizers():
    """Some of them live on, and the next would be taken for their partner."""
    step = stepping(model := nn.Linear(4, 2), SGD(model.parameters(), 0.1))
    step()
    step()
    del step
    gc.collect()
    observe().take_stepped()


def train(make):
    torch._dynamo.reset()
    counters.clear()
    forget_earlier_optimizers()
    step, counted, taken, frames = make(nn.Linear(4, 2)), [], [], []
    for _ in range(STEPS):
        before = attach().shared.step
        step()
        counted.append(attach().shared.step - before)
        taken.append(len(observe().take_stepped()))
        frames.append(counters["frames"]["total"])
    compiler = {
        "graphs": counters["stats"]["unique_graphs"],
        "operations": counters["stats"]["calls_captured"],
        "breaks": sum(counters["graph_break"].values()),
        "late compilations": frames[-1] - frames[STEPS // 2],
    }
    return {"counted": counted, "taken": taken, "compiler": compiler}


def unobserved(make):
    hooks = HOOKS.copy()
    HOOKS.clear()
    try:
        return train(make)
    finally:
        HOOKS.update(hooks)


def loaded_step():
    """The step that is shown after the first one of an optimizer that had taken 40 before."""
    optimizer = Adam((model := nn.Linear(4, 2)).parameters())
    for each in model.parameters():
        moments = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[each] = {"step": torch.tensor(40.0), **moments}
    stepping(model, Lookahead(optimizer))()
    return attach().shared.step


def is_freed():
    """Whether an optimizer ends with the script's last reference, though nobody has asked for it."""
    model = nn.Linear(4, 2)
    stepping(model, optimizer := SGD(model.parameters(), 0.1))()
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    return reference() is None


dist.init_process_group("gloo")
gc.freeze()
found = {"loaded step": loaded_step(), "freed": is_freed()}
for name in sys.argv[1:]:
    found[name] = train(KINDS[name])
    if found[name]["compiler"]["graphs"]:
        found[name]["compiler alone"] = unobserved(KINDS[name])["compiler"]
Path(os.environ["MNIST_OUTPUT_DIR"], "counts.json").write_text(json.dumps(found))
dist.destroy_process_group()
