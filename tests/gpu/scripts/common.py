"""What the scripts share that are killed and resumed. Their arguments are a device and what to train."""

import hashlib
import itertools
import os
import signal
import sys
import time

import torch
from torch import nn

DEVICE, KIND = sys.argv[1:3]
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, BATCH = 24, 4
_calls = itertools.count(1)


def be_deterministic():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)


def tick():
    """In the first round, the last rank dies in the call that FATAL_CALL names."""
    is_fatal = next(_calls) == int(os.environ.get("FATAL_CALL", 0))
    if is_fatal and (RANK, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (RANKS - 1, "0"):
        time.sleep(2)  # for the save before it
        os.kill(os.getpid(), signal.SIGKILL)


def network(width=32):
    return nn.Sequential(
        nn.Linear(8, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, width), nn.Linear(width, 1)
    )


def loss_of(model, rows):
    return nn.functional.mse_loss(model(rows).float(), rows.sum(1, keepdim=True).float())


def _own_part(parameter):
    if not hasattr(parameter, "ds_tensor"):
        return getattr(parameter, "_local_tensor", parameter)
    shard = parameter.ds_tensor  # ZeRO 3 leaves the padding at its end as it finds it
    return shard[: max(0, parameter.ds_numel - RANK * len(shard))]


def tell_weights(*models):
    parts = (_own_part(each).detach().float().cpu() for model in models for each in model.parameters())
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in parts)).hexdigest()
    print(f"\nrank {RANK} ends with {digest}\n", end="", flush=True)
