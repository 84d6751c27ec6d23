"""Ranks agree after each short run of steps on whether to save or stop.

One sum carries any rank's wish to stop or to put a snapshot off, rank 0's word on whether to save and
when to meet next, and the caller's own numbers. So all ranks save and stop at the same step, whatever their
clocks and signals say.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mnist_runtime.state import SharedRankState

_SECONDS_BETWEEN = 0.55  # an agreement costs a millisecond or more, and every second one may take a snapshot
MOST_STEPS = 32  # bounds the wait for a stop if steps suddenly get slow
_SNAPSHOT_SHARE, _MOST_SNAPSHOT_SHARE = 0.01, 0.04  # of the training time, without crashes and with
_SECONDS_BETWEEN_SNAPSHOTS = 1
_MOST_GROWTH = 2  # of what a snapshot is taken to cost, from one to the next


class Agreement(NamedTuple):
    save: bool
    stop: bool
    sums: list[float]
    snapshot: bool
    """Whether to stage the state without storing it, so that a crash loses little."""


class StepSync:
    def __init__(
        self,
        shared: SharedRankState,
        *,
        rank: int,
        every_steps: int,
        every_seconds: int,
        most_steps: int = MOST_STEPS,
    ) -> None:
        """`every_steps` and `every_seconds` say when to save, and are 0 for never."""
        self._shared, self._rank = shared, rank
        self._every_steps, self._every_seconds = every_steps, every_seconds
        self._length = self._proposal = 1
        self._first_step, self._most_steps, self._step_seconds = 0, most_steps, 0.0
        self._began = self._last_save = self._paid_until = time.monotonic()
        self._next_snapshot, self._snapshots, self._usual_seconds = 0.0, 0, math.inf
        self._run_began, self._cost, self._last_cost = self._began - shared.seconds_before, 0.0, 0.0

    def align(self) -> None:
        """Makes all ranks plan alike again, after some have missed an agreement."""
        self._length = 1

    def plan(self, step: int) -> int:
        """The step count at which to call `sync` at the latest, when `step` steps are done."""
        self._first_step, self._began = step, time.monotonic()
        self._next_snapshot = self._next_snapshot or self._began + _SECONDS_BETWEEN_SNAPSHOTS
        if period := self._every_steps:
            return min(step + self._length, step - step % period + period)
        return step + self._length

    @property
    def seconds_between(self) -> float:
        """About how long it is from one agreement to the next."""
        return self._length * self._step_seconds

    def seconds_to_save(self) -> float:
        """After `plan`: about how long until a save or a snapshot is due."""
        now, shared, waits = time.monotonic(), self._shared, [math.inf]
        if period := self._every_steps:
            waits.append((period - self._first_step % period) * self._step_seconds)
        if self._every_seconds:
            waits.append(self._last_save + self._every_seconds - now)
            if not shared.snapshot_blocks:
                waits.append(max(self._next_snapshot, shared.next_snapshot) - now)
        return min(waits)

    def sync(
        self, step: int, total: Callable[[list[float]], list[float]], *, is_busy: bool = False
    ) -> Agreement:
        """`total` sums the wishes over all ranks, followed by any numbers of the caller's own.

        A rank that `is_busy` with the last save puts the next snapshot off.
        """
        leads, shared = self._rank == 0, self._shared
        is_early = time.monotonic() < max(self._next_snapshot, shared.next_snapshot)
        objects = is_busy or is_early or shared.snapshot_blocks > 0 or not self._every_seconds
        wishes = [shared.stop_requested, leads and self._save_is_due(step), objects]
        stops, saves, objections, length, *sums = total([*wishes, leads * self._proposal])
        seconds = max(time.monotonic() - self._began, 1e-9)
        self._step_seconds = seconds / max(1, step - self._first_step)
        fitting = int(_SECONDS_BETWEEN * (step - self._first_step) / seconds)
        self._length = max(1, round(length))  # rank 0 may be away
        self._proposal = max(1, min(fitting, 2 * self._proposal, self._most_steps))
        return Agreement(save=saves > 0, stop=stops > 0, sums=sums, snapshot=not objections)

    @contextlib.contextmanager
    def saving(self, *, snapshot: bool) -> Iterator[None]:
        """Around a save or a snapshot. The next snapshot comes once training has paid for the last."""
        self._shared.enter("Saving")
        began, self._snapshots = time.monotonic(), self._snapshots + snapshot
        yield
        now = time.monotonic()
        self._shared.save_seconds += now - began
        self._next_snapshot = now + _SECONDS_BETWEEN_SNAPSHOTS
        if snapshot:  # one slow moment of the machine must not put snapshots off for minutes
            self._usual_seconds = min(now - began, _MOST_GROWTH * self._usual_seconds)
            self._last_cost, self._cost = self._cost, 0.0
        else:
            self._last_save = now
        self.charge(self._usual_seconds if snapshot else 0)

    def charge(self, seconds: float) -> None:
        """Counts time that went into snapshots, or into the notes that follow them.

        Not the first one's, which makes buffers and imports modules, and says little about the next.
        """
        if self._snapshots > 1:
            self._cost += seconds
            self._paid_until += seconds / self._share()
        self._next_snapshot = max(self._next_snapshot, self._paid_until)

    def _share(self) -> float:
        """A run that has crashed spends more, by Young's rule: as much as crashes are likely to undo."""
        crashes_a_second = self._shared.restarts / max(time.monotonic() - self._run_began, 1)
        best = math.sqrt(max(self._cost, self._last_cost) * crashes_a_second / 2)
        return min(max(best, _SNAPSHOT_SHARE), _MOST_SNAPSHOT_SHARE)

    def _save_is_due(self, step: int) -> bool:
        period = self._every_steps  # a framework may count several steps at once, and so pass a multiple
        by_steps = period > 0 and (step % period == 0 or step // period > self._first_step // period)
        return by_steps or 0 < self._every_seconds <= time.monotonic() - self._last_save
