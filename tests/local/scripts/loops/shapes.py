"""Loops of many shapes. An epoch has four batches."""

import itertools
import signal
import sys

import torch
from learner import RANK, main, point, say
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import mnist_runtime as run

LOADER = DataLoader(range(12), 3, shuffle=True)


def evaluate(learner, name):
    point(f"evaluation {name}")
    with torch.no_grad():
        return sum(learner.model(batch.float()[:, None]).sum().item() for batch in LOADER)


def over_several_epochs(learner):
    for step, batch in run.steps(LOADER, max_steps=10):
        learner.learn(batch, step)


def with_evaluations(learner):
    scores, schedule = [], torch.optim.lr_scheduler.StepLR(learner.optimizer, 1, 0.5)
    for epoch, steps in run.epochs(LOADER, epochs=3):
        total = 0
        for step, batch in steps:
            learner.learn(batch)
            total += batch[0].item()
            if step % 3 == 2:
                scores.append(evaluate(learner, f"step {step}"))
        scores.append([total, evaluate(learner, epoch)])
        schedule.step()
    return scores


def skipping(learner):
    for step, batch in run.steps(LOADER, epochs=3):
        if step % 3 == 1:
            continue
        learner.learn(batch)


def two_loops(learner):
    for step, batch in run.steps(LOADER, epochs=1):
        say("first", step)
        learner.learn(batch)
    say("between", score := evaluate(learner, "between"))
    learner.optimizer = torch.optim.Adam(learner.model.parameters(), 0.01)
    for step, batch in run.steps(LOADER, epochs=3):
        learner.learn(batch, step)
    return score


def train_one_epoch(learner):
    total = 0
    for _, batch in run.steps(LOADER):
        learner.learn(batch)
        total += batch[0].item()
    return total


def once_for_each_epoch(learner):
    scores, schedule = [], torch.optim.lr_scheduler.StepLR(learner.optimizer, 1, 0.5)
    for epoch in range(3):
        scores.append([train_one_epoch(learner), evaluate(learner, epoch)])
        schedule.step()
    return scores


def broken_off(learner):
    for step, batch in tqdm(run.steps(LOADER, epochs=100), disable=False, file=sys.stderr):
        learner.learn(batch)
        if step == 5:
            break
    return step


def early_stopping(learner):
    patience = 3
    for epoch, steps in run.epochs(LOADER, epochs=100):
        for step, batch in steps:
            learner.learn(batch)
            if step % 3 == 2:
                break
        evaluate(learner, epoch)
        if not (patience := patience - 1):
            break
    return epoch


def nested(learner):
    for _ in run.steps(LOADER):
        for _, batch in run.steps(LOADER):
            learner.learn(batch)


# What counts a loop's items


def enumerated(learner):
    for number, (_, batch) in enumerate(run.steps(LOADER, epochs=3), 1):
        learner.learn(batch, number)


def enumerated_in_epochs(learner):
    for outer, (_, steps) in enumerate(run.epochs(LOADER, epochs=3)):
        for inner, (_, batch) in enumerate(tqdm(steps)):
            learner.learn(batch, outer, inner)


class Relay:
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.items)


def enumerated_through_a_class(learner):
    for number, (_, batch) in enumerate(tqdm(Relay(run.steps(LOADER, epochs=2)))):
        learner.learn(batch, number)


def within_an_enumerated_sweep(learner):
    def train():
        for _, batch in run.steps(LOADER, epochs=2):
            learner.learn(batch)

    def train_enumerated():
        for number, (_, batch) in enumerate(run.steps(LOADER, epochs=1)):
            learner.learn(batch, number)

    assert [number for number, _ in enumerate(each() for each in (train, train_enumerated))] == [0, 1]


def sliced(learner):
    for _, batch in itertools.islice(run.steps(LOADER, epochs=100), 10):
        learner.learn(batch)


def zipped(learner):
    for number, (_, batch) in zip(range(10), run.steps(LOADER, epochs=100), strict=False):
        learner.learn(batch, number)


def named_bar(learner):
    bar = tqdm(enumerate(run.steps(LOADER, epochs=100)))
    for number, (_, batch) in bar:
        learner.learn(batch)
        if number == 5:
            break
    for _, batch in run.steps(LOADER):
        learner.learn(batch)


def taken_with_next(learner):
    steps, done = run.steps(LOADER, epochs=100), 0
    while done < 10:
        learner.learn(next(steps)[1])
        done += 1


# The script's own SIGTERM handler


def handler_before_the_loop(learner):
    signal.signal(signal.SIGTERM, lambda *_: say("handled", learner.count))
    over_several_epochs(learner)


def handler_in_the_loop(learner):
    for step, batch in run.steps(LOADER, max_steps=10):
        signal.signal(signal.SIGTERM, lambda *_: say("handled", learner.count))
        learner.learn(batch, step)


def handler_with_a_flag(learner):
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    for step, batch in run.steps(LOADER, max_steps=10):
        learner.learn(batch, step)
        if asked:
            say("handled", learner.count)
            break


# Uneven ranks


class Uneven(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(12)[: 12 if RANK else 6])


def join_around_steps(learner):
    with learner.model.join():
        for _, batch in run.steps(DataLoader(Uneven(), 3), epochs=2):
            learner.learn(batch)


def join_around_epochs(learner):
    with learner.model.join():
        for _, steps in run.epochs(DataLoader(Uneven(), 3), epochs=2):
            for _, batch in steps:
                learner.learn(batch)


def join_in_each_epoch(learner):
    for _, steps in run.epochs(DataLoader(Uneven(), 3), epochs=3):
        with learner.model.join():
            for _, batch in steps:
                learner.learn(batch)


def uneven_epochs_until_max_steps(learner):
    for epoch, steps in run.epochs(DataLoader(Uneven(), 3), max_steps=7):
        for _, batch in steps:
            learner.learn(batch, epoch)


def join_around_each_loop(learner):
    for _ in range(2):
        with learner.model.join():
            for _, batch in run.steps(DataLoader(Uneven(), 3)):
                learner.learn(batch)


if __name__ == "__main__":
    main(globals())
