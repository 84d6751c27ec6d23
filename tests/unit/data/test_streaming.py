"""Crops, flips and batches of pictures that are decoded as they are needed."""

import contextlib
import random
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from mnist_api.failure import TrainingError
from mnist_api.recipe import Augmentation, Data
from mnist_trainer.data.dataset import Needs
from mnist_trainer.data.load import load_data
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.data.streaming.batches import StreamedBatches
from mnist_trainer.data.streaming.crops import Framing, random_box
from tests.own_data import bars, picture, write_photos

FRAME = Framing(channels=3, height=32, width=32, centre=0.875)
PHOTOS = Augmentation(horizontal_flip=True, random_crop=0.35)


def stream(path, **options):
    return load_data(Data(path=str(path), **options), needs=Needs(streaming=True)).framed(FRAME)


def batches(data, *, rank=0, world_size=1, accumulation=1, augmentation=PHOTOS):
    order = SampleOrder(images=len(data.train), batch_size=20, epochs=9, max_steps=None, seed=3)
    shape = {"rank": rank, "world_size": world_size, "accumulation": accumulation}
    made = StreamedBatches(data, order, device=torch.device("cpu"), augmentation=augmentation, **shape)
    return contextlib.closing(made)


def images_of(passes):
    return torch.cat([each.images for each in passes])


@pytest.mark.parametrize(("size", "turned"), [((96, 64), False), ((640, 1280), False), ((1280, 640), True)])
def test_scoring_crop_is_torchvisions_also_of_a_large_or_turned_jpeg(tmp_path, size, turned):
    exif = Image.Exif()
    exif[0x0112] = 6 if turned else 1
    image = picture(np.random.default_rng(0).integers(256, size=(3, 4, 4), dtype="u1")).resize(size)
    for name in ("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name, exif=exif, quality=95)
    upright = image.rotate(-90 * turned, expand=True)
    theirs = transforms.Resize(32)(transforms.CenterCrop(round(0.875 * min(size)))(upright))
    assert abs(stream(tmp_path).test.images.read(0).astype(int) - np.array(theirs)).mean() < 2


def test_random_boxes_are_distributed_like_torchvisions():
    torch.manual_seed(0)
    chance, image = random.Random(0), torch.empty(3, 375, 500)
    ours = np.array([random_box(375, 500, FRAME, 0.35, chance) for _ in range(2000)])
    drawn = (transforms.RandomResizedCrop.get_params(image, (0.35, 1), (3 / 4, 4 / 3)) for _ in range(2000))
    theirs = np.array([(left, top, left + wide, top + tall) for top, left, tall, wide in drawn])
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=5)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), atol=5)


def test_a_step_has_the_same_pictures_whichever_rank_or_start_takes_it(tmp_path):
    data = stream(write_photos(tmp_path, 45))  # 39 to train on, in two steps
    with batches(data) as whole:
        steps = []
        for step in range(4):
            steps.append(images_of(whole.train(step)))
            assert torch.cat([each.positions for each in whole.each_once("test")]).tolist() == list(range(6))
    parts = []
    for rank in range(3):
        with batches(data, rank=rank, world_size=3, accumulation=2) as own:
            parts += own.train(3)
    assert torch.equal(images_of(parts), steps[3])
    assert sum(each.weight * len(each.labels) for each in parts) == pytest.approx(1)
    assert len({image.numpy().tobytes() for image in torch.cat(steps)}) == 2 * 39


def test_flips_mirror_about_half_anew_in_each_epoch(tmp_path):
    data = stream(write_photos(tmp_path, 45))
    plain = {data.train.images.read(index).tobytes() for index in range(39)}
    with batches(data, augmentation=Augmentation(horizontal_flip=True)) as made:
        epochs = [images_of(made.train(step) + made.train(step + 1)).permute(0, 2, 3, 1) for step in (0, 2)]
    kept = [{image.numpy().tobytes() for image in epoch} & plain for epoch in epochs]
    mirrored = {image.flip(1).numpy().tobytes() for image in epochs[0]} & plain
    assert kept[0] | mirrored == plain
    assert 10 < len(mirrored) < 29
    assert kept[0] != kept[1]


@pytest.mark.parametrize("skip", [False, True])
def test_picture_that_is_found_unreadable_in_training_is_listed_with_all_others(tmp_path, caplog, skip):
    data = stream(write_photos(tmp_path, 45), skip_unreadable=skip)
    names = [split.images.source.name(int(split.images.rows[0])) for split in (data.train, data.test)]
    for name in names:
        (tmp_path / name).write_text("damaged")
    with (
        batches(data) as made,
        contextlib.nullcontext() if skip else pytest.raises(TrainingError, match="2 pict"),
    ):
        assert len(images_of(made.train(0) + made.train(1))) == 38
        assert torch.cat([each.positions for each in made.each_once("test")]).tolist() == [1, 2, 3, 4, 5]
    assert all(name in caplog.text for name in names)


def test_fingerprint_follows_names_sizes_and_labels_but_not_the_place(tmp_path):
    first = stream(write_photos(tmp_path / "a", 9)).fingerprint
    assert stream(write_photos(tmp_path / "b", 9)).fingerprint == first
    with (tmp_path / "b/red/2.jpg").open("ab") as file:
        file.write(b"\0")
    assert stream(tmp_path / "b").fingerprint != first


def test_factorys_random_transform_is_drawn_anew_in_each_epoch_and_again_alike(monkeypatch):
    images, labels = bars(20)

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return (torch.tensor(images[index]) + torch.rand(1, 12, 10) * 50) / 305, labels[index]

    plain = list(zip(images, labels, strict=True))
    monkeypatch.setitem(sys.modules, "my_data", types.SimpleNamespace(load=lambda: (Noisy(), plain)))
    data = load_data(Data(factory="my_data:load"))
    data = data.framed(data.train.images.framing)
    with batches(data, augmentation=None) as one, batches(data, augmentation=None) as other:
        epochs = [images_of(one.train(step)) for step in (0, 1)]
        assert torch.equal(images_of(other.train(1)), epochs[1])
        np.testing.assert_array_equal(images_of(list(one.each_once("test"))), images)
    assert len({image.numpy().tobytes() for image in torch.cat(epochs)}) == 40
