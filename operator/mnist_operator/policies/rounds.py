"""Counts the restarts that the workers made by themselves, each once, however late it hears of them."""

from collections import Counter
from datetime import datetime

from mnist_api.reasons import UNCHARGED, Reason
from mnist_api.rounds import IN_PLACE, FailedRound
from mnist_api.status import CountedRounds, Status
from mnist_api.worker import Heartbeat, one_line
from mnist_operator.observed import WorkerPod
from mnist_operator.policies import failure, restart
from mnist_operator.policies.cause import Cause
from mnist_operator.training import Training

_MOST_UNCHARGED = 10_000  # in one attempt, as maxRestarts does not bound what a pod says of these


def count(
    training: Training, status: Status, workers: list[WorkerPod], heartbeat: Heartbeat | None, now: datetime
) -> tuple[Status, Cause | None]:
    """Of one attempt's workers. With it the failure that was one too many, if maxRestarts was lowered."""
    news = [heartbeat, *(worker.report for worker in workers)]
    told = [each.rounds for each in news if each and each.rounds]
    heard = max(told, key=lambda each: each.count, default=None)
    if heard is None or not workers:
        return status, None
    counted = counted_in(status, workers[0].attempt)
    unheard = Counter({each.value: heard.by_cause.get(each, 0) for each in IN_PLACE}) - counted
    if not unheard:
        return status, None
    left, charged = max(0, training.spec.recovery.max_restarts - status.restarts), Counter[str]()
    uncharged, refused = Counter[str](), []
    for reason, times in unheard.items():
        if reason in UNCHARGED:
            uncharged[reason] = min(times, _MOST_UNCHARGED - counted[reason])
        else:
            charged[reason] = min(times, left - charged.total())
            refused += [reason] if charged[reason] < times else []
    if not (new := charged + uncharged) and not refused:
        return status, None
    status = status.replace(
        restarts=status.restarts + charged.total(),
        restarts_in_place=status.restarts_in_place + charged.total(),
        uncharged_restarts_in_place=status.uncharged_restarts_in_place + uncharged.total(),
        restarts_by_cause=dict(Counter(status.restarts_by_cause) + new),
        counted_rounds=CountedRounds(attempt=workers[0].attempt, by_cause=dict(counted + new)),
    )
    recent = [each for each in heard.recent[-unheard.total() :] if each.reason in IN_PLACE]
    causes = [failure.with_node(_cause_of(each), workers) for each in recent]
    too_many = None
    if refused:
        places = [place for place, each in enumerate(causes) if each.reason not in UNCHARGED]
        too_many = causes.pop(places[-1]) if places else Cause(Reason(refused[0]), "a worker failed")
    for cause in causes if workers[0].attempt == status.attempt else ():
        status = status.replace(restarts_in_a_row=restart.restarts_in_a_row(status, now))
        status = restart.with_failure(status, cause, now)
    return status, too_many


def counted_in(status: Status, attempt: int) -> Counter[str]:
    counted = status.counted_rounds
    return Counter(counted.by_cause if counted and counted.attempt == attempt else {})


def newly_counted(before: Status, after: Status) -> Counter[str]:
    if after.counted_rounds is None:
        return Counter()
    return Counter(after.counted_rounds.by_cause) - counted_in(before, after.counted_rounds.attempt)


def _cause_of(failed: FailedRound) -> Cause:
    message = one_line(failed.message, 700)
    return Cause(Reason(failed.reason), message, failed.worker, failed.step, is_witness=failed.is_witness)
