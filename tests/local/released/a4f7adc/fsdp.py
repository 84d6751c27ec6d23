"""FSDP2 with uneven shards. A step has the same samples on 1 rank as on 2, and draws nothing at random."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mnist_runtime as run

dist.init_process_group("gloo")
ranks = dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(40, 4), torch.arange(40) % 3)
model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
mesh = dist.init_device_mesh("cpu", (ranks,))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = DataLoader(data, 8 // ranks, sampler=DistributedSampler(data))

for _, (x, y) in run.steps(loader, epochs=3, state={"model": model, "optimizer": optimizer}):
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)

weights = {name: each.full_tensor() for name, each in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, Path(os.environ["MNIST_OUTPUT_DIR"], "weights-0.pt"))
dist.destroy_process_group()
