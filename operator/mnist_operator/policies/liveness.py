"""Which workers have fallen silent, and which are lost with their node?

Neither sign is enough alone. A silence may be a cut that heals, and a node that is not ready, or has missed
the renewal of its Lease, may only have lost the control plane while its workers train on. A worker is lost
when both hold.
"""

from dataclasses import replace
from datetime import datetime, timedelta

from mnist_api.reasons import Reason
from mnist_api.status import Status
from mnist_operator.observed import Observed, WorkerPod
from mnist_operator.policies.cause import Cause, listed

# A live kubelet acknowledges a pod within a second or two.
_UNACKNOWLEDGED = timedelta(seconds=8)
_UNACKNOWLEDGED_FOR_GOOD = timedelta(seconds=60)
_STOPPING = timedelta(seconds=5)  # for a worker whose peer is lost, and so has nothing to save
_MOST_ASKED = 3
_OUTLOOK = "the run restarts if the node does not report to Kubernetes either"


def on_down_node(worker: WorkerPod, observed: Observed, now: datetime) -> bool:
    if worker.node is None or worker.done or observed.api_was_away:
        return False
    if observed.nodes is None:  # what the pod alone shows
        return worker.marked_down or worker.unacknowledged_for(_UNACKNOWLEDGED_FOR_GOOD, now)
    return observed.is_down(worker.node)


def in_doubt(status: Status, observed: Observed, now: datetime) -> list[WorkerPod]:
    """The workers that are lost if their node has missed a renewal, although Kubernetes calls it ready."""
    if status.reason not in (Reason.WORKER_SILENT, Reason.NODE_LOST):
        return []
    silent, last = silent_workers(observed, observed.workers_of(status.attempt)), status.last_failure
    # The scheduler was asked to avoid that node, so it would only choose it again.
    only_choice = last.node if last and last.reason == Reason.NODE_LOST else None

    def is_in_doubt(worker: WorkerPod) -> bool:
        if worker.deleted_by or (worker.halted_at and now >= worker.halted_at + _STOPPING):
            return True
        if worker.attempt != status.attempt:
            return False
        if worker.started_at:
            return worker.index in silent
        return worker.node != only_choice and worker.unacknowledged_for(_UNACKNOWLEDGED, now)

    placed = (each for each in observed.workers if each.node and not each.done)
    return [each for each in placed if is_in_doubt(each) and not observed.is_down(each.node or "")]


def mark_lost(observed: Observed, status: Status, now: datetime) -> Observed:
    """Only a started worker of the current attempt can show that it still trains."""
    attempt = status.attempt
    silent = silent_workers(observed, observed.workers_of(attempt))
    overdue = {each.uid for each in in_doubt(status, observed, now) if each.node in observed.overdue}

    def is_lost(worker: WorkerPod) -> bool:
        if worker.uid in overdue:
            return True
        if not on_down_node(worker, observed, now):
            return False
        if worker.attempt != attempt or not worker.started_at or observed.answers is None:
            return True
        # Without worker 0 nobody speaks for it.
        return worker.index in silent or (0 in silent and not observed.answers.get(worker.index))

    workers = (
        replace(worker, lost_with_node=True) if is_lost(worker) else worker for worker in observed.workers
    )
    return replace(observed, workers=tuple(workers))


def whom_to_ask(
    workers: list[WorkerPod], observed: Observed, now: datetime
) -> tuple[tuple[WorkerPod, ...], tuple[WorkerPod, ...]]:
    """Beside worker 0: those in doubt, and those who can speak for it when it does not answer."""
    others = [each for each in workers if each.index and each.started_at and each.address and not each.done]
    one_a_node = list({each.node: each for each in others}.values())
    doubtful = [each for each in one_a_node if on_down_node(each, observed, now)]
    witnesses = [each for each in one_a_node if not on_down_node(each, observed, now)]
    return tuple(doubtful[:_MOST_ASKED]), tuple(witnesses[:_MOST_ASKED])


def silent_workers(observed: Observed, workers: list[WorkerPod]) -> set[int]:
    """By the word of worker 0, else of those who hear it, else by who answers the operator."""
    answers = observed.answers or {}
    unanswered = {index for index, answer in answers.items() if answer is None}
    if observed.heartbeat:
        account = observed.heartbeat.silent_workers
        return unanswered if account is None else set(account)
    if not observed.unreachable:
        return set()
    for answer in answers.values():
        if answer and answer.silent_workers is not None and 0 not in answer.silent_workers:
            return set(answer.silent_workers)
    node = next((worker.node for worker in workers if worker.index == 0), None)
    node_answers = any(worker.node == node and answers.get(worker.index) for worker in workers)
    return {0, *unanswered, *(worker.index for worker in workers if worker.node == node and not node_answers)}


def silence(status: Status, observed: Observed, workers: list[WorkerPod]) -> Cause | None:
    """What to say of the silent workers of an attempt that trains."""
    # Perhaps to another replica: a speed is in the status only while it is live.
    speed = status.progress and (status.progress.samples_per_second or status.progress.steps_per_second)
    answered = status.reason == Reason.WORKER_SILENT or speed
    if not (answered or observed.ever_answered):  # a network that keeps the operator out is no silence
        return None
    indexes = silent_workers(observed, workers)
    if not (silent := [worker for worker in workers if worker.index in indexes and not worker.done]):
        return None
    who = listed("worker", [worker.index for worker in silent])
    where = listed("node", sorted({worker.node or "" for worker in silent}))
    message = (
        f"{who} on {where} {'has' if len(silent) == 1 else 'have'} stopped answering: {_OUTLOOK}, "
        "or after recovery.stallTimeoutSeconds"
    )
    return Cause(Reason.WORKER_SILENT, message, silent[0].index)


def not_taken_up(workers: list[WorkerPod], now: datetime) -> Cause | None:
    """A pod that was placed on a node which had just died."""
    for worker in workers:
        if worker.unacknowledged_for(_UNACKNOWLEDGED, now):
            message = f"worker {worker.index} was placed on node {worker.node}, which does not answer"
            return Cause(Reason.WORKER_SILENT, f"{message}: {_OUTLOOK}", worker.index)
    return None
