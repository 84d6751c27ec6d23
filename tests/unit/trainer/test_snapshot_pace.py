"""When the next snapshot comes."""

from types import SimpleNamespace

import pytest

from mnist_runtime import sync
from mnist_runtime.state import SharedRankState


def pauses_after(costs, monkeypatch):
    """The seconds of training before each snapshot, and before the one after the last."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(sync, "time", clock)
    agreeing, pauses = sync.StepSync(SharedRankState.blank(), rank=0, every_steps=0, every_seconds=9999), []
    for cost in (*costs, 0):
        began = clock.now
        while agreeing.plan(0) and not agreeing.sync(1, list).snapshot:
            clock.now += 0.125
        pauses.append(clock.now - began)
        with agreeing.saving(snapshot=True):
            clock.now += cost
    return pauses


def test_first_comes_after_a_second_and_its_cost_puts_no_other_off(monkeypatch):
    assert pauses_after([3], monkeypatch) == [1, 1]


def test_they_take_a_hundredth_of_the_time(monkeypatch):
    assert pauses_after([0.2] * 5, monkeypatch)[-1] == pytest.approx(19.8, abs=0.2)


def test_one_slow_snapshot_only_doubles_the_pause(monkeypatch):
    assert pauses_after([0.05] * 4 + [3], monkeypatch)[-1] <= 10
