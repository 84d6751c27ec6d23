"""Plants the cause that PLANT names, as JSON, in whatever calls these functions. It also is a recipe's model.

A step sleeps in place of computing, as a host does while its GPU works, so that several runs fit at once.
"""

import ctypes
import json
import math
import os
import random
import signal
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

PLAN = json.loads(os.environ["PLANT"])
_kept, _passes, _chance = [], 0, random.Random(os.getpid())


def has(cause, *, on_any_rank=False):
    return PLAN["cause"] == cause and (on_any_rank or int(os.environ["RANK"]) == PLAN["rank"])


def _is_first_time():
    marker = Path("struck")
    return not marker.exists() and marker.touch() is None


def _compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        torch.ones(64, 64).mm(torch.ones(64, 64))


def before_training():
    if has("hang before the first step"):
        threading.Event().wait()


def read(index):
    """For the first sample of each batch."""
    if has("slow input on one rank") or has("slow input", on_any_rank=True):
        time.sleep(PLAN["seconds"] * PLAN["severity"])
    if has("hang in a loader's worker") and index > PLAN["at"] * 2:
        threading.Event().wait()


def step(model):
    """Returns a factor for the model's output."""
    global _passes
    _passes += 1
    seconds = PLAN["seconds"] * _chance.uniform(0.95, 1.05) * (1.2 if has("slow rank") else 1)
    end = time.monotonic() + seconds
    if has("leak"):  # within the step's time, or the rank would be slow as well
        _kept.append(bytearray(b"x") * int(PLAN["seconds"] * PLAN["severity"] * (50 << 20)))
    if has("throttling", on_any_rank=True):
        _compute(seconds / 4)
    else:
        time.sleep(max(0, end - time.monotonic()))
    if _passes == PLAN["at"]:
        if has("passing NaN") and _is_first_time():
            return math.nan
        for cause, happen in _EVENTS.items():
            if has(cause):
                happen(model)
    return 1


def _evaluate(model):
    model.eval()
    with torch.no_grad():
        for _ in range(100):
            model.score(torch.ones(2, 16))
            time.sleep(PLAN["pause"] / 100)
    model.train()


def _compile(_):
    """A real compiler, in a child process as torch's own is."""
    source = '#include <regex>\nint main() { return std::regex_match("a", std::regex("a*")); }'
    subprocess.run(["g++", "-O1", "-xc++", "-", "-o", os.devnull], input=source.encode(), check=True)


def _download(_):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(PLAN["url"]) as answer:
        while answer.read(1 << 14):
            time.sleep(PLAN["pause"] / 64)


def _spin(_):
    libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    libc.pthread_spin_lock(lock)


_EVENTS = {
    "long evaluation": _evaluate,
    "compiling": _compile,
    "download": _download,
    "sleep": lambda _: time.sleep(PLAN["pause"]),
    "hang on a lock": lambda _: threading.Event().wait(),
    "hang by SIGSTOP": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "hang in another collective": lambda _: dist.barrier(),
    "hang in a spin": _spin,
}


class Net(nn.Module):
    """It knows its step by a buffer, so that a real fault comes back at the same one."""

    def __init__(self, num_classes=2, input_shape=(16,)):
        super().__init__()
        self.score = nn.Sequential(
            nn.Linear(math.prod(input_shape), 8), nn.Dropout(0.1), nn.Linear(8, num_classes)
        )
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, images):
        logits = self.score(images.flatten(1))
        if not self.training:
            return logits
        self.steps += 1
        is_real = has("real NaN") and self.steps == PLAN["at"]
        return logits * (math.nan if is_real else step(self))


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.randn(count, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        read(min(indices))
        return [self[index] for index in indices]

    def __getitem__(self, index):
        return {"x": self.rows[index], "labels": index % 2}


def data():
    images = torch.arange(60_000 * 16).remainder(251).to(torch.uint8).view(-1, 1, 4, 4)
    labels = torch.arange(len(images)) % 2
    return tuple(torch.utils.data.TensorDataset(images[:count], labels[:count]) for count in (60_000, 100))
