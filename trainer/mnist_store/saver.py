"""Saves checkpoints off the training path."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from mnist_api.model import Json
from mnist_api.worker import CheckpointState, one_line
from mnist_store.container import Checkpoint
from mnist_store.folder import StorageError
from mnist_store.run import RunStore
from mnist_store.starts import SupersededError

log = logging.getLogger(__name__)


class SaverState(CheckpointState):
    """In a Heartbeat or a Report, only the fields of CheckpointState are written."""

    duration_seconds: float | None = None
    """The time that the last good save took."""
    failures: int = 0
    """Saves that failed in this start."""
    superseded: bool = False
    """A newer start owns the folder, so training on is in vain."""


class BackgroundSaver:
    """A failed save never ends training: it shows in `state` until a later one succeeds."""

    def __init__(self, store: RunStore, keep: int, *, stored: SaverState | None = None) -> None:
        self._store = store
        self._keep = keep
        self._changed = threading.Condition()
        self._waiting: tuple[int, Json, Callable[[], bytes]] | None = None
        self._busy = False
        self.state = SaverState(step=stored.step, time=stored.time) if stored else SaverState()

    @property
    def idle(self) -> bool:
        return not self._busy

    def submit(self, step: int, header: Json, payload: Callable[[], bytes]) -> None:
        """Returns at once. `payload` is called in another thread, or never if a newer one overtakes it.

        Append the history up to `step` first.
        """
        with self._changed:
            self._waiting = (step, header, payload)
            if not self._busy:
                threading.Thread(target=self._work, name="checkpoint", daemon=True).start()
                self._busy = True

    def flush(self, timeout: float | None) -> bool:
        """Whether the last checkpoint submitted was stored within `timeout`."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._busy, timeout) and self.state.error is None

    def _work(self) -> None:
        while True:
            with self._changed:
                job, self._waiting = self._waiting, None
                if job is None:
                    self._busy = False
                    self._changed.notify_all()
                    return
            self._save(*job)

    def _save(self, step: int, header: Json, payload: Callable[[], bytes]) -> None:
        began, now = time.monotonic(), datetime.now(UTC)
        try:
            self._store.save(Checkpoint(step, header, payload(), now))
        except Exception as error:
            message = str(error) if isinstance(error, StorageError) else one_line(repr(error))
            self.state = self.state.replace(
                error=message,
                failures=self.state.failures + 1,
                superseded=self.state.superseded or isinstance(error, SupersededError),
            )
            log.warning("The checkpoint of step %d was not saved: %s", step, message)
            return
        duration = time.monotonic() - began
        self.state = self.state.replace(step=step, time=now, error=None, duration_seconds=duration)
        try:
            self._store.prune(self._keep)
        except Exception as error:
            log.warning("Older checkpoints stay until the next save: %s", error)
