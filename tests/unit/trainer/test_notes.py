import pytest
import torch

from mnist_runtime.digests import sample
from mnist_runtime.notes import Notes


def sketch(weights):
    told = []
    notes = Notes(lambda _, note, **__: told.append(note), "1 rank", sync=None)
    notes.begin(0, {"model": weights})
    notes.see_step(1, {"model": weights}, {})
    return told[-1]["weights"]["model"]


@pytest.mark.parametrize(("among", "count"), [(1, 4096), (16, 4096), (128, 512)])
def test_sample_spans_its_tensor_and_shrinks_among_many(among, count):
    taken = sample(torch.arange(1 << 20).view(1024, 1024), among)
    assert len(taken) == pytest.approx(count, rel=0.01)
    assert taken.max() > 0.99 * (1 << 20)
    assert len((taken % 1024).unique()) >= min(1024, len(taken))


def test_sketch_of_many_layers_sees_a_change_in_any_one():
    weights = [torch.zeros(96, 96) for _ in range(127)]
    before = sketch(weights)
    for at in range(len(weights)):
        assert sketch([*weights[:at], weights[at] + 1e-3, *weights[at + 1 :]]) != before
