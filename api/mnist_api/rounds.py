"""Restarts in place, as the workers tell of them. Each begins a new round in the same pods."""

import re
from typing import Self

from pydantic import AwareDatetime, Field

from mnist_api.model import Record
from mnist_api.reasons import Reason

IN_PLACE = (Reason.EXCEPTION, Reason.KILLED, Reason.STALLED, Reason.PEER_LOST, Reason.NON_FINITE)
"""What new processes can mend. A container that has run out of memory stays marked with it."""
_RECENT = 3
# Not the rank, as any may be the first to raise, and not the text, which may hold a time or an address.
_FAULT = re.compile(r"raised ([\w.]+)(?:.* at (\S+:\d+))?|exited with code (\d+)|killed by (SIG\w+)")


class FailedRound(Record):
    reason: str
    message: str
    worker: int
    is_witness: bool = False
    """The worker only saw the failure, and nobody knows whose it is."""
    step: int | None = None
    stepped: bool = False
    """Whether the round had finished a step."""
    time: AwareDatetime


class Rounds(Record):
    """Of one attempt. A restart counts once all workers have met again."""

    by_cause: dict[str, int] = Field(default={})
    recent: list[FailedRound] = Field(default=[])
    """The last few, oldest first."""

    @property
    def count(self) -> int:
        return sum(self.by_cause.values())

    def after(self, failed: FailedRound) -> Self:
        by_cause = self.by_cause | {failed.reason: self.by_cause.get(failed.reason, 0) + 1}
        return self.replace(by_cause=by_cause, recent=[*self.recent, failed][-_RECENT:])


def fault_in(message: str) -> str | None:
    """What stays the same when a crash comes again, such as `ValueError data.py:31`."""
    found = _FAULT.search(message)
    return " ".join(filter(None, found.groups()))[:200] if found else None
