"""Which of the things that worker 0 has measured does the status show, and on which nodes?

The worker runs the user's code. So only its pod tells a rank's node, and only ranks and kinds that exist
are kept, which bounds the labels of the metrics too.
"""

from collections.abc import Iterable, Mapping

from mnist_api.findings import MOST_FINDINGS, MOST_RANKS, Finding, Kind, NonFinite, RankTime, newer_non_finite
from mnist_api.reasons import Reason
from mnist_api.result import Result
from mnist_api.status import Status
from mnist_api.worker import WorkerNews
from mnist_operator.observed import WorkerPod
from mnist_operator.policies import blame
from mnist_operator.training import Training

_KINDS = frozenset(Kind)
_Nodes = Mapping[int | None, str | None]
"""By rank."""


def take_in(training: Training, status: Status, news: WorkerNews | None, workers: list[WorkerPod]) -> Status:
    """Takes over what `news` mentions. `workers` are those of the attempt that it comes from."""
    if news is None:
        return status
    nodes = _nodes_of_ranks(training, status, workers)
    if news.findings is not None:
        status = status.replace(findings=_placed(news.findings, nodes))
    if news.rank_times is not None:
        status = status.replace(rank_times=_placed_times(news.rank_times, nodes))
    return _with_non_finite(status, news.non_finite, nodes)


def of_result(training: Training, status: Status, result: Result, workers: list[WorkerPod]) -> list[Finding]:
    fault = status.non_finite  # its rank may have moved since
    return [
        each.replace(node=fault.node if fault else None) if each.kind == Kind.NON_FINITE else each
        for each in _placed(result.findings or (), _nodes_of_ranks(training, status, workers))
    ]


def without_measurements(status: Status) -> Status:
    """For a new attempt, whose workers may be elsewhere. What follows from the run's past is derived anew."""
    return status.replace(findings=[], rank_times=[])


def _nodes_of_ranks(training: Training, status: Status, workers: list[WorkerPod]) -> _Nodes:
    """Where a rank's pod is gone, the status may remember its node."""
    processes, of_worker = training.spec.processes, {each.index: each.node for each in workers}
    told: list[Finding | RankTime] = [*status.rank_times]
    told += [each for each in status.findings if each.kind != Kind.NON_FINITE]  # that one may be older
    known = {each.rank: each.node for each in told}
    size = max(training.spec.workers, max(of_worker, default=0) + 1)
    return {rank: of_worker.get(rank // processes) or known.get(rank) for rank in range(size * processes)}


def _placed(findings: Iterable[Finding], nodes: _Nodes) -> list[Finding]:
    """The most costly, and one of each kind for each rank."""
    kept: dict[tuple[str, int | None], Finding] = {}
    for each in sorted(findings, key=lambda each: -each.share):
        rank = each.rank if each.rank in nodes else None
        if each.kind in _KINDS:
            kept.setdefault((each.kind, rank), each.replace(rank=rank, node=nodes.get(rank)))
    return list(kept.values())[:MOST_FINDINGS]


def _placed_times(times: Iterable[RankTime], nodes: _Nodes) -> list[RankTime]:
    by_rank = {each.rank: each.replace(node=nodes[each.rank]) for each in times if each.rank in nodes}
    return list(by_rank.values())[:MOST_RANKS]


def _with_non_finite(status: Status, heard: NonFinite | None, nodes: _Nodes) -> Status:
    """A fault that did not come again was the machine's, so its node is blamed as it passes."""
    known = status.non_finite
    if heard is None or newer_non_finite(known, heard) is known:
        return status
    if known and known.count == heard.count and heard.repeated:  # by now its rank may be on another node
        fault = known.replace(passed=True)
    else:
        rank = heard.rank if heard.rank in nodes else None
        fault = heard.replace(rank=rank, node=nodes.get(rank))
    status = status.replace(non_finite=fault)
    return (
        blame.against(status, fault.node, Reason.NON_FINITE.value) if fault.passed and fault.node else status
    )
