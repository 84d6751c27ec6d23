"""Its learning rate follows a counter in a closure, which no checkpoint has. It crashes once."""

import os
import signal

import torch

import mnist_runtime as run


def decay():
    rate = 0.1

    def next_rate():
        nonlocal rate
        return (rate := rate * 0.9)

    return next_rate


torch.manual_seed(0)
model, next_rate = torch.nn.Linear(2, 1), decay()
optimizer = torch.optim.SGD(model.parameters())
for step, inputs in run.steps(list(torch.randn(30, 2))):
    optimizer.param_groups[0]["lr"] = next_rate()
    optimizer.zero_grad()
    model(inputs).square().sum().backward()
    optimizer.step()
    if step == 14 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
