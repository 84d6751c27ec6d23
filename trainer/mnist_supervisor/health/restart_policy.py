"""Does a failure get a new round in the same pods? Worker 0 decides, as the operator may be away."""

from mnist_api.reasons import Reason
from mnist_api.rounds import IN_PLACE, FailedRound, fault_in
from mnist_api.worker import Report, one_line
from mnist_supervisor.config import WorkerConfig

_MESSAGE_LENGTH = 600


def failed_round(config: WorkerConfig, worker: int, ending: Report, *, stepped: bool) -> FailedRound | None:
    """None if it does not. `ending` is that of the `worker` that the failure goes back to."""
    worker_is_gone = ending.reason == Reason.PEER_LOST and ending.culprit is not None
    if not may_restart(config, ending) or worker_is_gone:
        return None
    failed = FailedRound(
        reason=ending.reason,
        message=one_line(ending.message, _MESSAGE_LENGTH),
        worker=worker if ending.culprit is None else ending.culprit,
        is_witness=ending.is_witness,
        step=ending.progress.step if ending.progress else None,
        stepped=stepped,
        time=ending.time,
    )
    last = config.rounds.recent[-1] if config.rounds.recent else None
    return None if last and _is_in_vain(config, last, failed) else failed


def may_restart(config: WorkerConfig, ending: Report) -> bool:
    """Going back for numbers that are not finite does not count as a restart."""
    if ending.reason == Reason.NON_FINITE:
        return config.mode == "local" or config.spec.recovery.in_place
    return config.restarts_left > 0 and ending.reason in IN_PLACE


def _is_in_vain(config: WorkerConfig, last: FailedRound, failed: FailedRound) -> bool:
    if failed.reason == Reason.NON_FINITE:
        return False
    at_same_place = (last.reason, last.step) == (failed.reason, failed.step)
    repeats = at_same_place and fault_in(last.message) == fault_in(failed.message)
    if config.mode == "pod":  # new pods may help, and the operator knows when to give up
        return repeats or not (last.stepped or failed.stepped)
    return repeats and failed.reason == Reason.EXCEPTION
