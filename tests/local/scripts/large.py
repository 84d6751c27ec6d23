"""A loop whose state is large enough to be divided and written in the background. It prints its digest."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import mnist_runtime as run

OUTPUT = Path(os.environ["MNIST_OUTPUT_DIR"])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
frozen = nn.Embedding(9000 * (dist.get_world_size() if "fsdp" in sys.argv else 1), 1024).requires_grad_(False)
model = nn.Sequential(frozen, nn.Linear(1024, 128), nn.Dropout(0.3), nn.Linear(128, 1))
if "mask" in sys.argv:
    model.register_buffer("mask", torch.full((300, 300), -torch.inf))
if "fsdp" in sys.argv:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(1 + rank)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)

for step, _ in run.steps(range(int(os.environ.get("STEPS", 30)))):
    if (OUTPUT / "tell").exists() and rank == 0:
        (OUTPUT / "tell").unlink()
        print(f"step {step} begins with {len(list(OUTPUT.parent.rglob('*.ckpt')))} checkpoints", flush=True)
    loss = model(torch.randint(9000, (4,))).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
    if step == int(os.environ.get("SPOILED_STEP", -1)):
        next(iter(optimizer.state.values()))["exp_avg"][-1, -1] = torch.nan
    if (step, rank) == (int(os.environ.get("PARTING_STEP", -1)), 1):
        frozen.weight[-1, -1] += 1
    if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (
        int(os.environ.get("FATAL_STEP", -1)),
        1,
        "0",
    ):
        os.abort()
    time.sleep(0 if (OUTPUT / "hurry").exists() else float(os.environ.get("PACE", 0)))

parts = (getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in model.parameters())
print(f"rank {rank} ends with {hashlib.sha256(b''.join(parts)).hexdigest()}\n", end="", flush=True)
dist.destroy_process_group()
