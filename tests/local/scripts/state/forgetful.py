"""A first script: all at the top level, and only the model and the optimizer in `state`."""

import copy
import os
from pathlib import Path

import torch
from toy import EPOCHS, adam, begin, hand_in, learn, network

import mnist_runtime as run

loader, model = begin(), network()
optimizer = adam(model)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
ema = copy.deepcopy(model).requires_grad_(False)
best, path = float("-inf"), Path(os.environ["MNIST_OUTPUT_DIR"], "best.pt")

for epoch, steps in run.epochs(loader, epochs=EPOCHS, state={"model": model, "optimizer": optimizer}):
    for _, batch in steps:
        learn(model, optimizer, batch)
        scheduler.step()
        for average, parameter in zip(ema.parameters(), model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)
    score = 1 / (1 + epoch)
    if score > best:
        best = score
        torch.save({"epoch": epoch, "model": model.state_dict()}, path)

saved = torch.load(path)
hand_in(model=model, scheduler=scheduler, ema=ema, best=best, best_epoch=saved["epoch"], saved=saved)
