"""An image's warp follows from the seed, the epoch and the image, and stays within the recipe's limits."""

import numpy as np
import pytest
import torch

from mnist_api.failure import TrainingError
from mnist_api.manifest import parse_spec
from mnist_api.recipe import Augmentation
from mnist_trainer.data import batches as batches_module
from mnist_trainer.data.batches import Batches
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.data.warps import Warps
from mnist_trainer.recipe.resolve import resolve
from mnist_trainer.recipe.settings import Settings
from tests.own_data import data_set

CPU = torch.device("cpu")
LIMITS = {"rotationDegrees": 10, "scale": 0.1, "shiftPixels": 2, "elasticPixels": 1}
# All alike, so that batches differ only by their warps.
IMAGES = np.random.RandomState(0).randint(0, 256, (1, 28, 28), np.uint8).repeat(24, 0)


def batches(*, seed=1, rank=0, world_size=1, device=CPU):
    order = SampleOrder(images=24, batch_size=12, epochs=2, max_steps=None, seed=seed)
    data = data_set(IMAGES, np.zeros(24, np.uint8), IMAGES, np.zeros(24, np.uint8))
    shape = {"rank": rank, "world_size": world_size, "accumulation": 1}
    return Batches(data, order, device=device, augmentation=Augmentation(**LIMITS), **shape)


def warp(images, **limits):
    height, width = images.shape[2:]
    warps = Warps(Augmentation(**limits), seed=1, height=height, width=width, device=CPU)
    return warps.apply(images, warps.draw(0, len(images)))


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_resumed_run_of_any_size_sees_the_same_pixels(world_size):
    undisturbed = batches()
    *_, expected = (undisturbed.train(step)[0].images for step in range(4))
    slices = [batches(rank=rank, world_size=world_size).train(3)[0].images for rank in range(world_size)]
    assert torch.equal(torch.cat(slices), expected)


def test_every_image_epoch_and_seed_has_its_own_warp():
    seen = torch.cat([batches(seed=seed).train(step)[0].images for seed in (1, 2) for step in range(4)])
    assert len(seen.unique(dim=0)) == 96


def test_test_images_are_not_warped():
    assert np.array_equal(next(batches().each_once("test")).images[:, 0], IMAGES)


def test_no_limits_leave_an_image_of_any_shape_as_it_is():
    images = torch.randint(0, 256, (4, 3, 9, 20), dtype=torch.uint8)
    assert torch.equal(warp(images), images)


@pytest.mark.parametrize(
    ("limits", "most_down", "most_across"),
    [({"shiftPixels": 3}, 3, 3), ({"scale": 0.2}, 0, 2), ({"rotationDegrees": 30}, 5, 10 - 75**0.5)],
)
def test_spot_ten_pixels_right_of_the_centre_moves_up_to_the_limit(limits, most_down, most_across):
    images = torch.zeros(500, 1, 21, 41, dtype=torch.uint8)
    images[:, :, 9:12, 29:32] = 255
    mass = warp(images, **limits)[:, 0].float()
    mass /= mass.sum((1, 2), keepdim=True)
    down, across = mass.sum(2) @ torch.arange(21.0) - 10, mass.sum(1) @ torch.arange(41.0) - 30
    assert [down.abs().max(), across.abs().max()] == pytest.approx([most_down, most_across], abs=0.15)


@pytest.mark.parametrize("fits", [True, False], ids=["on the device", "streamed"])
def test_warp_runs_on_the_device(monkeypatch, fits):
    monkeypatch.setattr(batches_module, "fits", lambda *_: fits)
    images = batches(device=torch.device("meta")).train(0)[0].images
    assert (images.is_meta, images.dtype, images.shape) == (True, torch.uint8, (12, 1, 28, 28))


def test_checkpoint_keeps_the_augmentation_and_refuses_another():
    settings = resolve(parse_spec({"recipe": {"augmentation": LIMITS}}), world_size=1).settings
    saved = Settings.model_validate(settings.to_json(), extra="forbid")
    assert resolve(parse_spec({}), world_size=1, saved=saved).settings.as_recipe().augmentation.scale == 0.1
    with pytest.raises(TrainingError, match=r"augmentation\.scale was 0\.1, not 0\.2"):
        resolve(parse_spec({"recipe": {"augmentation": LIMITS | {"scale": 0.2}}}), world_size=1, saved=saved)
