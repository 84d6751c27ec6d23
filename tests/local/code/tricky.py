"""Models that DDP or ZeRO trip over, or that are wrong."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, num_classes, input_shape, trick, large=False):
        super().__init__()
        self.trick = trick
        # So many that the ddp engine takes DistributedDataParallel.
        self.ballast = nn.Parameter(torch.zeros(7_000_000 if large else 1))
        self.first = nn.Linear(100 if trick == "shape" else 120, 16)
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        self.weights = {block: block.weight for block in self.blocks}
        self.last = nn.Linear(16, num_classes)

    def forward(self, images):
        hidden = self.first(images.flatten(1)).relu()  # the line of the shape error
        for block in self.blocks:
            if self.trick == "skips" and self.training and torch.rand(()) < 0.1:
                continue
            if self.trick == "reenters":
                hidden = checkpoint(block, hidden, use_reentrant=True)
            elif self.trick == "reenters twice":
                hidden = checkpoint(self.blocks[0], hidden, use_reentrant=True)
            elif self.trick == "keeps a weight":
                hidden = hidden @ self.weights[block].T
            else:
                hidden = hidden + block(hidden)
        if self.trick == "imports":
            import not_there  # noqa: F401
        return self.last(hidden) + self.ballast[0]
