"""A DDP script with short steps. With --steps it uses mnist_runtime."""

import argparse
import json
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

_STEPS = {"cpu": 800, "cuda": 1500}


def tell(event: str, **figures: float) -> None:
    """As the tutorial does, whose imports would lengthen this script's start."""
    print(json.dumps({"event": event, "time": time.time(), **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", action="store_true")
    parser.add_argument("--width", type=int, required=True, help="of the hidden layers")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--device", choices=_STEPS, default="cpu")
    flags = parser.parse_args()
    uses_runtime, width, device = flags.steps, flags.width, flags.device
    torch.set_num_threads(1)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    torch.manual_seed(0)
    size = _STEPS[device] * flags.batch * dist.get_world_size()
    data = TensorDataset(torch.randn(size, 64), torch.randint(10, (size,)))
    loader = DataLoader(data, flags.batch, sampler=DistributedSampler(data))
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    steps = enumerate(loader)
    if uses_runtime:
        import mnist_runtime as run

        steps = run.steps(loader)
    for step, (x, y) in steps:
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if uses_runtime:
            run.log(loss=loss)
        if step == 0:
            tell("first step")
        if step == _STEPS[device] - 1:  # before `steps()` ends, which saves
            tell("trained", images=step * flags.batch)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
