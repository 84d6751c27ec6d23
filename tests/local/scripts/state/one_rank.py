"""Each function is a script for one rank. None tells `steps()` what to keep, unless that is its subject."""

import collections
import copy
import dataclasses
import random

import faults
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from toy import EPOCHS, adam, begin, hand_in, learn, loss_of, network

import mnist_runtime as run


class Centered(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.register_buffer("seen", torch.zeros(0), persistent=False)

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.mean()[None]])
        return super().forward(x - self.mean.lerp_(x.mean(0), 0.1) - self.seen.mean())


def non_persistent_buffers():
    loader, model = begin(), nn.Sequential(Centered(), network())
    optimizer = adam(model)
    for _, batch in run.steps(loader, epochs=EPOCHS):
        learn(model, optimizer, batch)
    hand_in(model=model, mean=model[0].mean, seen=model[0].seen)


def own_generators():
    loader, drawn = begin(), []
    of_torch, of_python = torch.Generator().manual_seed(1), random.Random(2)
    of_numpy = {"new": np.random.default_rng(3), "old": np.random.RandomState(4)}
    for _ in run.steps(loader, epochs=EPOCHS):
        faults.tick()
        drawn += [torch.rand(1, generator=of_torch), of_python.gauss(0, 1)]
        drawn += [each.normal() for each in of_numpy.values()]
    hand_in(drawn=drawn)


class Meter:
    def __init__(self):
        self.sum, self.count = 0.0, 0

    def add(self, value):
        self.sum, self.count = self.sum + value, self.count + 1


class Trainer:
    def __init__(self):
        self.loader, self.model = begin(), network()
        self.optimizer = adam(self.model)
        self.plateau = lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=1, threshold=0.5)
        self.history, self.updates = collections.defaultdict(list), 0

    def fit(self):
        for _, steps in run.epochs(self.loader, epochs=EPOCHS):
            self.history["loss"].append(self.one_epoch(steps))
            self.plateau.step(self.history["loss"][-1])

    def one_epoch(self, steps):
        meters = collections.defaultdict(lambda: Meter())
        for _, batch in steps:
            meters["loss"].add(learn(self.model, self.optimizer, batch).item())
            self.updates += 1
        return meters["loss"].sum / meters["loss"].count


def self_of_a_trainer():
    (trainer := Trainer()).fit()
    hand_in(model=trainer.model, plateau=trainer.plateau, history=trainer.history, updates=trainer.updates)


def name_given_as_none():
    loader, kept, left_out = begin(), nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    for _, (x, _) in run.steps(loader, epochs=EPOCHS, state={"left_out": None}):
        faults.tick()
        left_out(kept(x))
    hand_in(kept=kept.num_batches_tracked.item(), left_out=left_out.num_batches_tracked.item())


def compiled_optimizer_step():
    loader, model = begin(), nn.Linear(4, 2, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01))
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    update = torch.compile(optimizer.step, backend="eager")
    for _, batch in run.steps(loader, epochs=EPOCHS):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        update()
        schedule.step()
    hand_in(model=model, optimizer=optimizer)


def groups_added_later():
    loader, model = begin(), network()
    model[0].requires_grad_(False)
    optimizer = adam(model[2])
    for epoch, steps in run.epochs(loader, epochs=EPOCHS):
        if epoch == 1:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": [model[0].weight], "lr": 0.002})
        for step, batch in steps:
            if step == 13:
                optimizer.add_param_group({"params": [model[0].bias], "lr": 0.003})
            model.zero_grad()
            learn(model, optimizer, batch)
    hand_in(model=model, optimizer=optimizer)


@dataclasses.dataclass
class Progress:
    tokens: int = 0
    losses: list = dataclasses.field(default_factory=list)


def plain_values_in_state():
    loader, model = begin(), network()
    optimizer, best, seen, progress = adam(model), {"loss": 9.0}, [], Progress()
    total, counts = torch.zeros(2), np.zeros(3)
    state = {"best": best, "seen": seen, "progress": progress, "total": total, "counts": counts}
    for step, batch in run.steps(loader, epochs=EPOCHS, state=state):
        loss = learn(model, optimizer, batch)
        if loss < best["loss"]:
            best.update(loss=loss.item(), weights=copy.deepcopy(model.state_dict()))
        seen.append(step)
        progress.tokens += len(batch[0])
        progress.losses.append(loss)
        total += batch[1].sum(0)
        counts[step % 3] += step
    hand_in(best=best, seen=seen, progress=progress, total=total, counts=counts)


