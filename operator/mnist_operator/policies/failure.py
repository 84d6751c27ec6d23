"""Why did this attempt break? Tells the first failure from those that it caused."""

import signal
from collections import Counter
from dataclasses import replace
from datetime import datetime

from mnist_api.reasons import CHARGED, PERMANENT, Reason
from mnist_api.worker import Report, one_line
from mnist_operator.observed import Exit, Job, WorkerPod
from mnist_operator.policies.cause import Cause
from mnist_operator.policies.queue import TAKEN_BACK

# The most telling first. When a worker dies or is taken away, its peers stall, lose it or are interrupted.
_PERMANENT, _TAKEN_AWAY, _OWN_FAULT, _DELETED, _STALLED, _INTERRUPTED, _PEER_LOST = range(7)
_RANK_OF_REPORT = {
    **dict.fromkeys(PERMANENT, _PERMANENT),
    **dict.fromkeys(CHARGED, _OWN_FAULT),
    Reason.NON_FINITE: _OWN_FAULT,
    Reason.STALLED: _STALLED,
    Reason.INTERRUPTED: _INTERRUPTED,
    Reason.PEER_LOST: _PEER_LOST,
}
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "was evicted, as by a drain",
    "PreemptionByScheduler": "was preempted by a pod of higher priority",
    "TerminationByKubelet": "was ended by its node, which is short of resources or shutting down",
}
_QUOTA_TAKEN_BACK = _TAKEN_AWAY, TAKEN_BACK
_NODE_LOSSES = ("DeletionByTaintManager", "DeletionByPodGC")


def first_failure(job: Job, workers: list[WorkerPod], *, all_ran: bool, now: datetime) -> Cause | None:
    """None while the attempt is whole. `all_ran` says that every worker was once seen running."""
    findings = []
    for worker in workers:
        if finding := _of_worker(worker, job, now):
            rank, cause = finding
            when = worker.report.time if worker.report else worker.exit.time if worker.exit else now
            findings.append((rank, when, cause))
    if finding := _of_job(job, workers, all_ran=all_ran):
        findings.append((finding[0], now, finding[1]))
    # Witnesses of a stall may disagree, since one that is cut off blames the others.
    votes = Counter(cause.worker for rank, _, cause in findings if rank == _STALLED)
    findings.sort(key=lambda each: (each[0], -votes[each[2].worker] if each[0] == _STALLED else 0, each[1]))
    return with_node(findings[0][2], workers) if findings else None


def with_node(cause: Cause, workers: list[WorkerPod]) -> Cause:
    node = next((worker.node for worker in workers if worker.index == cause.worker), None)
    if node is None or f"node {node}" in cause.message or cause.reason in PERMANENT:
        return replace(cause, node=node)
    return replace(cause, node=node, message=f"on node {node}, {cause.message}")


def _of_worker(worker: WorkerPod, job: Job, now: datetime) -> tuple[int, Cause] | None:
    index, who = worker.index, f"worker {worker.index}"
    node_lost = Cause(Reason.NODE_LOST, f"{who} was lost with its node {worker.node}", index)
    if worker.rebooted or (worker.disruption and worker.disruption.reason in _NODE_LOSSES):
        return _TAKEN_AWAY, node_lost
    if worker.lost(now):  # or, if it never ran, it may only be slow to give up a long pull
        return _TAKEN_AWAY if worker.started_at or worker.lost_with_node else _DELETED, node_lost
    if worker.disruption:
        what = _DISRUPTIONS.get(worker.disruption.reason, f"was disrupted ({worker.disruption.reason})")
        return _TAKEN_AWAY, Cause(Reason.EVICTED, f"{who} {what}", index)
    end = worker.end_reason
    if end and end.reason == "Evicted" and "rejected" not in end.message:
        # With no DisruptionTarget it has exceeded a limit of its own, and would do so again.
        return _OWN_FAULT, Cause(Reason.KILLED, f"{who} was ended by its node: {end.message}", index)
    finding = _of_exit(worker) or _of_kubelet(worker, node_lost)
    if worker.deleted_by and not (finding and finding[0] < _DELETED):
        if job.queued:
            return _QUOTA_TAKEN_BACK
        if worker.halted_at is None:
            return _DELETED, Cause(Reason.INTERRUPTED, f"the pod of {who} was deleted", index)
    return finding


