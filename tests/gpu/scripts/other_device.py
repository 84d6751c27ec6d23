"""Trains with dropout on `cuda:LOCAL_RANK`, and never calls `set_device`. It leaves its weights in work/.

Its arguments are `cuda` or `cpu`, and perhaps a step at which rank 1 kills itself once.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import mnist_runtime as run

OUTPUT = Path(os.environ["MNIST_OUTPUT_DIR"])
dist.init_process_group("gloo")  # which leaves the current device alone
rank = dist.get_rank()
device = torch.device("cuda", rank) if sys.argv[1] == "cuda" else torch.device("cpu")
fatal_steps = list(map(int, sys.argv[2:])) if rank == 1 else []

torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(8, 256), nn.Dropout(0.5), nn.ReLU(), nn.Linear(256, 1)).to(device)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
batches = list(torch.randn(40, 16, 8))

for step, x in run.steps(batches, state={"model": model, "optimizer": optimizer}):
    if step in fatal_steps and not (OUTPUT / "killed").exists():
        (OUTPUT / "killed").touch()
        time.sleep(1)  # for the save before it
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    loss = model(x.to(device)).square().mean()
    loss.backward()
    if device.type == "cuda":
        # The device lags behind, so a save that waits for another one finds unfinished copies.
        with torch.cuda.device(device):
            torch.cuda._sleep(10**8)
    optimizer.step()
    run.log(loss=loss)
torch.save({name: each.cpu() for name, each in model.state_dict().items()}, OUTPUT / f"weights-{rank}.pt")
dist.destroy_process_group()
