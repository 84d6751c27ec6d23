"""The script that does what the recipe `toy()` does, with the same model, variables and faults."""

import os
import sys

import torch
import torch.distributed as dist
from toys import Toy

import mnist_runtime as run

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(Toy(2, (4,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
batches = list(torch.randn(10, 6, 4) + int(os.environ["RANK"]))
model.module.passes += 1  # a recipe tries its model once before the first step
for _, images in run.steps(batches, max_steps=int(sys.argv[1])):
    loss = torch.nn.functional.cross_entropy(model(images), torch.arange(6) % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
run.log(weights=sum(each.double().square().sum() for each in model.parameters()))
dist.destroy_process_group()
