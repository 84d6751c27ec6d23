"""Keeps the run's time account during one round, from the steps of rank 0."""

import threading
from datetime import UTC, datetime

from mnist_api.goodput import TimeAccount
from mnist_runtime.state import SharedRankState


class GoodputMeter:
    def __init__(self, account: TimeAccount | None, shared: SharedRankState) -> None:
        self.account, self._shared = account, shared
        self._lock = threading.RLock()
        self._stepped = self._finished = False
        self._saving = 0.0

    def look(self) -> None:
        shared = self._shared
        with self._lock:
            if (first := shared.figure("first_step_time")) is None or self._finished:
                return
            if not self._stepped:
                when, self._stepped = datetime.fromtimestamp(first, UTC), True
                if self.account:
                    self.account = self.account.resumed(shared.first_step, when)
                else:
                    self.account = TimeAccount(step=shared.first_step, until=when)
            self._work_until(datetime.fromtimestamp(shared.last_step_time, UTC))

    def finish(self) -> TimeAccount | None:
        """What came after the last step, such as the last evaluation, was work too."""
        with self._lock:
            self.look()
            now, self._finished = datetime.now(UTC), True
            if self._stepped:
                self._work_until(now)
            elif self.account:
                self.account = self.account.waited(now).replace(cause=None)
            return self.account

    def _work_until(self, time: datetime) -> None:
        assert self.account
        saving = min(self._shared.save_seconds - self._saving, self.account.seconds_to(time))
        self._saving += saving
        self.account = self.account.worked(self._shared.step, time, saving=saving)
