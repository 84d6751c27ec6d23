"""When a script's ranks save or stop, and how a checkpoint passes between them and their supervisors."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mnist_runtime.errors import refused
from mnist_runtime.link import Json
from mnist_runtime.loops.peers import Peers
from mnist_runtime.loops.staging import Stager
from mnist_runtime.loops.trial import Trial
from mnist_runtime.notes import SHARE_OF_GRACE, Notes
from mnist_runtime.saving.files import StateWriter
from mnist_runtime.session import Session
from mnist_runtime.sync import StepSync
from mnist_runtime.timing import BOOKED

FORMAT = 2
_MOST_UNSTORED = 2  # bounds the staged files while the storage is slow


class Decision(NamedTuple):
    save: bool = False
    snapshot: bool = False
    stop: bool = False
    more_steps: int = 0
    """To take after a stop's save. They are not kept."""


class Wishes(NamedTuple):
    """What a rank brings to an agreement."""

    accumulates: bool
    """Its gradients wait for an optimizer's step. A save after that is smaller, and fits any size."""
    cannot_save: bool
    may_repeat: bool
    """Whether taking a step twice leaves no trace."""
    steps_per_update: int
    has_handler: bool


class Checkpoints:
    """One for all loops of a process."""

    def __init__(self, session: Session) -> None:
        self.session, self._shared = session, session.shared
        orders = session.channel.ask("loop")
        self.rank, self.world_size, self.keeps = orders["rank"], orders["world_size"], orders["keeps"]
        self.header: Json | None = orders["checkpoint"]
        """Of the checkpoint to go on from."""
        if self.header and self.header.get("scriptFormat") not in (1, FORMAT):
            raise refused("is a recipe's, or of a newer format")
        self.peers, self.trial = Peers(0, 1), Trial.if_asked(session, self.rank)
        self._sync = StepSync(
            self._shared,
            rank=self.rank,
            every_steps=1 if self.trial else orders["every_steps"],
            every_seconds=orders["every_seconds"],
        )
        self._stager = Stager(session, self._sync)
        shape = f"{self.world_size} rank{'s' * (self.world_size > 1)}"
        tell = self.trial.note if self.trial else session.channel.tell
        self.notes = Notes(tell, shape, self._sync, every_step=bool(self.trial))
        session.send_notes, self.notes.is_helped = self.notes.send, not self.trial
        self._seconds_to_spare = SHARE_OF_GRACE * orders["grace_seconds"]  # for an accumulation to end, too
        self._stop_agreed: float | None = None
        self._save_is_owed, self._said = False, set[str]()
        self.step = self.next_sync = self.loops = 0
        """The step counts over all loops."""

    def begin_loop(self) -> int:
        """Returns its number. The script may have made its process group anew."""
        self.session.counts_optimizer_steps = False
        self.peers.come_back()
        self._sync.align()
        self.peers, self.loops = Peers(self.rank, self.world_size), self.loops + 1
        return self.loops - 1

    @property
    def newest_loop(self) -> int:
        """The one that the checkpoint was saved in, or -1."""
        return int(self.header.get("loop", 0)) if self.header else -1

    def saved_loop(self, number: int) -> Json | None:
        """What the checkpoint's header says of a loop whose state it holds."""
        if self.header and number < self.newest_loop:
            ended: Json | None = self.header.get("earlierLoops", {}).get(str(number))
            return ended
        return self.header if number == self.newest_loop else None

    def saved_ranks(self, number: int) -> int:
        saved = self.saved_loop(number) or {}
        return len(saved["seeds"]) if saved.get("scriptFormat") == 1 else int(saved.get("ranks", 0))

    def owe_save(self) -> None:
        """Has all ranks save at their next agreement."""
        self._save_is_owed = True

    def plan(self) -> None:
        self._plan()
        self.session.begin_timing()

    def _plan(self) -> None:
        self.next_sync = self._sync.plan(self.step)
        self._stager.prepare()

    def agree(self, wishes: Wishes) -> Decision:
        shared = self._shared
        has_time = self._stop_agreed is None or time.monotonic() - self._stop_agreed < self._seconds_to_spare
        step_seconds = shared.step_seconds / max(1, sum(shared.step_buckets))
        repeats = wishes.may_repeat and wishes.steps_per_update * step_seconds < self._seconds_to_spare
        own = [
            wishes.cannot_save or (wishes.accumulates and has_time),
            shared.saves_begun - shared.saves_ended >= _MOST_UNSTORED,
            self._save_is_owed or self._stager.has_dropped,
            repeats,
            wishes.has_handler,
            wishes.steps_per_update * (self.rank == 0),
        ]
        agreed = self._sync.sync(
            self.step, lambda common: self.peers.total([*common, *own]), is_busy=self._stager.is_busy
        )
        waits, behind, owed, all_repeat, handlers, steps_per_update = agreed.sums
        self._plan()
        self._save_is_owed = self.trial.wants_save(self.step) if self.trial else bool(owed or agreed.save)
        if agreed.stop and self._stop_agreed is None:
            self._stop_agreed = time.monotonic()
        if waits or not self.peers.all_were_present:
            if self._save_is_owed or agreed.snapshot or agreed.stop:
                self.next_sync = self.step + 1
            return Decision()
        save, self._save_is_owed = self.keeps and (agreed.stop or (self._save_is_owed and not behind)), False
        checked = round(steps_per_update) if save and all_repeat == self.world_size else 0
        snapshot = agreed.snapshot and not (save or behind)
        return Decision(save, snapshot, agreed.stop, max(checked, bool(handlers)))

    def save(
        self, fill: Callable[[StateWriter], Json], finish: Callable[[], Json], header: Json, *, snapshot: bool
    ) -> None:
        """Every rank must call it. `fill` gives a record. A state that cannot be saved ends no training.

        `finish` adds to the record once all else is taken, unless a snapshot is known to have no room.
        """
        writer, record, error = StateWriter(header["loop"], self.rank), {}, None
        stops = self._stop_agreed is not None
        try:
            with self.session.timer.span(BOOKED), self._sync.saving(snapshot=snapshot):
                self._stager.wait()
                self._stager.has_dropped &= snapshot
                self.session.send_logged()
                try:
                    record = fill(writer)
                except Exception as problem:
                    error = f"the script's state cannot be saved ({type(problem).__name__}: {problem})"[:1000]
                staged = {
                    "serial": self._shared.saves_begun + 1,
                    "step": self.step,
                    "error": error,
                    "header": {"scriptFormat": FORMAT, "step": self.step, "ranks": self.world_size, **header},
                    "snapshot": snapshot,
                    "stops": stops,
                }
                hand_over = self._stager.take(writer, self.peers, staged, is_last=stops or header["ended"])
            self._shared.enter("Training")
            if hand_over:
                hand_over(record | finish())
        finally:
            self._stager.end_save()
        self.plan()

    def fetch(self, name: str) -> Path:
        return Path(self.session.channel.ask("fetch", name=name)["path"])

    def say(self, line: str, *, on_any_rank: bool = False) -> None:
        """Once, and as a rule once for a worker."""
        if line not in self._said and (on_any_rank or os.environ.get("LOCAL_RANK", "0") == "0"):
            self._said.add(line)
            print(f"{line}\n", end="", flush=True)


checkpoints_of = functools.cache(Checkpoints)