def _of_exit(worker: WorkerPod) -> tuple[int, Cause] | None:
    if (end := worker.exit) is None:
        return None
    index, who, report = worker.index, f"worker {worker.index}", end.report
    step = report.progress.step if report and report.progress else None
    if report and report.reason == Reason.COMPLETED and (index != 0 or report.result):
        return None
    if end.out_of_memory or (report and report.reason == Reason.OUT_OF_MEMORY):
        limit = f"limit {worker.memory_limit}" if worker.memory_limit else "no limit, so the node's"
        message = f"{who} ran out of memory ({limit}): raise spec.resources.limits.memory"
        return _OWN_FAULT, Cause(Reason.OUT_OF_MEMORY, message, index, step)
    if report and report.reason != Reason.COMPLETED:
        return _of_report(worker, report, step)
    asked_to_stop = worker.deleted_by or (worker.halted_at and worker.halted_at < end.time)
    return None if asked_to_stop else _of_exit_code(worker, end)


def _of_report(worker: WorkerPod, report: Report, step: int | None) -> tuple[int, Cause] | None:
    reason = Reason(report.reason) if report.reason in _RANK_OF_REPORT else Reason.EXCEPTION
    if reason == Reason.INTERRUPTED and (worker.halted_at or worker.deleted_by):
        return None
    culprit = worker.index if report.culprit is None else report.culprit
    message = one_line(report.message, 700)
    if reason == Reason.NON_FINITE and report.non_finite and report.non_finite.rank is None:
        return _OWN_FAULT, Cause(reason, message, step=step)  # worker 0 tells of it, and no rank had it first
    message = message if "worker" in message.lower() else f"worker {worker.index}: {message}"
    return _RANK_OF_REPORT[reason], Cause(reason, message, culprit, step, is_witness=report.is_witness)


def _of_exit_code(worker: WorkerPod, end: Exit) -> tuple[int, Cause] | None:
    index, who = worker.index, f"worker {worker.index}"
    if end.code == 0:
        if index != 0:
            return None
        message = f"{who} exited without a result: its image and command must run mnist-train"
        return _PERMANENT, Cause(Reason.INVALID_CONFIG, message, index)
    if end.code - 128 in set(signal.Signals):
        name = signal.Signals(end.code - 128).name
        message = f"{who} was killed by {name}: see `kubectl describe pod {worker.name}`"
        return _OWN_FAULT, Cause(Reason.KILLED, message, index)
    detail = f" ({end.text})" if end.text else ""
    message = f"{who} exited with code {end.code}{detail}: see `kubectl logs {worker.name}`"
    return _OWN_FAULT, Cause(Reason.EXCEPTION, message, index)


def _of_kubelet(worker: WorkerPod, node_lost: Cause) -> tuple[int, Cause] | None:
    """For a pod that ended although its trainer has no exit code."""
    if not worker.ended or worker.exit or worker.halted_at or worker.deleted_by:
        return None
    index, end = worker.index, worker.end_reason
    if end is None:  # the node came back without the container
        return _TAKEN_AWAY, node_lost
    if end.reason in ("InitError", "DeadlineExceeded"):
        message = f"worker {index} failed ({end.message}): see `kubectl describe pod {worker.name}`"
        return _OWN_FAULT, Cause(Reason.EXCEPTION, message, index)
    message = f"node {worker.node} refused worker {index} ({end.reason}: {end.message})"
    return _TAKEN_AWAY, Cause(Reason.NODE_REFUSED, message, index)


def _of_job(job: Job, workers: list[WorkerPod], *, all_ran: bool) -> tuple[int, Cause] | None:
    """What the Job remembers of pods that are gone."""
    if job.failure and job.failure.reason.startswith("PodFailurePolicy"):
        if not any(worker.disruption for worker in workers):
            return _TAKEN_AWAY, Cause(Reason.EVICTED, "a worker was evicted or preempted")
        return None
    expected = set(range(job.size)) if all_ran else job.failed_indexes
    if gone := sorted(expected - {worker.index for worker in workers}):
        if job.queued:
            return _QUOTA_TAKEN_BACK
        # A pod that never ran may be one that we removed after another had failed.
        rank = _DELETED if all_ran else _INTERRUPTED
        return rank, Cause(Reason.INTERRUPTED, f"the pod of worker {gone[0]} was deleted", gone[0])
    return None
