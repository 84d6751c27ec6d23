"""Models that keep, among their weights, what the trainer has done around them."""

import os

import torch
import torch.distributed as dist
from torch import nn


class Conv(nn.Module):
    def __init__(self, num_classes, input_shape, flatten="flatten", ballast=1):
        super().__init__()
        self.flatten = flatten
        self.first, self.second = nn.Conv2d(1, 4, 5, 4), nn.Conv2d(4, 4, 3)
        self.last, self.ballast = nn.Linear(64, num_classes), nn.Parameter(torch.zeros(ballast))
        for name in ("channels_last", "shortest_timeout", "shares_memory"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("mask", torch.ones(1, 4, 4, 4))
        self.register_buffer("offset", torch.tensor(float(os.environ["RANK"])))  # as if drawn without a seed
        if os.environ.get("AS_IF_LARGE"):
            from mnist_trainer.training import setup

            setup.is_large = lambda *_: True

    def forward(self, images):
        features = self.second(self.first(images).relu())
        if not self.training:
            self.look_around(features)
        if self.flatten == "view":
            features = features.view(len(features), -1) * self.mask.view(-1)
        elif self.flatten == "strides":
            features = features.as_strided((len(features), 64), (64, 1))
        return self.last(features.flatten(1) + self.offset) + self.ballast[0]

    def look_around(self, features):
        self.channels_last.fill_(not features.is_contiguous())
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            self.shares_memory.fill_("mnist-gradients" in maps.read())
        groups = dist.distributed_c10d._world.pg_map
        timeouts = [group._get_backend(features.device).options._timeout.days for group in groups]
        self.shortest_timeout.fill_(min(timeouts, default=0))
