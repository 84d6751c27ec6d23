"""A rank's part in `mnist-train verify`: short epochs, a note of every step, and kills after saves."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from mnist_runtime.channel import TRIAL_VARIABLE
from mnist_runtime.loops.peers import Peers
from mnist_runtime.session import Session


class Trial:
    def __init__(self, plan: dict[str, Any], session: Session, rank: int) -> None:
        self.batches: int = plan["batches"]
        """Of each epoch, at most."""
        self._steps, self._session, self._rank = plan["steps"], session, rank
        self._start = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        self._save_at: int | None = next(iter(plan["saves"][self._start :]), None)
        self._saved: int | None = None
        self._trace = (Path(plan["folder"]) / f"{rank}.jsonl").open("a", buffering=1)
        self._write(began=True)

    @classmethod
    def if_asked(cls, session: Session, rank: int) -> "Trial | None":
        plan = os.environ.get(TRIAL_VARIABLE)
        return cls(json.loads(plan), session, rank) if plan else None

    def note(self, _: str, *, step: int, note: dict[str, Any], **__: Any) -> None:
        self._write(step=step, note=note)

    def _write(self, **fields: Any) -> None:
        self._trace.write(json.dumps({"start": self._start, **fields}) + "\n")

    def wants_save(self, step: int) -> bool:
        return self._saved is None and self._save_at is not None and step >= self._save_at

    def see_save(self, step: int) -> None:
        self._saved = step

    def kill_if_due(self, step: int, peers: Peers) -> None:
        """At the first chance to save after a further step. After an epoch's last, that is its end."""
        if self._saved is not None and step > self._saved:
            self._write(killed=step)
            self._await_saves(peers)
            if self._rank == peers.world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(3600)

    def end_epoch(self, step: int) -> None:
        self._write(epoch_end=step)

    def begin_epoch(self, step: int, peers: Peers) -> None:
        """Ends the script once it has taken enough steps, and leaves out all that it would do at its end."""
        if step >= self._steps:
            self._await_saves(peers)
            sys.stdout.flush()
            os._exit(0)

    def _await_saves(self, peers: Peers) -> None:
        shared = self._session.shared
        while shared.saves_ended < shared.saves_begun:
            time.sleep(0.01)
        peers.gather(None)
