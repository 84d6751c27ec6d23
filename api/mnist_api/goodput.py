"""Where a run's time went. Worker 0 keeps the account, and the status carries it from attempt to attempt."""

from datetime import datetime
from typing import Self

from pydantic import AwareDatetime, Field

from mnist_api.model import Record
from mnist_api.reasons import Reason

SAVING = "Saving"
"""The one cause of lost time that is no Reason."""


class TimeAccount(Record):
    kept_seconds: float = Field(default=0, ge=0)
    """Time in steps that were not done again, and in the work between them, such as evaluation."""
    lost_seconds: dict[str, float] = Field(default={}, max_length=64)
    """The rest, by the reason of each restart. Saving is the time that training waits for saves."""
    steps: int = 0
    """The steps in keptSeconds."""
    step: int
    """The step at `until`."""
    until: AwareDatetime
    """The time up to which all is counted."""
    cause: str | None = Field(default=None, max_length=64)
    """What the run has been waiting for since, if it is not training."""

    @property
    def total_seconds(self) -> float:
        return self.kept_seconds + sum(self.lost_seconds.values())

    @property
    def goodput(self) -> float | None:
        total = self.total_seconds
        return round(self.kept_seconds / total, 4) if total >= max(self.kept_seconds, 1e-3) else None

    def worked(self, step: int, until: datetime, *, saving: float = 0) -> Self:
        """`saving` is the part of that time which went into saves."""
        return self._with_loss(SAVING, saving).replace(
            kept_seconds=round(self.kept_seconds + max(0, self.seconds_to(until) - saving), 3),
            steps=max(0, self.steps + step - self.step),
            step=step,
            until=max(until, self.until),
        )

    def interrupted(self, cause: str, now: datetime) -> Self:
        """The time since the last step goes to `cause`, unless an earlier one has a claim on it."""
        return (self.waited(now) if self.cause not in (None, cause) else self).replace(cause=cause)

    def waited(self, now: datetime) -> Self:
        return self._with_loss(self.cause, self.seconds_to(now)).replace(until=max(now, self.until))

    def resumed(self, step: int, when: datetime) -> Self:
        """At the end of a start's first step. Steps that are done again lose the mean time of a step each.

        If the run is further than the account knows, as after a lost worker 0, they gain it.
        """
        gap, again = self.seconds_to(when), min(self.step - step, self.steps)
        seconds = max(again * self.kept_seconds / self.steps if self.steps > 0 else 0, -gap)
        return self._with_loss(self.cause or Reason.INTERRUPTED.value, gap + seconds).replace(
            kept_seconds=round(max(0, self.kept_seconds - seconds), 3),
            steps=self.steps - again,
            step=step,
            until=when,
            cause=None,
        )

    def seconds_to(self, time: datetime) -> float:
        return max(0, (time - self.until).total_seconds())

    def _with_loss(self, cause: str | None, seconds: float) -> Self:
        if cause is None or cause == Reason.SUSPENDED or seconds <= 0:
            return self
        total = round(self.lost_seconds.get(cause, 0) + seconds, 3)
        return self.replace(lost_seconds=self.lost_seconds | {cause: total})
