"""Every source of chance that a resume must bring back: dropout, a schedule, shuffling and loader workers."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import mnist_runtime as run


class Noisy(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.rand(4) + index / 400


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 1))
)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.5)
loader = DataLoader(Noisy(), batch_size=4, sampler=DistributedSampler(Noisy()), num_workers=1)
for _, inputs in run.steps(loader, epochs=3):
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    run.log(loss=loss, rate=schedule.get_last_lr()[0])
    if os.environ.get("ATTEMPT") in ("0", "1"):  # long enough to be disturbed
        time.sleep(0.4)

if dist.get_rank() == 0:
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    Path("weights.txt").write_text(f"{sys.version_info.minor} {hashlib.sha256(weights).hexdigest()}")
dist.destroy_process_group()
