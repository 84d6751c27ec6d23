"""What the scripts in this folder share: a small task, and how they hand in what they ended with."""

import collections
import dataclasses
import json
import os
import random
from pathlib import Path

import faults
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS, BATCHES = 4, 6


def begin():
    """Seeds everything, joins the other ranks, and returns this rank's loader."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    dist.init_process_group("gloo")
    data = TensorDataset(torch.randn(48, 4), torch.randn(48, 2))
    return DataLoader(data, 8 // dist.get_world_size(), sampler=DistributedSampler(data))


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def loss_of(model, batch):
    faults.tick()
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


def hand_in(**values):
    path = Path(os.environ["MNIST_OUTPUT_DIR"], f"outcome-{os.environ['RANK']}.json")
    path.write_text(json.dumps({name: repr(_exactly(each)) for name, each in values.items()}))


def _exactly(value):
    if hasattr(value, "state_dict"):
        return _exactly(value.state_dict())
    if isinstance(value, torch.Tensor):
        return value.dtype, getattr(value, "_local_tensor", value).tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if dataclasses.is_dataclass(value):
        return _exactly(vars(value))
    if isinstance(value, dict):
        return {str(key): _exactly(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple | collections.deque):
        return [_exactly(each) for each in value]
    return value
