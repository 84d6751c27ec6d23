"""What a worker knows of itself. The main loop writes it, and the HTTP server reads it."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime

from mnist_api.resume import Resume
from mnist_api.worker import Heartbeat, Progress, Report, Stage
from mnist_runtime.state import SharedRankState
from mnist_store import SaverState
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.goodput import GoodputMeter

_DEAD_SECONDS = 10
_RATE_LOOKS = 50


@dataclass(kw_only=True)
class WorkerState:
    config: WorkerConfig
    shared: list[SharedRankState]
    meter: GoodputMeter
    met: bool = False
    ending: bool = False
    stopping: bool = False
    missing_workers: list[int] = field(default_factory=list)
    silent_workers: list[int] = field(default_factory=list)
    checkpoint: SaverState | None = None
    resume: Resume | None = None
    gpu_uuids: dict[int, str] = field(default_factory=dict)
    script_stage: Stage | None = None
    """A script's ranks may never say, so its supervisor does."""
    logged: dict[str, float] = field(default_factory=dict)
    logged_by_rank: dict[int, dict[str, float]] = field(default_factory=dict)
    _recent: dict[int, deque[tuple[float, int, int]]] = field(default_factory=dict)
    began: float = field(default_factory=time.time)
    _last_look: float = field(default_factory=time.monotonic)
    _stage: Stage = "Starting"
    _stage_began: float = field(default_factory=time.monotonic)

    @property
    def watchdog_alive(self) -> bool:
        """Each wait in a round's end has a limit of its own."""
        return self.ending or time.monotonic() - self._last_look < _DEAD_SECONDS

    def refresh(self) -> None:
        self._last_look = time.monotonic()
        self.meter.look()
        stage: Stage = self.shared[0].stage
        if stage == "Starting":
            stage = self.script_stage or stage
        stage = "Stopping" if self.stopping else stage if self.met else "Rendezvous"
        if stage != self._stage:
            self._stage, self._stage_began = stage, self._last_look

    def measure_rates(self) -> None:
        """A script's, from the ends of its recent steps."""
        for index, shared in enumerate(self.shared):
            recent = self._recent.setdefault(index, deque(maxlen=_RATE_LOOKS))
            if (ended := shared.figure("last_step_time")) is None or (recent and ended <= recent[-1][0]):
                continue
            recent.append((ended, shared.step, shared.samples))
            seconds, steps, samples = (new - old for old, new in zip(recent[0], recent[-1], strict=True))
            if steps > 0:
                shared.steps_per_second = steps / seconds
                shared.own_samples_per_second = samples / seconds or math.nan
                shared.samples_per_second = shared.own_samples_per_second * self.config.world_size
                left = max(0, shared.total_steps - shared.step) if shared.total_steps else math.nan
                shared.eta_seconds = left / shared.steps_per_second

    def script_progress(self) -> Progress:
        shared = self.shared[0]
        finite = {name: value for name, value in self.logged.items() if math.isfinite(value)}
        return Progress(
            epoch=shared.epoch,
            total_epochs=shared.total_epochs,
            step=shared.step,
            total_steps=shared.total_steps,
            loss=finite.pop("loss", None),
            accuracy=finite.pop("accuracy", None),
            samples_per_second=shared.figure("samples_per_second"),
            eta_seconds=shared.figure("eta_seconds"),
            steps_per_second=shared.figure("steps_per_second"),
            metrics=finite or None,
        )

    def progress(self) -> Progress | None:
        """None until the step is known, or a restart would show as a drop to 0."""
        shared = self.shared[0]
        if self.script_stage:
            return self.script_progress() if shared.step or shared.epoch or self.logged_by_rank else None
        if not shared.total_steps:
            return None
        return Progress(
            epoch=shared.epoch,
            total_epochs=shared.total_epochs,
            step=shared.step,
            total_steps=shared.total_steps,
            loss=shared.figure("loss"),
            accuracy=shared.figure("accuracy"),
            samples_per_second=shared.figure("samples_per_second"),
            eta_seconds=shared.figure("eta_seconds"),
        )

    def metrics(self) -> bytes:
        from mnist_supervisor.metrics import render  # not needed to start

        return render(self)

    def heartbeat(self) -> Heartbeat:
        first_step = self.shared[0].figure("first_step_time")
        return Heartbeat(
            stage=self._stage,
            stage_seconds=round(time.monotonic() - self._stage_began, 3),
            missing_workers=self.missing_workers,
            silent_workers=self.silent_workers if self.met else None,
            first_step_time=None if first_step is None else datetime.fromtimestamp(first_step, UTC),
            progress=self.progress(),
            checkpoint=self.checkpoint,
            account=self.meter.account if 0 in self.config.ranks else None,
            resume=self.resume,
        )

    def complete(self, report: Report) -> Report:
        self.meter.look()
        beat = self.heartbeat()
        progress = self.script_progress() if self.script_stage == "Training" else beat.progress
        return report.replace(
            first_step_time=beat.first_step_time,
            progress=progress,
            checkpoint=beat.checkpoint,
            account=beat.account,
            resume=beat.resume,
        )
