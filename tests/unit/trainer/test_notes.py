from types import SimpleNamespace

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


def noted_steps(*, snapshot, is_helped, first_update=1):
    """The steps that the loop has sent by itself, and all the notes once another thread has sent the rest."""
    told, weight = [], torch.zeros(40_001, dtype=torch.float64)
    notes = Notes(lambda _, **message: told.append(message), "1 rank", SimpleNamespace(charge=lambda _: None))
    notes.is_helped = is_helped
    notes.begin(0, {"model": [weight]}, snapshot=snapshot)
    batch = torch.zeros(9)
    for step in range(1, 5):
        notes.see_batch(batch.add_(1))
        notes.see_step(step, {"model": [weight.add_(step)]}, {"loss": step}, updated=step >= first_update)
    by_loop = [each["step"] for each in told if "weights" in each["note"]]
    notes.send()
    return by_loop, told


@pytest.mark.parametrize(("snapshot", "first_update", "sent"), [(True, 1, 1), (True, 3, 3), (False, 1, 4)])
def test_notes_that_wait_are_those_of_their_own_steps(snapshot, first_update, sent):
    by_loop, told = noted_steps(snapshot=snapshot, is_helped=True, first_update=first_update)
    assert by_loop == list(range(1, sent + 1))
    assert told == noted_steps(snapshot=snapshot, is_helped=False, first_update=first_update)[1]
    assert [sum(each["note"]["batch_sums"]) for each in told if "batch" in each["note"]] == [9, 18, 27, 36]


def test_sketch_counts_each_value_of_a_long_sample_once():
    assert sketch([torch.ones(4001) for _ in range(24)]) == [3 * 4001] * 8
