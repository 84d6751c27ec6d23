"""Worker 0 follows all workers' usage through a round, and keeps the findings that hold."""

import logging
from collections import Counter, defaultdict, deque
from datetime import UTC, datetime

from mnist_api.findings import LEAST_SHARE, Finding, Kind, RankTime
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.health import risks, slowness
from mnist_supervisor.health.slowness import Cause, Usages, Window

log = logging.getLogger(__name__)
_WINDOWS, _LEAST_WINDOWS = 24, 8
_TO_BEGIN, _TO_STAY = 0.75, 0.5  # of the windows


class Findings:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._usages: Usages = {}
        self._edge: tuple[float, Usages] | None = None
        """Where the next window begins."""
        self._windows: deque[Window] = deque(maxlen=_WINDOWS)
        self._saving, self._memory = (
            risks.SavingTime(),
            defaultdict[int, risks.MemoryGrowth](risks.MemoryGrowth),
        )
        self._seconds, self._lost = 0.0, defaultdict[Cause, float](float)
        self._ever: dict[Cause, Finding] = {}
        self._now: dict[Cause, Finding] | None = None

    @property
    def current(self) -> list[Finding] | None:
        """None until there are enough steps to judge."""
        return None if (found := self._now) is None else list(found.values())

    def of_the_whole_round(self) -> list[Finding]:
        """With those that no longer hold, if they have cost enough."""
        found = dict(self._now or {})
        for cause, finding in self._ever.copy().items():
            if cause not in found and (share := self._lost[cause] / self._seconds) >= LEAST_SHARE:
                found[cause] = finding.replace(
                    share=round(share, 2), message=f"for a while, {finding.message}"
                )
        return list(found.values())

    def rank_times(self) -> list[RankTime]:
        return [
            RankTime(
                rank=each.rank,
                node=usage.node,
                steps=each.steps,
                data_seconds=round(each.data, 3),
                compute_seconds=round(each.compute, 3),
                peers_seconds=round(each.peers, 3),
                evaluating_seconds=round(each.evaluating, 3),
                saving_seconds=round(each.saving, 3),
                other_seconds=round(each.other, 3),
            )
            for _, usage in sorted(self._usages.items())
            for each in usage.ranks
            if each.steps
        ]

    def add(self, now: float, usages: Usages, seconds_left: float | None) -> None:
        """`usages` are the newest of each worker that has been heard."""
        self._usages = usages
        began, before = self._edge or (now, {})
        steps = {each.rank: each.steps for usage in before.values() for each in usage.ranks}
        ranks = (each for usage in usages.values() for each in usage.ranks)
        if len(usages) < self._config.workers or any(each.steps <= steps.get(each.rank, 0) for each in ranks):
            return
        self._edge = now, usages
        if not before or now <= began:
            return
        self._windows.append(window := Window(now - began, before, usages))
        self._seconds += window.seconds
        for cause, share in window.costs.items():
            self._lost[cause] += share * window.seconds
        self._saving.add(now, max(each.saving for usage in usages.values() for each in usage.ranks))
        for worker, usage in usages.items():
            self._memory[worker].add(now, usage.memory.used)
        if len(self._windows) >= _LEAST_WINDOWS:
            self._keep(self._slowness() | self._risks(now, seconds_left))

    def _slowness(self) -> dict[Cause, Finding]:
        windows, found = self._windows, dict[Cause, Finding]()
        seconds = sum(each.seconds for each in windows)
        for cause, count in Counter(cause for each in windows for cause in each.costs).items():
            if count >= len(windows) * (_TO_STAY if cause in (self._now or ()) else _TO_BEGIN):
                showing = [each for each in windows if cause in each.costs]
                share = sum(each.costs[cause] * each.seconds for each in showing) / seconds
                found[cause] = slowness.describe(cause, showing, self._usages).replace(share=round(share, 2))
        for cause in [each for each in found if each.kind == Kind.CPU_THROTTLED]:
            if effect := found.pop(Cause(Kind.STRAGGLER, cause.worker), None):
                self._ever.pop(Cause(Kind.STRAGGLER, cause.worker), None)
                found[cause] = found[cause].replace(share=max(found[cause].share, effect.share))
        return found

    def _risks(self, now: float, seconds_left: float | None) -> dict[Cause, Finding]:
        config, usages = self._config, self._usages.values()
        storing, step = max(each.storing for each in usages), sum(self._windows[-1].usual)
        found = {
            Cause(Kind.SLOW_SAVING): self._saving.finding(now)
            or risks.slow_storage(storing, config.spec.checkpoint, step, config.grace_seconds)
        }
        # Workers that run the same code have the same fault, so the worst stands for all.
        found[Cause(Kind.LOW_SHARED_MEMORY)] = next(filter(None, map(risks.low_shared_memory, usages)), None)
        by_room = sorted(usages, key=lambda each: each.memory.available)
        growths = (self._memory[each.worker].finding(each, seconds_left) for each in by_room)
        found[Cause(Kind.MEMORY_GROWTH)] = next(filter(None, growths), None)
        return {cause: finding for cause, finding in found.items() if finding}

    def _keep(self, found: dict[Cause, Finding]) -> None:
        before, now = self._now or {}, datetime.now(UTC).replace(microsecond=0)
        for cause, finding in found.items():
            if cause not in self._ever:
                log.warning("%s: %s: %s", finding.kind, finding.message, finding.remedy)
            self._ever[cause] = found[cause] = finding.replace(
                since=before[cause].since if cause in before else now
            )
        self._now = found
