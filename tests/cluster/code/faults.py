"""A model that stands in for bad hardware under chosen ranks, for `kubectl mnist check --code`."""

import math
import os
import time

from torch import nn


class Faulty(nn.Sequential):
    """It mostly sleeps, so that a busy machine does not make one healthy rank slower than another."""

    def __init__(
        self, num_classes, input_shape, pace=0.2, slow=None, drifting=None, miscounting=None, hanging=None
    ):
        super().__init__(nn.Flatten(), nn.Linear(math.prod(input_shape), num_classes))
        rank = int(os.environ["RANK"])
        if rank == hanging:
            time.sleep(3600)
        self.pace = pace * (3 if rank == slow else 1)
        self.drifts, self.miscounts = rank == drifting, rank == miscounting

    def forward(self, images):
        if self.training:
            time.sleep(self.pace)
            if self.drifts:  # as a flipped bit would
                self[1].weight.data[0, 0] += 1e-3
        return super().forward(images) * (1.001 if self.miscounts else 1)
