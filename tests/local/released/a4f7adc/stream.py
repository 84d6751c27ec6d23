"""One rank, with an iterable data set that keeps its own place and never gives a sample twice."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import mnist_runtime as run


class Stream(IterableDataset):
    def __init__(self):
        self.passes, self.given = 0, 0

    def __iter__(self):
        while self.given < 20:
            self.given += 1
            index = 20 * self.passes + self.given
            yield torch.arange(4.0).mul(index).sin(), index % 3
        self.passes, self.given = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        self.passes, self.given = state["passes"], state["given"]


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
loader = DataLoader(Stream(), 4)

for _, (x, y) in run.steps(loader, epochs=3, state={"model": model, "optimizer": optimizer}):
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)

torch.save(model.state_dict(), Path(os.environ["MNIST_OUTPUT_DIR"], "weights-0.pt"))
