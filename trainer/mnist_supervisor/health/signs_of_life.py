"""Gathers, for the watchdog, what a rank shows of itself and what its processes are seen to do."""

import time
from concurrent.futures import Future

from mnist_api.worker import Stage
from mnist_runtime.state import SharedRankState
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.gpus import GpuReading, begin_reading
from mnist_supervisor.health.activity import ProcessActivity
from mnist_supervisor.health.evidence import Group, RankSample

_EXIT_SECONDS = 300.0  # for exit handlers and Python's own end, before the stall timeout runs
_LONGEST_LOOK_SECONDS = 2.0
_SILENT_SECONDS = 1.0  # a rank shows life five times a second
_LONGEST_STUCK_SECONDS = 1e9  # JSON has no infinity


class SignsOfLife:
    """Of one rank."""

    def __init__(self, config: WorkerConfig, rank: int, shared: SharedRankState) -> None:
        self._recovery, self._rank, self._shared = config.spec.recovery, rank, shared
        self._activity = ProcessActivity(min(self._recovery.stall_seconds / 5, _LONGEST_LOOK_SECONDS))
        self._lives = self._works = 0
        self._heartbeat, self._next_gpu_look, self._is_held_by_gpu = 0, 0.0, False
        self._reading: Future[GpuReading] | None = None
        self.asked: float | None = None
        """Since when it has waited for its supervisor, for which the storage works out of sight."""
        self.leaving: dict[int, float] = {}
        """When each of its processes began to exit of its own accord, and so to show nothing."""

    def sample(self, pid: int | None, *, started: bool) -> RankSample:
        """`pid` is its command's once `started`, before that the fork server's, and None during the setup."""
        shared, stage, now = self._shared, self._shared.stage, time.monotonic()
        is_there = bool(shared.heartbeat) and host.is_alive(shared.pid)
        is_leaving = (
            is_there and shared.pid in self.leaving and now - self.leaving[shared.pid] < _EXIT_SECONDS
        )
        state = host.process_state(shared.pid if is_there else pid) if pid else ""
        if not is_there:  # it has not opened its channel yet, or its command goes on with something else
            stage = "Starting"
        self._look_at_gpu(now, is_there=is_there)
        has_worked = pid is None or is_leaving or self._has_worked(pid, stage, now, is_there=is_there)
        self._works += has_worked
        if state not in ("stopped", "tracing-stop"):
            # A rank has no heartbeat while a long call holds the interpreter's lock.
            self._lives += not is_there or has_worked or state in ("running", "disk-sleep")
        is_asleep = is_there and state == "sleeping"
        stuck_until = min(shared.stuck_until, self._activity.others_stuck_until) if is_asleep else 0
        is_current = is_there and not self._is_held_by_gpu  # else what it shows is from an earlier pause
        return RankSample(
            rank=self._rank,
            stage=stage,
            step=shared.step,
            heartbeat=shared.heartbeat + self._lives,
            waiting=is_current and bool(shared.waiting),
            activity=shared.activity + self._works,
            groups=tuple(Group(*each) for each in shared.groups()) if is_current else (),
            awaited=shared.awaited.decode(errors="replace") if is_current else "",
            opaque=started and not (is_there and shared.stage_index >= 0),
            awaits_gpu=is_there and self._may_spin,
            stopped=state == "stopped",
            stopped_child=self._activity.stopped_child,
            stuck_for=min(max(0, stuck_until - now), _LONGEST_STUCK_SECONDS),
            non_finite_step=shared.non_finite_step,
            is_cleared=not shared.suspect_step,
        )

    @property
    def _may_spin(self) -> bool:
        return bool(self._shared.may_spin) or self._is_held_by_gpu

    def _look_at_gpu(self, now: float, *, is_there: bool) -> None:
        """A rank cannot always say that it waits for its GPU.

        A call that waits, such as the first launch of a kernel, may hold a lock of the driver's or Python's.
        """
        shared = self._shared
        if shared.heartbeat != self._heartbeat or not (is_there and shared.gpu):
            self._heartbeat, self._next_gpu_look = shared.heartbeat, now + _SILENT_SECONDS
            self._is_held_by_gpu, self._reading = False, None
        elif now >= self._next_gpu_look:
            self._next_gpu_look, last = now + _SILENT_SECONDS, self._reading
            self._is_held_by_gpu = last is not None and (not last.done() or bool(last.result().utilization))
            self._reading = begin_reading(shared.gpu.decode())

    def _has_worked(self, pid: int, stage: Stage, now: float, *, is_there: bool) -> bool:
        shared = self._shared
        if (asked := self.asked) is not None:
            return now - asked < self._recovery.start_timeout_seconds
        task, rank = (stage, shared.step, shared.activity), shared.pid if is_there else None
        return self._activity.has_worked(pid, task, now, rank=rank, may_spin=self._may_spin)
