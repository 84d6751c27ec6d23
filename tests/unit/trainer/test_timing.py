"""How a script's time is divided, on a clock that the test moves."""

import pytest
import torch

from mnist_runtime.clocks import GpuClock, HostClock
from mnist_runtime.state import TIME_PARTS, SharedRankState
from mnist_runtime.timing import BOOKED, BREAK, DATA, EVALUATION, PEERS, READ, SAVING, STEP, StepTimer


class Script(HostClock):
    def __init__(self):
        self.now, self.shared = 0.0, SharedRankState.blank()
        self.timer = StepTimer(self.shared)
        self.timer.use(self)
        self.timer.note(BREAK)

    def mark(self):
        return self.now

    def spend(self, seconds, kind=None):
        if kind is None:
            self.now += seconds
            return
        with self.timer.span(kind):
            self.now += seconds

    def steps(self, count):
        for _ in range(count):
            self.spend(0.01, READ)
            self.spend(0.05)
            self.spend(0.02, PEERS)
            self.timer.note(STEP)

    def times(self):
        self.timer.add_up()
        parts = {name.removesuffix("_seconds"): getattr(self.shared, name) for name in TIME_PARTS}
        return {name: round(seconds, 6) for name, seconds in parts.items() if round(seconds, 6)}


def read_another_loader(script):
    for _ in range(20):
        script.spend(0.1, READ)
        script.spend(0.2)


def evaluate_without_a_loader(script):
    script.spend(6)
    script.timer.note(EVALUATION)


def save_with_a_barrier(script):
    with script.timer.span(SAVING):
        script.spend(6, PEERS)


def rest_between_epochs(script):
    script.spend(6)
    script.spend(9, BOOKED)
    script.timer.note(BREAK)


@pytest.mark.parametrize(
    ("pause", "part"),
    [
        (read_another_loader, "evaluating"),
        (evaluate_without_a_loader, "evaluating"),
        (save_with_a_barrier, "save"),
        (lambda script: script.spend(6), "other"),
        (rest_between_epochs, "other"),
        (lambda script: script.spend(6, DATA), "data"),
        (lambda script: script.spend(6, PEERS), "wait"),
    ],
)
def test_pause_goes_to_its_cause_and_leaves_the_steps_as_they_are(pause, part):
    script, expected = Script(), {"data": 0.1, "compute": 0.5, "wait": 0.2}
    script.steps(5)
    pause(script)
    script.steps(5)
    assert script.times() == pytest.approx(expected | {part: expected.get(part, 0) + 6})
    assert sum(script.shared.step_buckets) == 10


def test_steps_that_accumulate_or_stay_long_are_usual_ones():
    script = Script()
    for _ in range(100):
        for _ in range(8):
            script.spend(0.1, READ)
            script.spend(0.9)
        script.timer.note(STEP)
    times = script.times()
    assert (times["data"], times["compute"]) == pytest.approx((80, 720), rel=0.011)


def test_marks_do_not_pile_up_in_a_script_that_takes_no_step():
    script = Script()
    for _ in range(5000):
        script.spend(0.01, READ)
    assert len(script.timer.marks) <= 1000


def test_on_a_gpu_only_what_the_device_has_passed_is_read(monkeypatch):
    """The events are stand-ins, with no method that waits."""
    device = {"queued": 0, "done": 0, "captures": False}

    class Event:
        def __init__(self, *, enable_timing):
            assert not device["captures"]

        def record(self, _):
            self.at = device["queued"]

        def query(self):
            assert not device["captures"]
            return self.at <= device["done"]

        def elapsed_time(self, later):
            assert self.query()
            assert later.query()
            return 1000 * (later.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr("mnist_runtime.clocks.current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: device["captures"])
    timer = StepTimer(shared := SharedRankState.blank())
    timer.use(GpuClock(0))
    timer.note(BREAK)
    for _ in range(4):
        device["queued"] += 0.125
        with timer.span(PEERS):
            device["queued"] += 0.0625
        timer.note(STEP)
    device |= {"done": 0.4, "captures": True}
    timer.note(EVALUATION)
    timer.add_up()
    assert shared.compute_seconds == 0
    device["captures"] = False
    timer.add_up()
    assert (shared.compute_seconds, shared.wait_seconds, sum(shared.step_buckets)) == (0.25, 0.125, 2)
