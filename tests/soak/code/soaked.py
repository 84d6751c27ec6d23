"""A model with dropout and BatchNorm, for a recipe. Run as a script, it trains itself with steps().

Each step takes PACE seconds until the file HURRY exists, so a run lasts for as long as faults are to come.
"""

import hashlib
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Model(nn.Sequential):
    def __init__(self, num_classes, input_shape):
        hidden = nn.Linear(math.prod(input_shape), 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)
        super().__init__(nn.Flatten(), *hidden, nn.Linear(16, num_classes))

    def forward(self, images):
        if self.training and not Path(os.environ["HURRY"]).exists():
            time.sleep(float(os.environ["PACE"]))
        return super().forward(images)


def data():
    """500 images are 10 steps, so that many faults fall into an evaluation or an epoch's end."""
    images = torch.arange(500 * 16).mul(7919).remainder(251).to(torch.uint8).view(500, 1, 4, 4)
    return (TensorDataset(images, images[:, 0, 0, 0].long() % 3),) * 2


def main(steps):
    import mnist_runtime as run

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Model(3, (1, 4, 4))
    if width := int(os.environ.get("WIDTH", 0)):  # for a large state
        model.extend(
            [nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 3)]
        )
    if os.environ.get("SHARDED"):
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 50, 0.9)
    images = data()[0]
    loader = DataLoader(images, 25, sampler=DistributedSampler(images))
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for _, (x, y) in run.steps(loader, epochs=steps // len(loader), state=state):
        loss = nn.functional.cross_entropy(model(x / 255), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        run.log(loss=loss)
    whole = [
        each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()
    ]
    if dist.get_rank() == 0:
        weights = b"".join(each.numpy().tobytes() for each in whole)
        Path(os.environ["MNIST_OUTPUT_DIR"], "weights").write_text(hashlib.sha256(weights).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
