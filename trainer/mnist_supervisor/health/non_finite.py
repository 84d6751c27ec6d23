"""When ranks have diverged, worker 0 has the run go back, and fails it if the fault returns."""

from collections.abc import Callable

from mnist_api.findings import NonFinite, who
from mnist_api.reasons import Reason
from mnist_api.worker import Report
from mnist_runtime.state import SharedRankState
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.health.evidence import RankSample
from mnist_supervisor.health.explanations import report

REASONS = (Reason.NON_FINITE, Reason.NON_FINITE_LOSS)
_HEARING_SECONDS = 1.5  # for the other ranks' word, which those that wait in a collective never give
_MOST_TIMES = 8
# A loss shows a bad update one step later. And where sums have no fixed order, a real fault moves.
_LATER_ON_CPU, _LATER_ON_GPU = 2, 100
_FIX = "lower the learning rate, use a wider precision, or look at that step's data"


def suspect_step(config: WorkerConfig) -> int:
    """The step by which the last fault would have come back, or 0."""
    if (fault := config.non_finite) is None or fault.passed:
        return 0
    return fault.step + (_LATER_ON_GPU if config.spec.gpus_per_worker else _LATER_ON_CPU)


class NonFiniteWatch:
    def __init__(self, config: WorkerConfig, shared: SharedRankState) -> None:
        """`shared` is the state of the worker's first rank."""
        self._config, self._shared, self.fault = config, shared, config.non_finite
        self.is_exact: bool | None = None
        """Whether the round repeats the last, as far as is known. None if it resumed no checkpoint."""
        self._heard: dict[int, tuple[int, str]] = {}
        self._first_heard = 0.0

    def hear(self, now: float, rank: int, step: int, what: str) -> None:
        self._first_heard = self._first_heard if self._heard else now
        self._heard = self._heard | {rank: (step, what)}

    def clear(self) -> None:
        """The run has got past its last fault."""
        if (fault := self.fault) and not fault.passed and fault is self._config.non_finite:
            if not (self._shared.first_seed == fault.seed if self.is_exact is None else self.is_exact):
                fault = fault.replace(repeated=False, rank=None, node=None)
            self.fault = fault.replace(passed=True)

    def check(
        self, now: float, ranks: list[RankSample], node_of: Callable[[int], str | None]
    ) -> Report | None:
        config, heard = self._config, self._heard
        if len(ranks) == config.world_size and all(each.is_cleared for each in ranks):
            self.clear()
        if not heard:
            return None
        is_known = all(each.rank in heard for each in ranks) and config.workers == 1  # no sample is behind
        if not is_known and now - self._first_heard < _HEARING_SECONDS:
            return None
        step, what = min(heard.values())
        bad = {each.rank: each.non_finite_step for each in ranks if each.non_finite_step}
        if bad and step > suspect_step(config):  # so soon after it that no sample has shown it
            self.clear()
        first = [rank for rank, own in bad.items() if own == min(bad.values()) <= step]
        # One rank of several, or the only one. Under a launcher the others are out of sight.
        rank = first[0] if len(first) == 1 and len(ranks) == config.world_size else None
        fault = NonFinite(step=step, rank=rank, node=None if rank is None else node_of(rank))
        where = f", on {len(first)} ranks at once" if len(first) > 1 else ""
        if rank is not None and config.world_size > 1:
            where = f", first on {who(rank, fault.node)}"
        return self._decide(fault, f"{what} at step {step}{where}")

    def _decide(self, fault: NonFinite, message: str) -> Report:
        config, last = self._config, self.fault
        culprit = None if fault.rank is None else config.worker_of(fault.rank)
        if last and not last.passed:
            again = "again" if last.step == fault.step else f"as at step {last.step} before"
            return report(Reason.NON_FINITE_LOSS, f"{message}, {again} after going back: {_FIX}")
        if last and last.count >= _MOST_TIMES:
            return report(Reason.NON_FINITE_LOSS, f"{message}, after {last.count} such faults: {_FIX}")
        if config.mode == "launcher":
            return report(Reason.NON_FINITE_LOSS, f"{message}: {_FIX}")
        self.fault = fault.replace(count=last.count + 1 if last else 1, seed=self._shared.first_seed)
        return report(Reason.NON_FINITE, message, culprit=culprit)
