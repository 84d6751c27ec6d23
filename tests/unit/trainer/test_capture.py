"""A captured step, with torch's tracer for a CUDA graph: both replay operations without Python."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from mnist_api.manifest import parse_spec
from mnist_runtime.state import SharedRankState
from mnist_trainer.data.batches import Batches
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.engines.ddp import DdpEngine
from mnist_trainer.engines.graphs import CapturedSteps, CaptureError
from mnist_trainer.engines.loss_scale import LossScale
from mnist_trainer.engines.stopwatch import Stopwatch
from mnist_trainer.models.build import build_classifier
from mnist_trainer.recipe.resolve import resolve
from mnist_trainer.training.checkpoints import weights_digest
from mnist_trainer.training.device import seed_generators
from tests.own_data import data_set

CPU, STEPS = torch.device("cpu"), 15
SCALED = {
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1, "loss_scale_window": 2},
}


def trace(step):
    try:
        return make_fx(step)()
    except Exception as error:
        raise CaptureError(str(error)) from error


def train(recipe, *, captured, extra=None, most=None):
    """Three steps an epoch, the last of them smaller. Returns the outcome, and the steps made in Python."""
    settings = (resolution := resolve(parse_spec({"recipe": recipe}), world_size=1)).settings
    images, labels = np.random.RandomState(0).randint(0, 255, (21, 28, 28), np.uint8), np.arange(21) % 10
    order = SampleOrder(images=21, batch_size=8, epochs=5, max_steps=most, seed=0)
    shape = {"device": CPU, "rank": 0, "world_size": 1, "accumulation": resolution.accumulation}
    batches = Batches(
        data_set(images, labels, images, labels), order, augmentation=settings.augmentation, **shape
    )
    seed_generators(0, CPU)
    classifier, passes = build_classifier(settings, input_shape=(1, 28, 28), precision="fp32"), []
    classifier.network = nn.Sequential(classifier.network, extra or nn.Identity())
    classifier.to(memory_format=torch.channels_last).register_forward_hook(lambda *_: passes.append(step))
    scale = LossScale(settings.loss_scaling, CPU, None) if settings.precision == "fp16" else None
    stopwatch = Stopwatch(CPU, SharedRankState.blank())
    engine = DdpEngine(classifier, settings, saved={}, loss_scale=scale, stopwatch=stopwatch)
    steps = CapturedSteps(engine, batches, count=int, capture=trace)
    losses = []
    for step in range(order.total_steps):
        rate = 0.01 / (1 + step)
        if captured:
            losses.append(steps.train_step(step, rate, lambda step=step: seed_generators(step, CPU)))
        else:
            seed_generators(step, CPU)
            losses.append(engine.train_step(batches.train(step), rate))
    state = engine.export()
    outcome = weights_digest({"all": [state.weights, state.optimizer, state.loss_scale, losses]})
    return outcome, sorted(set(passes)), steps.obstacle


@pytest.mark.parametrize(
    "recipe",
    [
        {
            "model": "fast",
            "augmentation": {"rotationDegrees": 10, "elasticPixels": 1},
            "classWeights": "balanced",
        },
        {"model": "cnn", "optimizer": {"momentum": 0.5}},
        {"model": "lenet", "optimizer": {"name": "adam"}, "deepspeedConfig": SCALED},
    ],
    ids=["batch norm and warps", "dropout", "scaled, clipped and accumulated"],
)
def test_replay_equals_eager_bit_for_bit(recipe):
    replayed, in_python, obstacle = train(recipe, captured=True)
    assert (obstacle, in_python) == (None, [0, 1, 2, 3, 5, 8])  # three checks of each size
    assert replayed == train(recipe, captured=False)[0]


def test_size_that_would_never_be_replayed_is_not_captured(monkeypatch):
    captures = []
    monkeypatch.setitem(globals(), "trace", lambda step: captures.append(step) or make_fx(step)())
    outcome = train({"model": "lenet"}, captured=True, most=9)[0]
    assert (len(captures), outcome) == (1, train({"model": "lenet"}, captured=False, most=9)[0])


class Unruly(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, logits):
        if self.kind == "rebinds":
            self.calls = self.calls + 1
        if self.kind == "reads":
            return logits * logits.abs().max().item()
        if self.kind == "hides":  # as a generator of its own would
            return logits * (1 + torch.initial_seed())
        return logits * random.random() if self.kind == "draws" else logits


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("draws", "random numbers"),
        ("rebinds", "outside its tensors"),
        ("reads", "cannot be captured"),
        ("hides", "differs"),
    ],
)
def test_model_that_cannot_be_replayed_goes_on_eagerly_and_loses_nothing(kind, why):
    outcome, in_python, obstacle = train({"model": "fast"}, captured=True, extra=Unruly(kind))
    assert (why in obstacle, in_python) == (True, list(range(STEPS))), obstacle
    assert outcome == train({"model": "fast"}, captured=False, extra=Unruly(kind))[0]
