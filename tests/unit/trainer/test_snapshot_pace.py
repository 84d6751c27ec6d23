"""When the next snapshot comes."""

import math
from types import SimpleNamespace

import pytest

from mnist_runtime import sync
from mnist_runtime.state import SharedRankState


def pauses_after(costs, monkeypatch, restarts=0, seconds_before=0):
    """The seconds of training before each snapshot, and before the one after the last."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(sync, "time", clock)
    shared = SharedRankState.blank()
    shared.restarts, shared.seconds_before = restarts, seconds_before
    agreeing, pauses = sync.StepSync(shared, rank=0, every_steps=0, every_seconds=9999), []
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


@pytest.mark.parametrize(
    ("seconds_between_crashes", "pause"),
    [(10, 5), (250, 10), (100_000, 20)],
    ids=["at most 4%", "Young's interval", "at least 1%"],
)
def test_they_come_more_often_in_a_run_that_crashes(monkeypatch, seconds_between_crashes, pause):
    pauses = pauses_after([0.2] * 5, monkeypatch, 100, 100 * seconds_between_crashes)
    assert pauses[-1] + 0.2 == pytest.approx(pause, abs=0.2)


def test_one_slow_snapshot_only_doubles_the_pause(monkeypatch):
    assert pauses_after([0.05] * 4 + [3], monkeypatch)[-1] <= 10


@pytest.mark.parametrize(
    ("every_steps", "every_seconds", "blocks", "seconds"),
    [(10, 0, 0, 1.75), (0, 60, 0, 0.25), (0, 60, 1, 59.25), (10, 60, 1, 1.75), (0, 0, 0, math.inf)],
    ids=["by steps", "a snapshot", "by seconds", "the sooner", "never"],
)
def test_the_next_save_is_foreseen(monkeypatch, every_steps, every_seconds, blocks, seconds):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(sync, "time", clock)
    shared = SharedRankState.blank()
    shared.snapshot_blocks = blocks
    agreeing = sync.StepSync(shared, rank=0, every_steps=every_steps, every_seconds=every_seconds)
    agreeing.plan(0)
    clock.now += 0.75
    agreeing.sync(3, list)
    agreeing.plan(3)
    assert agreeing.seconds_to_save() == seconds
