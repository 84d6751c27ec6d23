"""Unchanged. Each step computes for 10 ms and rests for 40, for ever."""

import time

import torch
import torch.distributed as dist


def compute():
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        sum(range(1000))


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
while True:
    compute()
    time.sleep(0.04)
    optimizer.zero_grad()
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
