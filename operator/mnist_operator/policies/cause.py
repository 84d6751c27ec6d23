"""The answer that every policy gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from mnist_api.reasons import Reason
from mnist_api.status import Status

_MOST_LISTED = 8


@dataclass(frozen=True)
class Cause:
    reason: Reason
    message: str
    worker: int | None = None
    step: int | None = None
    node: str | None = None
    is_witness: bool = False
    """The worker only saw it."""


def listed(noun: str, names: Sequence[object]) -> str:
    """As in `worker 1` and `workers 1, 2`."""
    shown = ", ".join(map(str, names[:_MOST_LISTED])) + (" and more" if len(names) > _MOST_LISTED else "")
    return f"{noun}{'s' if len(names) > 1 else ''} {shown}"


def lacks_quota(state: Cause | Status) -> bool:
    return state.reason == Reason.PODS_REFUSED and "exceeded quota" in (state.message or "")
