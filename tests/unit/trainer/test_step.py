"""A step on the meta device fails on any host sync, and the mode below on any stray CPU tensor."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mnist_api.failure import TrainingError
from mnist_api.manifest import parse_spec
from mnist_runtime.state import SharedRankState
from mnist_trainer.data.batches import Batches
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.engines.ddp import DdpEngine
from mnist_trainer.engines.loss_scale import LossScale
from mnist_trainer.engines.stopwatch import Stopwatch
from mnist_trainer.models.build import build_classifier, rehearse
from mnist_trainer.recipe.resolve import resolve
from mnist_trainer.recipe.settings import LossScaling
from tests.own_data import data_set

META, CPU = torch.device("meta"), torch.device("cpu")
WITHOUT_META_KERNEL = (
    "aten._fused_sgd_",
    "aten._fused_adamw_",
    "aten._amp_foreach_non_finite_check_and_unscale_",
)


class StaysOnDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations.append(name := str(function.overloadpacket))
        devices = {each.device for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        assert devices <= {META}, f"{name} has a tensor on the host"
        # All work in place, so there is nothing to return.
        return None if name in WITHOUT_META_KERNEL else function(*args, **kwargs or {})


def batches_on(device, accumulation=1):
    images, labels = np.zeros((16, 28, 28), np.uint8), np.zeros(16, np.uint8)
    order = SampleOrder(images=16, batch_size=8, epochs=1, max_steps=None, seed=0)
    data = data_set(images, labels, images, labels)
    return Batches(data, order, device=device, rank=0, world_size=1, accumulation=accumulation)


def classifier_for(recipe):
    settings = resolve(parse_spec({"recipe": recipe}), world_size=1).settings
    return settings, build_classifier(settings, input_shape=(1, 28, 28), precision="fp32")


@pytest.mark.parametrize("with_extras", [False, True], ids=["plain", "scaled, clipped and accumulated"])
@pytest.mark.parametrize("model", ["fast", "lenet", "convnet", "cnn"])
def test_step_never_waits_for_the_device(model, with_extras):
    settings, classifier = classifier_for(
        {"model": model, "deepspeedConfig": {"gradient_clipping": +with_extras}}
    )
    engine = DdpEngine(
        classifier.to(META, memory_format=torch.channels_last),
        settings,
        saved={},
        loss_scale=LossScale(settings.loss_scaling, META, None) if with_extras else None,
        stopwatch=Stopwatch(META, SharedRankState.blank()),
    )
    batches = batches_on(META, accumulation=1 + with_extras)
    batches.train(0)  # an epoch's shuffle is copied to the device once
    with StaysOnDevice() as mode:
        loss = engine.train_step(batches.train(1), 0.01)
    assert (loss.device, loss.shape) == (META, ())
    assert sum("_fused_" in name for name in mode.operations) == 1


def test_loss_scale_follows_overflows():
    scale = LossScale(LossScaling(initial=8, window=2, hysteresis=2, minimum=2), CPU, None)
    seen = []
    for overflow in (1, 1, 1, 1, 0, 0, 1, 0, 0):
        scale.update(torch.tensor(float(overflow)))
        seen.append(scale.scale.item())
    assert seen == [8, 4, 2, 2, 2, 4, 4, 4, 8]


def test_rehearsal_leaves_no_trace():
    _, classifier = classifier_for({"model": "convnet"})
    before = {name: value.clone() for name, value in classifier.state_dict().items()}
    assert rehearse(classifier, batches_on(CPU).train(0)[0])
    torch.testing.assert_close(classifier.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in classifier.parameters())


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import not_there", "needs the package not_there, which is not installed"),
        ("def make(:", "cannot be imported"),
        ("other = 1", "no function or class named make"),
        ("def make(): ...", "cannot be called with num_classes, input_shape"),
        ("def make(**_): return 3", "returned a int"),
        ("from torch import nn\ndef make(**_): return nn.Conv2d(1, 10, 28)", "shape [8, 10, 1, 1]"),
    ],
)
def test_bad_factory_gets_one_line(source, words, tmp_path, monkeypatch):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TrainingError) as refusal:
        rehearse(classifier_for({"model": f"{tmp_path.name}:make"})[1], batches_on(CPU).train(0)[0])
    assert refusal.value.reason == "InvalidConfig"
    assert words in refusal.value.message
