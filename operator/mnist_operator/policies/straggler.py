"""Does the run leave a node on which a rank stays slow?

It gives up its pods only once spares that may not go to that node show that there is room elsewhere.
No rank and no node is the cause of two moves, and each move doubles the time that the next must wait.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from mnist_api.findings import Finding, Kind
from mnist_api.reasons import Reason
from mnist_api.status import Status
from mnist_operator.actions import CreateSpares
from mnist_operator.observed import Job, Observed, WorkerPod
from mnist_operator.policies import blame, restart, size
from mnist_operator.policies.cause import Cause
from mnist_operator.training import Training

_PATIENCE = timedelta(minutes=2)
# What a move must win, in times its cost. The time left wavers, and the spares must not come and go with it.
_GAIN_TO_ASK, _GAIN_TO_MOVE = 3, 2


class Move(NamedTuple):
    straggler: Finding
    node: str
    spares: CreateSpares
    """One for each worker on the node."""

    @property
    def cause(self) -> Cause:
        cost = f"rank {self.straggler.rank} stayed slow and cost {self.straggler.share:.0%} of the run's time"
        return Cause(Reason.MOVED, f"leaving node {self.node}, on which {cost}")


def wanted_move(training: Training, status: Status, observed: Observed, now: datetime) -> Move | None:
    """The move that would pay if there were room."""
    job, straggler = observed.job(status.attempt), _lasting(status, now)
    if not (job and straggler and straggler.node and _may_move(training, status, job)):
        return None
    node, workers = straggler.node, observed.workers_of(job.attempt)
    there = sum(each.node == node for each in workers)
    if not 0 < there < len(workers) or node in status.avoided_nodes or _slow_before(status, straggler):
        return None
    spares = CreateSpares(job.attempt, there, tuple(sorted([node, *status.avoided_nodes])))
    least_gain = _GAIN_TO_MOVE if size.spare_job_for(spares, observed) else _GAIN_TO_ASK
    pays = straggler.share * _seconds_left(training, status, now) > least_gain * _cost(
        status, workers, observed
    )
    return Move(straggler, node, spares) if pays else None


def is_due(move: Move, observed: Observed) -> bool:
    """The spares run, and the finding is not one that the status has only kept."""
    if observed.heartbeat is None or observed.heartbeat.findings is None:
        return False
    job = size.spare_job_for(move.spares, observed)
    placed = size.placed_spares(move.spares.attempt, observed)
    # The pods of a Job that was for another node may outlast it.
    running = [each for each in placed if job and each.started_at and each.created >= job.created]
    return sum(each.node not in move.spares.away_from for each in running) >= move.spares.count


def with_blame(status: Status, move: Move) -> Status:
    return blame.for_slowness(status, move.node, move.straggler.rank)


def clear_nodes(status: Status, now: datetime) -> Status:
    """A rank that stays slow on a second node is slow by itself, and its first node is avoided no longer."""
    straggler = _lasting(status, now)
    nodes = _slow_before(status, straggler) if straggler else []
    if straggler and straggler.node and len(nodes) == 1 and straggler.node not in nodes:
        return blame.for_slowness(status, straggler.node, straggler.rank)
    return status


def _lasting(status: Status, now: datetime) -> Finding | None:
    """The most costly straggler that has held for long enough."""
    if status.phase != "Running" or status.active_since is None:
        return None
    patience = _PATIENCE * 2 ** min(status.restarts_by_cause.get(Reason.MOVED, 0), 16)
    for each in status.findings:
        # A node's clock may be behind.
        if (
            each.kind == Kind.STRAGGLER
            and each.since
            and now - max(each.since, status.active_since) >= patience
        ):
            return each
    return None


def _slow_before(status: Status, straggler: Finding) -> list[str]:
    """The nodes that were blamed for its rank."""
    return [each.node for each in status.node_faults if each.fault == blame.slowness(straggler.rank)]


def _may_move(training: Training, status: Status, job: Job) -> bool:
    """A queue would put the run at its back, and a run that lacks workers needs all room to grow."""
    saves = (
        status.checkpoint is not None and status.checkpoint.step is not None and not status.checkpoint.error
    )
    is_whole = job.size >= training.spec.workers
    return saves and training.location is not None and is_whole and not (job.in_queue or training.queue)


def _seconds_left(training: Training, status: Status, now: datetime) -> float:
    """0 if the run does not know."""
    left = (status.progress.eta_seconds if status.progress else None) or 0
    deadline = restart.deadline(training, status)
    return min(left, (deadline - now).total_seconds()) if deadline else left


def _cost(status: Status, workers: list[WorkerPod], observed: Observed) -> float:
    """The seconds to stop and to start again.

    The run's first start may have waited for nodes, and this attempt's first step may have come only after
    a restart in place. So the shorter of the two counts.
    """
    placed_at = max(each.placed_at or each.created for each in workers)
    stepped_at = observed.heartbeat.first_step_time if observed.heartbeat else None
    starts = (status.start_time, status.first_step_time), (placed_at, stepped_at)
    seconds = [(end - begin).total_seconds() for begin, end in starts if begin and end and end > begin]
    return workers[0].grace.total_seconds() + min(seconds, default=0)
