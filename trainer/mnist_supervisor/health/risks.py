"""Findings about saving and memory. Each class is told readings, and has no clock of its own."""

from collections import deque
from itertools import pairwise

from mnist_api.findings import Finding, Kind, who
from mnist_api.spec import CheckpointPolicy
from mnist_supervisor.health.explanations import SHARED_MEMORY_FIX
from mnist_supervisor.health.usage import WorkerUsage

_SAVING_SHARE = 0.1
_SAVES, _LEAST_SAVES = 8, 3
_LEAST_STORING_SECONDS = 2
_STOP_SHARE = 0.8  # of the grace period, that a stop has for storing
_FREE_SHARED_MEMORY = 0.15
_SHORTEST_GROWTH_SECONDS, _PARTS, _LEAST_GROWTH = 10, 4, 32 << 20
_FORESIGHT = 100  # times as far ahead as the growth has been seen
_SOON_SECONDS = 3600
_MOST_READINGS = 256


class SavingTime:
    """A first snapshot may be long, but the next waits until it is paid for. So it counts from its end."""

    def __init__(self) -> None:
        self._totals: deque[tuple[float, float]] = deque(maxlen=_SAVES)
        """When a save was seen, and the time in all saves by then."""

    def add(self, now: float, seconds: float) -> None:
        if seconds > (self._totals[-1][1] if self._totals else 0):
            self._totals.append((now, seconds))

    def finding(self, now: float) -> Finding | None:
        if len(self._totals) < _LEAST_SAVES:
            return None
        (began, before), (_, after) = self._totals[0], self._totals[-1]
        if (share := min(1, (after - before) / (now - began))) < _SAVING_SHARE:
            return None
        return Finding(
            kind=Kind.SLOW_SAVING,
            share=round(share, 2),
            message=f"training has waited {after - before:.1f} s for saves in the last {now - began:.0f} s",
            remedy="save less often, or keep less state",
        )


def slow_storage(seconds: float, policy: CheckpointPolicy, step_seconds: float, grace: int) -> Finding | None:
    """`seconds` is what a save takes to store. Training does not wait for that, but work is at risk."""
    intervals = policy.every_seconds, policy.every_steps * step_seconds
    interval = min(filter(None, intervals), default=None)
    if seconds >= _STOP_SHARE * grace:
        risk = f"a stop has a grace period of {grace} s, so it may lose work"
        remedy = f"use faster storage, or raise terminationGracePeriodSeconds to {2 * seconds:.0f}"
    elif interval and seconds >= max(_LEAST_STORING_SECONDS, interval / 2):
        risk = f"one is due every {interval:.3g} s, so the newest is older than planned"
        remedy = "use faster storage, or save less often"
    else:
        return None
    message = f"the storage takes {seconds:.0f} s for a checkpoint and {risk}"
    return Finding(kind=Kind.SLOW_SAVING, message=message, remedy=remedy)


def low_shared_memory(usage: WorkerUsage) -> Finding | None:
    memory, rank = usage.memory, usage.ranks[0].rank
    if not memory.shared_size or memory.shared_free > _FREE_SHARED_MEMORY * memory.shared_size:
        return None
    return Finding(
        kind=Kind.LOW_SHARED_MEMORY,
        rank=rank,
        node=usage.node,
        message=f"/dev/shm of {who(rank, usage.node)} has {_size(memory.shared_free)} of "
        f"{_size(memory.shared_size)} left, and a loader's worker crashes when it is full",
        remedy=SHARED_MEMORY_FIX,
    )


class MemoryGrowth:
    """Of one worker."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, int]] = []

    def add(self, now: float, used: int) -> None:
        readings = self._readings
        readings.append((now, used))
        if len(readings) > _MOST_READINGS:  # the older they are, the fewer are kept
            half = _MOST_READINGS // 2
            readings[:half] = readings[:half:2]

    def finding(self, usage: WorkerUsage, seconds_left: float | None) -> Finding | None:
        """`seconds_left` is the run's own, if known."""
        span, memory, rank = _SHORTEST_GROWTH_SECONDS, usage.memory, usage.ranks[0].rank
        while self._readings and span <= self._readings[-1][0] - self._readings[0][0]:
            if (rate := self._rate(span)) and (until := memory.available / rate) <= _FORESIGHT * span:
                is_in_time = seconds_left is None or until <= seconds_left
                if not is_in_time and until > _SOON_SECONDS:
                    return None
                end = f"the limit of {_size(memory.limit)}" if memory.limit else "all that the machine has"
                return Finding(
                    kind=Kind.MEMORY_GROWTH,
                    rank=rank,
                    node=usage.node,
                    message=f"the memory of the worker of {who(rank, usage.node)} grows by "
                    f"{_size(60 * rate)} a minute, and will reach {end} in about {_duration(until)}"
                    + ("" if is_in_time else ", unless the run has ended by then"),
                    remedy="look for what each step keeps, such as tensors in a list, or raise the limit",
                )
            span *= 2
        return None

    def _rate(self, span: float) -> float | None:
        """Bytes a second, if each part of the span began higher than the last. One jump is no growth."""
        first, lows = self._readings[-1][0] - span, dict[int, tuple[int, float]]()
        for when, used in reversed(self._readings):
            if when <= first:
                break
            part = min(_PARTS - 1, int((when - first) / span * _PARTS))
            lows[part] = min((used, when), lows.get(part, (used, when)))
        rises = [lows[later][0] - lows[earlier][0] for earlier, later in pairwise(sorted(lows))]
        if len(lows) < _PARTS or sum(rises) < _LEAST_GROWTH or min(rises) < sum(rises) / len(rises) / 3:
            return None
        return sum(rises) / (lows[_PARTS - 1][1] - lows[0][1])


def _size(count: float) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):.0f} MiB"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
