"""A model factory for tests. Variables make it slow or faulty, so that the recipe stays the same."""

import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn


class Toy(nn.Sequential):
    def __init__(self, num_classes, input_shape, width=16):
        hidden = (nn.Linear(math.prod(input_shape), width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2))
        super().__init__(nn.Flatten(), *hidden, nn.Linear(width, num_classes))
        self.affected = os.environ.get("ONLY_RANK", os.environ["RANK"]) == os.environ["RANK"]
        self.passes = 0

    def forward(self, images):
        logits = super().forward(images)
        if not self.affected:
            return logits
        if not self.training:
            time.sleep(float(os.environ.get("EVALUATION_PACE", 0)))
            return FAULTS[os.environ.pop("EVALUATION_FAULT", "none")](logits)
        time.sleep(0 if Path("hurry").exists() else float(os.environ.get("PACE", 0)))
        self.passes += 1
        # A NaN comes back at its step. The others come at a process's twelfth pass, wherever it has resumed.
        fault = os.environ.get("FAULT", "none")
        is_due = self[2].num_batches_tracked == 11 if fault == "nan" else self.passes == 12
        return FAULTS[fault](logits) if is_due else logits


class Forgetful(Toy):
    """It warms up by a plain attribute, which no checkpoint of a recipe has."""

    def forward(self, images):
        return super().forward(images) * min(1, self.passes / 20)


class Odd(nn.Module):
    def __init__(self, num_classes, input_shape):
        super().__init__()
        self.frozen = nn.Linear(math.prod(input_shape), 200).requires_grad_(False)
        nn.init.constant_(self.frozen.weight, 0.01)
        self.unused = nn.Linear(3, 3)
        self.lazy = nn.LazyLinear(num_classes)

    def forward(self, images):
        return self.lazy(self.frozen(images.view(len(images), -1)))


def _raise(logits):
    raise ValueError("broken\non <two> lines")


def _hang(logits):
    print("pauses at", time.time())
    threading.Event().wait()


def _nan_once(logits):
    if (marker := Path("struck")).exists():
        return logits
    marker.touch()
    return logits * math.nan


FAULTS = {
    "none": lambda logits: logits,
    "exception": _raise,
    "hang": _hang,
    "freeze": lambda logits: os.kill(os.getpid(), signal.SIGSTOP) or logits,
    "memory": lambda logits: torch.empty(2**60, dtype=torch.uint8),
    "nan": lambda logits: logits * math.nan,
    "nan once": _nan_once,
}


class Witness(Toy):
    """Keeps, among its weights, what it saw of its process while it was scored."""

    def __init__(self, num_classes, input_shape):
        super().__init__(num_classes, input_shape)
        self.register_buffer("compiler_imported", torch.tensor(True))
        self.register_buffer("threads_take_turns", torch.tensor(False))

    def forward(self, images):
        if not self.training:
            self.compiler_imported.fill_("torch._dynamo" in sys.modules)
            names = {
                int(task.name): (task / "comm").read_text() for task in Path("/proc/self/task").iterdir()
            }
            policies = {os.sched_getscheduler(task) for task, name in names.items() if "gloo" in name}
            self.threads_take_turns.fill_(policies == {os.SCHED_BATCH})
        return super().forward(images)


class Compiled(Toy):
    def __init__(self, num_classes, input_shape):
        super().__init__(num_classes, input_shape)
        self[1].compile(backend="eager")


def gated(num_classes, input_shape, hub_token):
    assert hub_token.startswith("MARKED"), hub_token
    return Toy(num_classes, input_shape)
