"""Every image counts exactly once, whatever the shape."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import integers

from mnist_trainer.data.batches import Batches
from mnist_trainer.data.order import SampleOrder
from tests.own_data import data_set


def ranks(order, *, world, accumulation=1, test_images=1):
    """Each image's label is its own number."""
    images = np.zeros((max(order.images, test_images), 1, 1), np.uint8)
    data = data_set(images, np.arange(order.images), images[:test_images], np.arange(test_images))
    shared = {"device": torch.device("cpu"), "world_size": world, "accumulation": accumulation}
    return [Batches(data, order, rank=rank, **shared) for rank in range(world)]


def weights(batches, images):
    total = np.zeros(images)
    for batch in batches:
        np.add.at(total, batch.labels.numpy(), batch.weight)
    return total


@settings(max_examples=60)
@given(integers(2, 60), integers(1, 40), integers(1, 7), integers(1, 4), integers(0, 2**32 - 1))
def test_every_sample_is_seen_once_per_epoch_in_the_same_step(images, batch_size, world, accumulation, seed):
    order = SampleOrder(images=images, batch_size=batch_size, epochs=2, max_steps=None, seed=seed)
    group, [alone] = ranks(order, world=world, accumulation=accumulation), ranks(order, world=1)
    seen = np.zeros(images)
    for step in range(order.total_steps):
        passes = [rank.train(step) for rank in group]
        assert len(set(map(len, passes))) == 1  # or a collective would hang
        assert all(batch.weight for batch in passes[0])  # rank 0's BatchNorm sees no filler
        assert all(len(batch.labels) > 1 for each in passes for batch in each)
        share = weights([batch for each in passes for batch in each], images)
        assert share == pytest.approx(weights(alone.train(step), images))
        assert share[share > 0] == pytest.approx(1 / np.count_nonzero(share))
        seen += share > 0
        assert seen.sum() == order.samples_seen(step + 1)
        if order.ends_epoch(step + 1):
            assert set(seen) == {order.epochs_begun(step + 1)}
    assert set(seen) == {2}


@given(integers(1, 2100), integers(1, 7))
def test_every_test_image_is_scored_once(images, world):
    order = SampleOrder(images=2, batch_size=2, epochs=1, max_steps=None, seed=0)
    group = [list(rank.each_once("test")) for rank in ranks(order, world=world, test_images=images)]
    assert len(set(map(len, group))) == 1
    assert np.allclose(weights([batch for each in group for batch in each], images), 1 / images)


def test_each_epoch_and_seed_has_its_own_shuffle():
    orders = [SampleOrder(images=50, batch_size=5, epochs=2, max_steps=None, seed=seed) for seed in (0, 1)]
    assert len({tuple(order.shuffle(epoch)) for order in orders for epoch in (0, 1)}) == 4
