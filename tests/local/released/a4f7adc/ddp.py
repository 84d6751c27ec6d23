"""DDP with dropout, each rank's own BatchNorm statistics, a scheduler and a class of its own."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mnist_runtime as run


class Average:
    def __init__(self, weight):
        self.total, self.count = torch.zeros_like(weight), 0

    def add(self, weight):
        self.total, self.count = self.total + weight.detach(), self.count + 1

    def state_dict(self):
        return {"total": self.total, "count": self.count}

    def load_state_dict(self, state):
        self.total, self.count = state["total"], state["count"]


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
data = TensorDataset(torch.randn(60, 4), torch.arange(60) % 3)
net = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))
torch.manual_seed(1 + rank)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
average = Average(net[3].weight)
loader = DataLoader(data, 4, sampler=DistributedSampler(data))

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average}
for _, steps in run.epochs(loader, epochs=3, state=state):
    for _, (x, y) in steps:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        average.add(net[3].weight)
        run.log(loss=loss)
    scheduler.step()
    run.log(rate=scheduler.get_last_lr()[0])

weights = net.state_dict() | {"average": average.total / average.count}
torch.save(weights, Path(os.environ["MNIST_OUTPUT_DIR"], f"weights-{rank}.pt"))
dist.destroy_process_group()
