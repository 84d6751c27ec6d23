"""Unchanged. Each batch takes 50 ms to read, and the 41st spoils the weights."""

import math
import sys
import time

import torch


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.full((4,), math.nan if index == 40 else 1.0)


model = torch.nn.Linear(4, 1).to(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in torch.utils.data.DataLoader(Slow()):
    optimizer.zero_grad()
    model(batch.to(sys.argv[1])).sum().backward()
    optimizer.step()
