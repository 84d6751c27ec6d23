"""A script with steps() and log(): it is saved for you, resumes at the very step, and reports its numbers."""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mnist_runtime as run


def spirals(count=4096):
    """Points on two interleaved spirals, and which of the two each lies on."""
    random = torch.Generator().manual_seed(0)
    radius, arm = torch.rand(count, generator=random), torch.arange(count) % 2
    angle = 6 * radius + math.pi * arm
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return TensorDataset(4 * points, arm)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.01)
    flags = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(
        device
    )
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=flags.lr)
    data = spirals()
    loader = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))

    for _, (points, arms) in run.steps(loader, epochs=flags.epochs):
        loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
        optimizer.zero_grad()
        loss.backward()
        gradient_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        run.log(loss=loss, gradient_norm=gradient_norm)

    if dist.get_rank() == 0:
        points, arms = (each.to(device) for each in data.tensors)
        with torch.no_grad():
            run.log(accuracy=(net(points).argmax(dim=1) == arms).float().mean())
        torch.save(net.state_dict(), Path(os.environ.get("MNIST_OUTPUT_DIR", "."), "weights.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
