"""What a worker knows of itself. The main loop writes it, and the HTTP server reads it."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from mnist_api.diagnosis import Diagnosis
from mnist_api.findings import Finding, all_findings, telling_ranks
from mnist_api.reasons import Reason
from mnist_api.worker import Heartbeat, Progress, Report, Stage
from mnist_runtime.state import SharedRankState
from mnist_store import SaverState
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.folder.history import LoggedValues
from mnist_supervisor.health.findings import Findings
from mnist_supervisor.health.goodput import GoodputMeter
from mnist_supervisor.health.non_finite import NonFiniteWatch

_DEAD_SECONDS = 10
_RATE_LOOKS = 50


class Speed(NamedTuple):
    steps_per_second: float | None = None
    samples_per_second: float | None = None


class Rates:
    """Of one rank's recent steps."""

    def __init__(self, shared: SharedRankState) -> None:
        self._shared, self._last_step_time = shared, 0.0
        self._lock = threading.Lock()
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=_RATE_LOOKS)
        self._speed = Speed()

    def measure(self) -> Speed:
        """Each reader measures, since the step that it shows may be newer than the main loop's last look."""
        shared, recent = self._shared, self._recent
        with self._lock:
            if (ended := shared.figure("last_step_time")) in (None, self._last_step_time):
                return self._speed
            self._last_step_time = ended or 0
            recent.append((shared.step_seconds, sum(shared.step_buckets), shared.samples))
            first = recent[0] if len(recent) > 1 else (0, 0, 0)
            seconds, steps, samples = (new - old for old, new in zip(first, recent[-1], strict=True))
            if steps > 0 and seconds > 0:
                self._speed = Speed(steps / seconds, samples / seconds or None)
            return self._speed


@dataclass
class WorkerState:
    config: WorkerConfig
    shared: list[SharedRankState]
    logged: LoggedValues
    omitted_figures: tuple[str, ...] = ()
    met: bool = False
    ending: bool = False
    stopping: bool = False
    is_finished: bool = False
    last_report: Report | None = None
    missing_workers: list[int] = field(default_factory=list)
    silent_workers: list[int] = field(default_factory=list)
    checkpoint: SaverState | None = None
    assumed_stage: Stage = "Starting"
    """Shown until the first rank names another, which a command may never do."""
    began: float = field(default_factory=time.time)
    _last_look: float = field(default_factory=time.monotonic)
    _stage: Stage = "Starting"
    _stage_began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.resume, self.meter = self.config.resume, GoodputMeter(self.config.account, self.shared[0])
        self.rates = [Rates(shared) for shared in self.shared]
        self.findings, self.non_finite = Findings(self.config), NonFiniteWatch(self.config, self.shared[0])

    @property
    def watchdog_alive(self) -> bool:
        """Each wait in a round's end has a limit of its own."""
        return self.ending or time.monotonic() - self._last_look < _DEAD_SECONDS

    @property
    def has_begun(self) -> bool:
        """Whether the ranks may have done anything that is worth saving."""
        stages = {self.assumed_stage, *(shared.stage for shared in self.shared)}
        return not stages <= {"Starting", "Preparing"}

    def measure(self) -> None:
        self.meter.look()
        for rates in self.rates:
            rates.measure()

    def refresh(self) -> None:
        self._last_look = time.monotonic()
        self.measure()
        stage: Stage = self.assumed_stage if self.shared[0].stage == "Starting" else self.shared[0].stage
        stage = "Stopping" if self.stopping else stage if self.met else "Rendezvous"
        if stage != self._stage:
            self._stage, self._stage_began = stage, self._last_look

    def knows_step(self, rank: int) -> bool:
        """Until it does a rank says nothing, or a restart would show as a drop to 0."""
        shared = self.shared[self.config.ranks.index(rank)]
        return bool(shared.step or shared.total_steps or shared.epoch or rank in self.logged.by_rank)

    def progress(self) -> Progress:
        shared, (steps, samples) = self.shared[0], self.rates[0].measure()
        finite = {name: value for name, value in self.logged.last.items() if math.isfinite(value)}
        steps_left = max(0, shared.total_steps - shared.step)
        return Progress(
            epoch=shared.epoch,
            total_epochs=shared.total_epochs,
            step=shared.step,
            total_steps=shared.total_steps,
            loss=finite.pop("loss", shared.figure("loss")),
            accuracy=finite.pop("accuracy", shared.figure("accuracy")),
            samples_per_second=samples and samples * self.config.world_size,
            eta_seconds=steps_left / steps if steps and shared.total_steps else None,
            steps_per_second=steps,
            metrics=finite or None,
        ).replace(**dict.fromkeys(self.omitted_figures))

    def all_findings(self) -> list[Finding]:
        measured = self.findings.of_the_whole_round() if self.is_finished else self.findings.current or []
        return all_findings(
            measured, account=self.meter.account, resume=self.resume, non_finite=self.non_finite.fault
        )

    def diagnosis(self) -> Diagnosis:
        ending = self.last_report
        return Diagnosis(
            time=datetime.now(UTC),
            reason=ending.reason if ending else Reason.COMPLETED if self.is_finished else None,
            message=ending.message if ending else None,
            progress=self.progress(),
            findings=self.all_findings(),
            ranks=self.findings.rank_times(),
        )

    def heartbeat(self) -> Heartbeat:
        first_step = self.shared[0].figure("first_step_time")
        has_progress = self.knows_step(self.config.ranks[0]) or self.logged.by_rank
        findings = None if self.findings.current is None else self.all_findings()
        return Heartbeat(
            stage=self._stage,
            stage_seconds=round(time.monotonic() - self._stage_began, 3),
            missing_workers=self.missing_workers,
            silent_workers=self.silent_workers if self.met else None,
            first_step_time=None if first_step is None else datetime.fromtimestamp(first_step, UTC),
            progress=self.progress() if has_progress else None,
            checkpoint=self.checkpoint,
            account=self.meter.account if 0 in self.config.ranks else None,
            resume=self.resume,
            non_finite=self.non_finite.fault,
            findings=findings,
            rank_times=telling_ranks(self.findings.rank_times(), findings or ()) or None,
        )

    def complete(self, report: Report) -> Report:
        self.measure()
        beat = self.heartbeat()
        return report.replace(
            first_step_time=beat.first_step_time,
            progress=self.progress() if self.assumed_stage == "Training" else beat.progress,
            checkpoint=beat.checkpoint,
            account=beat.account,
            resume=beat.resume,
            non_finite=beat.non_finite,
            findings=beat.findings,
            rank_times=beat.rank_times,
        )
