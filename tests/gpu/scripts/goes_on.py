"""Trains until it is ended. Its library `asks_gpu`, if there is one, uses the GPU while it is imported."""

import contextlib
import sys
import time

import torch
import torchvision  # noqa: F401 (for a spare to import)

import mnist_runtime as run

device = sys.argv[1] if torch.cuda.is_available() else "cpu"
with contextlib.suppress(ImportError):
    import asks_gpu  # noqa: F401

model = torch.nn.Linear(64, 64).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for _ in run.steps(range(10**6)):
    optimizer.zero_grad()
    model(torch.randn(64, 64, device=device)).square().mean().backward()
    optimizer.step()
    time.sleep(0.01)
