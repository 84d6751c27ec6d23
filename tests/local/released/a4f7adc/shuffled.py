"""One rank, whose order of samples and whose noise both come from torch's global generator."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import mnist_runtime as run


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(4.0).mul(index).sin() + 0.3 * torch.randn(4), index % 3


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = DataLoader(Noisy(), 4, shuffle=True)

for _, (x, y) in run.steps(loader, epochs=3, state={"model": model, "optimizer": optimizer}):
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)

torch.save(model.state_dict(), Path(os.environ["MNIST_OUTPUT_DIR"], "weights-0.pt"))
