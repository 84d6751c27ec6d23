"""The Events that a change of status is worth. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from mnist_api.display import finding_name
from mnist_api.reasons import BLOCKING, PLANNED, Reason
from mnist_api.resume import DIFFERS_EVENT
from mnist_api.status import Status
from mnist_operator.policies import blame, rounds
from mnist_operator.status import ends_attempt

# Whatever ends an attempt is announced when it has ended. These are announced when they begin.
_STATES = (*BLOCKING, Reason.QUEUED, Reason.TRAINING, Reason.SUSPENDED)
_NORMAL_REASONS = (*PLANNED, Reason.QUEUED, Reason.TRAINING, Reason.SUSPENDED, Reason.COMPLETED)
_NODE_AVOIDED = "NodeAvoided"


class Event(NamedTuple):
    reason: str | None
    message: str | None
    times: int = 1

    @property
    def type(self) -> str:
        return "Normal" if self.reason in _NORMAL_REASONS else "Warning"


def events(before: Status, status: Status) -> Iterator[Event]:
    for reason, times in rounds.newly_counted(before, status).items():
        yield Event(reason, _of_restarts(before, status, reason, times), times)
    yield from _of_findings(before, status)
    if ends_attempt(before, status) or (status.reason != before.reason and status.reason in _STATES):
        yield Event(status.reason, status.message)
    if (resume := status.resume) and resume.verdict == "Differs" and resume != before.resume:
        yield Event(DIFFERS_EVENT, resume.warning)
    for node in sorted(set(status.avoided_nodes) - set(before.avoided_nodes)):
        why = blame.why_avoided(status, node)
        yield Event(
            _NODE_AVOIDED, f"node {node} {why}, so workers go there only if no other has room: check it"
        )


def _of_restarts(before: Status, status: Status, reason: str, times: int) -> str:
    last = status.last_failure
    is_known = last and last.reason == reason and last != before.last_failure
    what = last.message if last and is_known else "a worker failed: see the workers' logs"
    return f"{what}; restarted in place{f' {times} times' if times > 1 else ''}"


def _of_findings(before: Status, status: Status) -> Iterator[Event]:
    new = set(status.announced_findings) - set(before.announced_findings)
    for each in status.findings:
        if (name := finding_name(each)) in new:
            new.remove(name)
            yield Event(each.kind, f"{each.message}: {each.remedy}" if each.remedy else each.message)
