"""The least that can train `fast`: ready tensors in memory, and no metrics, schedule or checkpoints.

It has the trainer's network, layout, precision and allocator, so that the loop is all that differs.
"""

import argparse
import gc
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from benchmarks.baselines.tutorial import tell
from mnist_api.recipe import Data
from mnist_supervisor.host import keep_freed_memory
from mnist_trainer.data.load import load_data
from mnist_trainer.models.networks import Fast
from mnist_trainer.recipe.defaults import model_defaults
from mnist_trainer.training.device import has_bf16


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True, help="within one epoch")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--data", type=Path, required=True)
    flags, recipe = parser.parse_args(), model_defaults("fast")
    device, batch, bf16 = flags.device, recipe.global_batch_size, has_bf16(flags.device)
    keep_freed_memory()
    gc.freeze()

    train = load_data(Data(path=str(flags.data)), None).train
    images = torch.from_numpy(train.images).to(device).div(255).sub_(0.1307).div_(0.3081)
    labels = torch.from_numpy(train.labels).long().to(device)
    network = Fast().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), lr=recipe.optimizer.learning_rate, fused=True)

    for step, rows in enumerate(torch.randperm(len(labels), device=device).split(batch)[: flags.steps]):
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            logits = network(images.index_select(0, rows).to(memory_format=torch.channels_last))
        loss = cross_entropy(logits.float(), labels[rows], label_smoothing=recipe.label_smoothing)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            tell("first step", loss=loss.item())
    tell("trained", images=step * batch, loss=loss.item())


if __name__ == "__main__":
    main()
