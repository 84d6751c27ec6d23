"""Gathers, for the watchdog, what a rank shows of itself and what its processes are seen to do."""

import time

from mnist_api.worker import Stage
from mnist_runtime.state import SharedRankState
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.health.activity import ProcessActivity
from mnist_supervisor.health.watchdog import RankSample

_EXIT_SECONDS = 300.0  # for exit handlers and Python's own end, before the stall timeout runs
_LONGEST_LOOK_SECONDS = 5.0


class SignsOfLife:
    """Of one rank."""

    def __init__(self, config: WorkerConfig, rank: int, shared: SharedRankState) -> None:
        self._recovery, self._rank, self._shared = config.spec.recovery, rank, shared
        self._activity = ProcessActivity(min(self._recovery.stall_timeout_seconds / 5, _LONGEST_LOOK_SECONDS))
        self._lives = self._works = 0
        self.asked: float | None = None
        """Since when it has waited for its supervisor, for which the storage works out of sight."""
        self.leaving: dict[int, float] = {}
        """When each of its processes began to exit of its own accord, and so to show nothing."""

    def sample(self, pid: int | None, *, started: bool) -> RankSample:
        """`pid` is its command's once `started`, before that the fork server's, and None during the setup."""
        shared, stage, now = self._shared, self._shared.stage, time.monotonic()
        is_leaving, names_stage = False, shared.stage_index >= 0
        if shared.heartbeat and host.is_alive(shared.pid):
            is_leaving = shared.pid in self.leaving and now - self.leaving[shared.pid] < _EXIT_SECONDS
            # A rank has no heartbeat while a long call holds the interpreter's lock.
            self._lives += is_leaving or host.process_state(shared.pid) in ("running", "disk-sleep")
        else:  # it has not opened its channel yet, or its command goes on with something else
            self._lives += pid is None or host.process_state(pid) not in ("stopped", "tracing-stop")
            stage, names_stage = "Starting", False
        self._works += pid is None or is_leaving or self._has_worked(pid, stage, now)
        return RankSample(
            rank=self._rank,
            stage=stage,
            step=shared.step,
            heartbeat=shared.heartbeat + self._lives,
            waiting=bool(shared.waiting),
            activity=shared.activity + self._works,
            collectives=shared.collectives,
            awaited=shared.awaited.decode(errors="replace"),
            opaque=started and not names_stage,
        )

    def _has_worked(self, pid: int, stage: Stage, now: float) -> bool:
        shared = self._shared
        if (asked := self.asked) is not None:
            return now - asked < self._recovery.start_timeout_seconds
        # A wait for a GPU keeps a core busy, so there the rank's own process must show its work itself.
        may_spin = stage == "Training" or shared.waiting
        task = stage, shared.step, shared.activity
        return self._activity.has_worked(pid, task, now, without=shared.pid if may_spin else None)
