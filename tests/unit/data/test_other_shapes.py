"""Models and batches on data that is not MNIST's shape."""

import pytest
import torch

from mnist_api.failure import TrainingError
from mnist_trainer.data import batches
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.models.build import build_classifier
from mnist_trainer.recipe.defaults import model_defaults
from tests.own_data import bars, data_set


def build(model, shape, **arguments):
    settings = model_defaults(model).replace(model_args=arguments)
    return build_classifier(settings, input_shape=shape, classes=7, precision="fp32")


@pytest.mark.parametrize(("model", "least"), [("fast", 1), ("lenet", 16), ("convnet", 4), ("cnn", 6)])
def test_built_in_model_takes_any_shape_or_says_why_not(model, least):
    for shape in [(1, least, least), *((3, least + extra, 33) for extra in range(1, 5))]:
        assert build(model, shape)(torch.zeros(2, *shape, dtype=torch.uint8)).shape == (2, 7)
    for shape, cause in (((1, least - 1, 28), "needs at least"), ((3, 28, 1000), "resnet18")):
        with pytest.raises(TrainingError, match=cause):
            build(model, shape)


@pytest.mark.parametrize("channels", [[4], [4, 5, 6], [4] * 8])
def test_fast_of_any_depth_takes_any_shape(channels):
    for side in (1, 23, 24, 25, 26, 27, 67):
        classifier = build("fast", (3, side, 28), channels=channels)
        assert classifier(torch.zeros(2, 3, side, 28, dtype=torch.uint8)).shape == (2, 7)
    assert [len(each) for each in classifier.parameters() if each.dim() == 4] == channels


def test_data_too_large_for_the_device_stays_on_the_host(monkeypatch):
    images, labels = bars(16)
    data, meta = data_set(images[:, 0], labels, images[:, 0], labels), torch.device("meta")
    for free, fitting in ((10**6, True), (4000, False)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, 10**9))
        assert batches.fits(data, torch.device("cuda")) == fitting
    monkeypatch.setattr(batches, "fits", lambda *_: False)
    order = SampleOrder(images=16, batch_size=8, epochs=1, max_steps=None, seed=0)
    streamed = batches.Batches(data, order, device=meta, rank=0, world_size=1, accumulation=1)
    assert streamed._tensors["train"][0].is_cpu
    for batch, count in ((streamed.train(0)[0], 8), (next(streamed.each_once("test")), 16)):
        assert (batch.images.device, batch.labels.device, len(batch.images)) == (meta, meta, count)