def tied_weights():
    loader, model = begin(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    optimizer = adam(model)
    for _, batch in run.steps(loader, epochs=EPOCHS):
        learn(model, optimizer, batch)
    hand_in(model=model, are_tied=model[2].weight is model[0].weight)


def weight_averaging():
    loader, model = begin(), network()
    optimizer, averaged = adam(model), None
    phases = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [4])
    ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    for step, batch in run.steps(loader, epochs=EPOCHS):
        if step == 12:
            averaged = swa_utils.AveragedModel(model, avg_fn=lambda old, new, _: (old + new) / 2)
            schedule = swa_utils.SWALR(optimizer, 0.02, anneal_epochs=8)
        learn(model, optimizer, batch)
        schedule.step()
        ema.update_parameters(model)
        if averaged:
            averaged.update_parameters(model)
    hand_in(model=model, ema=ema, averaged=averaged)


def optimizer_replaced():
    loader, model, decay = begin(), network(), 0.9
    optimizer = adam(model)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=24)
    for epoch, steps in run.epochs(loader, epochs=EPOCHS, state={"optimizer": optimizer}):
        if epoch == 1:
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            schedule = lr_scheduler.LambdaLR(optimizer, lambda step: decay**step)
        for _, batch in steps:
            learn(model, optimizer, batch)
            schedule.step()
    hand_in(model=model, optimizer=optimizer)


class Lookahead(torch.optim.Optimizer):
    """As it is often copied, with a `state_dict` that lacks the slow weights and the count."""

    def __init__(self, inner):
        self.inner, self.count, self.state = inner, 0, collections.defaultdict(dict)
        for parameter in inner.param_groups[0]["params"]:
            self.state[parameter]["slow"] = parameter.detach().clone()

    param_groups = property(lambda self: self.inner.param_groups)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        for parameter, own in self.state.items() if self.count % 5 == 0 else ():
            parameter.data.copy_(own["slow"].lerp_(parameter.data, 0.5))


def optimizer_with_state_outside_its_state_dict():
    loader, model = begin(), network()
    optimizer = Lookahead(adam(model))
    for _, batch in run.steps(loader, epochs=EPOCHS):
        learn(model, optimizer, batch)
    hand_in(model=model, count=optimizer.count)


def gan_that_clears_gradients_after_its_steps():
    loader, forger = begin(), network()
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(2, 4)), parametrizations.spectral_norm(nn.Linear(4, 1))
    )
    of_forger, of_critic = adam(forger), adam(critic)
    for _, (_, real) in run.steps(loader, epochs=EPOCHS):
        faults.tick()
        fake = forger(torch.randn(8, 4))
        (critic(fake.detach()).mean() - critic(real).mean()).backward()
        of_critic.step()
        of_critic.zero_grad()
        (-critic(fake).mean()).backward()  # leaves gradients in the critic
        of_forger.step()
        of_forger.zero_grad()
    hand_in(forger=forger, critic=critic)


def zeroed_gradients_of_idle_layers():
    loader, experts = begin(), nn.ModuleList(network() for _ in range(4))
    optimizer = adam(experts)
    for step, batch in run.steps(loader, epochs=EPOCHS):
        optimizer.zero_grad(set_to_none=False)
        loss_of(experts[step % 4], batch).backward()
        optimizer.step()
    hand_in(experts=experts)


def lazy_modules():
    loader, model = begin(), nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    optimizer = adam(model)
    for _, batch in run.steps(loader, epochs=EPOCHS):
        learn(model, optimizer, batch)
    hand_in(model=model)


def layers_pruned_and_added():
    loader, model = begin(), network()
    optimizer = adam(model)
    for epoch, steps in run.epochs(loader, epochs=EPOCHS):
        if epoch:
            prune.l1_unstructured(model[0], "weight", 0.2)
        if epoch == 1:
            model.append(nn.Linear(2, 2))
            optimizer.add_param_group({"params": model[-1].parameters()})
        for _, batch in steps:
            learn(model, optimizer, batch)
    hand_in(model=model)


Transition = collections.namedtuple("Transition", "x y")


class Memory:
    def __init__(self):
        self.recent, self.table, self.at = collections.deque(maxlen=5), np.zeros((1 << 20, 2), "f"), 0

    def push(self, x, y):
        self.recent.append(Transition(x, y))
        self.table[self.at + 1], self.at = y[0].numpy(), self.at + 1


def replay_buffer_and_loss_scale():
    loader, model, memory = begin(), network(), Memory()
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", growth_interval=5)
    for _, batch in run.steps(loader, epochs=EPOCHS):
        memory.push(*batch)
        optimizer.zero_grad()
        scaler.scale(loss_of(model, random.choice(memory.recent))).backward()
        scaler.step(optimizer)
        scaler.update()
    hand_in(model=model, scaler=scaler, table=memory.table[:30])
