"""What slows a run's steps down. Pure functions of the workers' usage in a row of short windows.

A cause must show in most windows. So one long evaluation, compilation or sleep is none, however long it is.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from mnist_api.findings import LEAST_SHARE, Finding, Kind, who
from mnist_supervisor.health.usage import RankUsage, WorkerUsage

Usages = Mapping[int, WorkerUsage]
"""By worker."""
_STRAGGLER_FACTOR = 1.1
_INPUT_SHARE = 0.2
_INPUT_SECONDS = 0.002  # a step's. Handing a batch from one process to another takes nearly as long
_THROTTLED_SHARE = 0.1
_QUEUED_SHARE = 0.2


class Step(NamedTuple):
    """A rank's mean in one window."""

    data: float
    compute: float
    peers: float

    @property
    def own(self) -> float:
        return self.data + self.compute


class Cause(NamedTuple):
    kind: Kind
    worker: int | None = None


class Window:
    """Between two readings, in which every rank has taken a step."""

    def __init__(self, seconds: float, before: Usages, after: Usages) -> None:
        self.seconds, self.steps, self.queued = seconds, dict[int, Step](), dict[int, float]()
        self.throttled, self._counts = dict[int, float](), dict[int, int]()
        for worker, usage in after.items():
            self.throttled[worker] = (usage.throttled - before[worker].throttled) / seconds
            for old, new in zip(before[worker].ranks, usage.ranks, strict=True):
                self._counts[new.rank] = count = new.steps - old.steps
                spent = new.data - old.data, new.compute - old.compute, new.peers - old.peers
                self.steps[new.rank] = Step(*(each / count for each in spent))
                self.queued[new.rank] = (new.queued - old.queued) / seconds
        self.usual = median_low((each.own, each) for each in self.steps.values())[1]
        self.costs = {cause: min(1, share) for cause, share in self._causes(after)}
        """For each cause that shows in it, the share of its time that went to that."""

    def _share(self, rank: int, seconds_a_step: float) -> float:
        return seconds_a_step * self._counts[rank] / self.seconds

    def _causes(self, usages: Usages) -> Iterator[tuple[Cause, float]]:
        rank = median_low((each.data, rank) for rank, each in self.steps.items())[1]
        if (data := self.steps[rank].data) >= max(_INPUT_SECONDS, _INPUT_SHARE * sum(self.steps[rank])):
            yield Cause(Kind.SLOW_INPUT), self._share(rank, data)
        for worker, usage in usages.items():
            slowest = max(usage.ranks, key=lambda each: self.steps[each.rank].own).rank
            if (excess := self._excess(self.steps[slowest])) > 0:
                yield Cause(Kind.STRAGGLER, worker), self._share(slowest, excess)
            if (
                share := min(self.throttled[worker], max(map(self._held_up, usage.ranks)))
            ) >= _THROTTLED_SHARE:
                yield Cause(Kind.CPU_THROTTLED, worker), share

    def _excess(self, step: Step) -> float:
        """What it takes longer than the usual rank, if that one waits for it."""
        excess = step.own - self.usual.own
        is_slow = step.own >= _STRAGGLER_FACTOR * self.usual.own and excess >= LEAST_SHARE * sum(step)
        return excess if is_slow and self.usual.peers - step.peers >= excess / 2 else 0

    def _held_up(self, usage: RankUsage) -> float:
        """A limit costs nothing while it holds back only a loader's workers that are ahead."""
        rank = usage.rank
        return self.queued[rank] + self._share(rank, self.steps[rank].data) if usage.queued else 1


def describe(cause: Cause, windows: Sequence[Window], usages: Usages) -> Finding:
    """`windows` are those in which it shows. The finding has no share yet."""
    usage = usages[min(usages) if cause.worker is None else cause.worker]
    steps = {each.rank: _mean([window.steps[each.rank] for window in windows]) for each in usage.ranks}
    rank = max(usage.ranks, key=lambda each: steps[each.rank].own)
    step, usual, name = steps[rank.rank], _mean([each.usual for each in windows]), who(rank.rank, usage.node)
    if cause.kind == Kind.SLOW_INPUT:
        waits = f"each step of {_ms(sum(usual))} waits {_ms(usual.data)} for its batch"
        message, remedy = f"{waits} ({_input_setup(rank, usage)})", _input_remedy(rank, usage)
        return Finding(kind=cause.kind, message=message, remedy=remedy)
    if cause.kind == Kind.CPU_THROTTLED:
        message = f"{name} is held back by a CPU limit of {_cores(usage.cores)}"
        remedy = "raise or remove spec.resources.limits.cpu, or use fewer threads and loader workers"
    elif step.data - usual.data > step.compute - usual.compute:
        message = f"{name} waits {_ms(step.data)} a step for its data and the others {_ms(usual.data)}"
        message += f", so they wait for it ({_input_setup(rank, usage)})"
        remedy = "check its node's disk and network, and whether its share of the data is slower to read"
    else:
        factor = step.compute / max(usual.compute, 1e-6)
        message = f"{name} computes {factor:.1f} times as long as the others, which wait for it"
        remedy = "check its node for a slow or hot device, and whether this rank has more to do than others"
        queued = [each.queued[rank.rank] - median_low(each.queued.values()) for each in windows]
        if median_low(queued) >= _QUEUED_SHARE:
            remedy = "it often waits for a core: see what else runs on its node, or request more CPU"
    return Finding(kind=cause.kind, rank=rank.rank, node=usage.node, message=message, remedy=remedy)


def _mean(steps: list[Step]) -> Step:
    return Step(*(sum(each) / len(steps) for each in zip(*steps, strict=True)))


def _ms(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"


def _cores(count: float) -> str:
    return f"{count:g} core{'' if count == 1 else 's'}"


def _input_setup(rank: RankUsage, usage: WorkerUsage) -> str:
    loader = f"its loader has num_workers={rank.loader_workers}, and " if rank.loader_workers >= 0 else ""
    return f"{loader}each rank has {_cores(round(usage.cores / len(usage.ranks), 2))}"


def _input_remedy(rank: RankUsage, usage: WorkerUsage) -> str:
    cores = int(usage.cores / len(usage.ranks))
    if rank.loader_workers < 0:
        return "read the data ahead on more cores, or store it so that it is quicker to read and decode"
    if rank.loader_workers < cores:
        return f"raise the loader's num_workers, to about {cores}"
    return "raise num_workers together with the cores, or make a sample quicker to read and transform"
