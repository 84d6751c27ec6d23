"""Divides a script's time into waiting for data, computing, waiting for peers, evaluating and saving.

Code that runs once in a step finds the processor's caches cold. So a step only leaves marks, and those of
many steps are added up together.
"""

import contextlib
import statistics
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from mnist_runtime.clocks import Clock, HostClock
from mnist_runtime.state import SharedRankState

# Spans. READ is a batch of any DataLoader, and DATA one that a loop of ours has fetched.
DATA, READ, PEERS, SAVING, BOOKED = range(5)
"""The last is time that the caller puts into the rank's state itself."""
# Moments. A STEP ends one, and a BREAK ends time that belongs to none.
STEP, BREAK, EVALUATION = range(5, 8)
_MOST_MARKS = 1000
_RECENT_STEPS = 9
_PAUSE_SECONDS, _PAUSE_FACTOR = 0.25, 4


class _Step(NamedTuple):
    compute: float
    data: float
    reads: float


class StepTimer:
    def __init__(self, shared: SharedRankState) -> None:
        self._shared = shared
        self.marks: deque[tuple[int, Any, Any]] = deque()
        """Each has its kind, the mark at its beginning if it is a span, and that at its end."""
        self.thread = threading.get_ident()
        """The one that trains. What others wait for holds up nothing."""
        self.is_in_span = self.is_in_backward = False
        self._recent: deque[tuple[float, float, int]] = deque(maxlen=_RECENT_STEPS)
        self.use(HostClock())

    def use(self, clock: Clock) -> None:
        """The step that is under way is not timed."""
        self.clock, self.mark = clock, clock.mark
        self.marks.clear()
        self._began: Any = None
        self._seconds, self._reads, self._has_evaluated = [0.0] * STEP, 0, False

    def may_begin(self) -> bool:
        """A span within another belongs to that one."""
        return not self.is_in_span and threading.get_ident() == self.thread

    def end_span(self, kind: int, began: Any) -> None:
        self.is_in_span = False
        self.marks.append((kind, began, self.mark()))
        if len(self.marks) > _MOST_MARKS:
            self.add_up()

    @contextlib.contextmanager
    def span(self, kind: int) -> Iterator[None]:
        if not self.may_begin():
            yield
            return
        self.is_in_span, began = True, self.mark()
        try:
            yield
        finally:
            self.end_span(kind, began)

    def note(self, kind: int) -> None:
        self.marks.append((kind, None, self.mark()))

    def add_up(self) -> None:
        """Puts all that the device has passed into the rank's state."""
        marks, clock, seconds = self.marks, self.clock, self._seconds
        if not clock.can_read():
            return
        while marks and clock.has_passed(marks[0][2]) and clock.has_passed(marks[0][1]):
            kind, began, ended = marks.popleft()
            if kind < STEP:
                seconds[kind] += clock.between(began, ended)
                self._reads += kind == READ
            elif kind == EVALUATION:
                self._has_evaluated = True
            else:
                if self._began is not None:
                    self._book(clock.between(self._began, ended), is_step=kind == STEP)
                self._began, self._reads, self._has_evaluated = ended, 0, False
                seconds[:] = [0.0] * STEP

    def _book(self, whole: float, *, is_step: bool) -> None:
        shared, (fetched, read, peers, saving, booked) = self._shared, self._seconds
        whole, data = max(0, whole - booked), fetched + read
        peers = min(peers, max(0, whole - data - saving))  # on a GPU, collectives may overlap
        compute = max(0, whole - data - peers - saving)
        shared.wait_seconds += peers
        shared.save_seconds += saving
        usual, recent = _Step(0, 0, 0), self._recent
        if is_step:
            shared.count_duration(whole)
            may_be_unusual = self._has_evaluated or self._reads > 1 or compute > _PAUSE_SECONDS
            if may_be_unusual and recent:
                usual = _Step(*map(statistics.median_low, zip(*recent, strict=True)))
            recent.append((compute, data, self._reads))
        if self._has_evaluated or self._reads > 2 * usual.reads + 1:
            own, own_data = min(compute, usual.compute), min(data, usual.data)
            shared.evaluating_seconds += compute - own + data - own_data
            compute, data = own, own_data
        elif not is_step or compute > _PAUSE_SECONDS + _PAUSE_FACTOR * usual.compute:
            shared.other_seconds += compute - usual.compute
            compute = usual.compute
        shared.compute_seconds += compute
        shared.data_seconds += data
