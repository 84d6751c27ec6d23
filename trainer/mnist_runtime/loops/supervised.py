"""A loop under a supervisor: it resumes, shows its progress, and between two steps saves or stops."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from mnist_runtime.errors import RunError
from mnist_runtime.link import Json
from mnist_runtime.logged import resolve
from mnist_runtime.loops import resume
from mnist_runtime.loops.checkpoints import Wishes, checkpoints_of
from mnist_runtime.loops.feed import Feed
from mnist_runtime.loops.loop import Loop
from mnist_runtime.loops.peers import is_within_join
from mnist_runtime.loops.readers import Place
from mnist_runtime.loops.stops import FileWatch, StopHandler
from mnist_runtime.saving import buckets
from mnist_runtime.saving.files import StateWriter
from mnist_runtime.saving.names import Held
from mnist_runtime.saving.script_state import ScriptState
from mnist_runtime.saving.variables import own_frames
from mnist_runtime.saving.walk import Kind
from mnist_runtime.seeds import state_digest
from mnist_runtime.session import Session
from mnist_runtime.timing import DATA

STOPPED = 143
_LONGEST_ACCUMULATION = 256  # after so many steps without one of an optimizer, saves no longer wait for it
_MEETING_SECONDS = 3.0  # at a loop's end, for ranks that may have more batches and need this one for them

_unsaved: "SupervisedLoop | None" = None
"""The last loop, until its end is saved."""
_lasting_feed: Feed | None = None


def is_under_way() -> bool:
    """Whether a loop has begun, and the script has not left it."""
    return bool(_unsaved and not (_unsaved._is_paused or _unsaved._is_abandoned()))


class SupervisedLoop(Loop):
    _title = "steps()"

    def __init__(
        self,
        session: Session,
        feed: Feed,
        epochs: int | None,
        max_steps: int | None,
        asked: Mapping[str, Any],
    ) -> None:
        super().__init__(feed, epochs, max_steps)
        self._session, self._asked = session, asked
        self._held: Mapping[str, Held] = {}
        self._resume: resume.LoopResume | None = None
        self._stops: StopHandler | None = None
        self._files: FileWatch | None = None
        self._last_stepped: list[Any] = []
        self._since_update, self._steps_per_update = 0, 1
        self._steps_before_exit: int | None = None
        self._last_batch: int | None = None
        self._saved_end: int | None = None
        """The step at which the checkpoint that it resumed has its end."""
        self._early_sync = -1
        self._is_over = self._left_by_break = False

    # Beginning

    def _begin(self) -> Iterator[Any]:
        global _unsaved
        self._checkpoints = checkpoints = checkpoints_of(self._session)
        if self._session.shared.stage == "Stopping":
            sys.exit(STOPPED)
        if _unsaved:
            _unsaved._save_late()
        self._number, self._first_seed = self._take_number(), torch.initial_seed()
        self._prepare_state()
        own = (self._first_seed, state_digest(torch.default_generator)), self.feed.reader.left(Place())
        torch_states, lengths = zip(*checkpoints.peers.gather(own), strict=True)
        self._take_seeds(list(torch_states), checkpoints.rank)
        self._are_even = None not in lengths and len(set(lengths)) == 1
        self._is_joined = is_within_join([*self._state.wrappers, *self._state.optimizers.values()])
        self._most_batches = checkpoints.trial.batches if checkpoints.trial else None
        _unsaved = self
        self._resume_or_start()
        return self._as_left_before()

    def _take_number(self) -> int:
        return self._checkpoints.begin_loop()

    def _prepare_state(self) -> None:
        global _lasting_feed
        checkpoints = self._checkpoints
        if _lasting_feed and _lasting_feed.reader.loader is self.feed.reader.loader:
            self.feed = _lasting_feed
            self.feed.end_epoch()
        feed, package = self.feed, self.feed.package
        self._state = ScriptState(
            package, own_frames(package), self._asked, self._held, feed.reader.loader, checkpoints.say
        )
        self._watch_feed()
        _lasting_feed = feed if feed.outlives_loop else None
        if checkpoints.keeps:
            kept = "".join(f"{title}, " for title in self._state.titles())
            checkpoints.say(f"{self._title} keeps {kept}the loop's variables and its place in the data")

    def _watch_feed(self) -> None:
        feed, objects = self.feed, self._state.objects
        feed.say, feed.on_batch = self._checkpoints.say, self._session.shared.show_work
        feed.watch({} if feed.reader.can_skip else objects.of_kind(Kind.GENERATOR), objects.holds)

    def _resume_or_start(self) -> None:
        checkpoints, header = self._checkpoints, self._checkpoints.header
        self._is_over = self._session.is_muted = self._number < checkpoints.newest_loop
        if not (header and checkpoints.saved_loop(self._number)):
            if self._is_over:
                checkpoints.say(
                    f"the resume may not be exact: the end of loop {self._number + 1} was not stored"
                )
            self._start()
            return
        kind = resume.LoopResumeOfFormat1 if header["scriptFormat"] == 1 else resume.LoopResume
        self._resume = resumed = kind(
            checkpoints, self._state, self.feed, checkpoints.saved_ranks(self._number)
        )
        self.position = resumed.position(self.position, self._first_seed)
        self.position.was_left &= not self._is_over
        checkpoints.step = resumed.record["run_step"]
        self._steps_per_update = resumed.record.get("steps_per_update", 1)
        self._saved_end = checkpoints.step if self._is_over or header.get("ended") else None
        self._show_plan()
        goes_on = self._has_more() and not self.position.was_left
        if resumed.record["within_epoch"] and goes_on and self._is_nested:
            resumed.restore(at_top=True)
            return
        resumed.restore()
        if resumed.record["within_epoch"] and goes_on:
            self.feed.set_epoch(self.position.place.epoch)
            resumed.restore_loader_within_epoch(self.position)
        else:
            resumed.restore_loader_between_epochs()
        self._finish_resume(keep=self.position.was_left and resumed.record["within_epoch"])

    def _finish_resume(self, *, keep: bool = False) -> None:
        global _unsaved
        checkpoints, resumed = self._checkpoints, self._resume
        assert resumed
        self._resume = resumed if keep else None
        resumed.finish(is_newest=not self._is_over)
        checkpoints.peers.gather(None)  # or the script's timeout would run while a rank reads up to its place
        if not self._is_over:
            checkpoints.notes.begin(checkpoints.step, self._state.weights([]))
        self._start()
        if self.position.was_left:
            self._pause()
            _unsaved = None

    def _start(self) -> None:
        checkpoints = self._checkpoints
        if checkpoints.trial and checkpoints.notes.next_step < 0:
            checkpoints.notes.begin(checkpoints.step, self._state.weights([]))
        self._stops = StopHandler(self._session.shared)
        self._session.divergence.begin_loop(
            [*self._state.optimizers.values()], [*self._state.modules.values()]
        )
        self._show_plan()
        checkpoints.plan()

    def _has_more(self) -> bool:
        return not self._is_over and super()._has_more()

    # Epochs

    def _begin_epoch(self) -> None:
        self._go_on()
        if not self._resume:
            self._state.begin_epoch()

    def _open_epoch(self) -> None:
        self._go_on()
        checkpoints, position = self._checkpoints, self.position
        if self._is_nested:
            self._state.enter(own_frames(self.feed.package))
        if (resumed := self._resume) and position.was_left:  # the script goes on after a `break`
            resumed.restore_loader_within_epoch(position)
            self._resume = None
        elif resumed:
            resumed.restore()
            resumed.restore_loader_within_epoch(position)
            self._finish_resume()
        elif checkpoints.trial:
            checkpoints.trial.begin_epoch(checkpoints.step, checkpoints.peers)
        position.was_left = False
        super()._open_epoch()
        self._is_joined = self._is_joined or self._runs_on()
        left = self._left(position.place)
        self._last_batch = None if left is None else position.place.batches + left
        if self._is_nested and not self._is_joined and self._steps_before_exit is None:
            # Before the last batch, as an evaluation may follow it.
            fewest = self._steps_in(min(each or 0 for each in checkpoints.peers.gather(left)))
            self._early_sync = checkpoints.step + fewest - 1 if fewest > 1 else -1
        self._show_plan()
        if isinstance(loader := self.feed.reader.loader, DataLoader):
            self._session.loader_workers = loader.num_workers
        self._session.begin_timing()

    def _steps_in(self, batches: int) -> int:
        return batches

    def _runs_on(self) -> bool:
        """Whether ranks take each step together up to max_steps, so one may be an epoch ahead of another."""
        wrappers = self._state.wrappers
        if not self._is_nested or self._are_even or self._max_steps is None:
            return False
        return bool(wrappers) and not is_within_join(wrappers)

    def _end_steps(self) -> None:
        if self._is_nested and self._steps_before_exit is not None:
            sys.exit(STOPPED)
        self._leave_epoch(False)

    def _leave_epoch(self, by_break: bool) -> None:
        self._left_by_break = by_break
        super()._leave_epoch(by_break)
        if self._is_nested and not self._is_joined and self._steps_before_exit is None:
            self._checkpoints.peers.go_away()

    def _end_epoch(self) -> None:
        checkpoints = self._checkpoints
        if self._resume:  # the script has skipped the epoch's steps
            self._open_epoch()
        super()._end_epoch()
        self._state.leave()
        meets = self._is_nested and not self._is_joined
        if self._steps_before_exit is not None or (self._is_nested and not meets):
            return
        if meets:
            checkpoints.step = max(checkpoints.peers.gather(checkpoints.step))
        self._show_plan()
        if checkpoints.trial:
            checkpoints.trial.end_epoch(checkpoints.step)
        # Ranks with more batches wait for this one's word, even if its loop is about to end.
        is_due = checkpoints.step >= checkpoints.next_sync and (self._has_more() or not self._are_even)
        if (meets and self._has_more()) or (is_due and not meets):
            self._save_or_stop()

    # Steps

    def _fetch(self) -> Any:
        timer = self._session.timer
        timer.is_in_span, began = True, timer.mark()
        batch = self.feed.next()
        timer.is_in_span = False
        timer.marks.append((DATA, began, timer.mark()))
        return batch

    def _begin_step(self, batch: Any) -> None:
        self._session.step_in_progress = True
        self._stepped()  # what the script has done between two steps is part of neither
        if self._checkpoints.notes.next_step == self._checkpoints.step + 1:
            self._note_batch(batch)
        if self._files is None:
            self._files = FileWatch()
        if self._files.is_watching:
            self._files.begin_step()

    def _note_batch(self, batch: Any) -> None:
        self._checkpoints.notes.see_batch(batch)
        if self._session.noted is None:
            self._session.noted = {}

    def _end_step(self, stepped: list[Any], *, is_whole: bool) -> None:
        self._end_batch(stepped, is_whole=is_whole)
        if is_whole or stepped:
            self._since_update += 1
            if stepped:
                self._steps_per_update, self._since_update = self._since_update, 0
            self._count_steps(1, is_whole=is_whole)

    def _end_batch(self, stepped: list[Any], *, is_whole: bool) -> None:
        super()._end_step(stepped, is_whole=is_whole)
        self._session.step_in_progress, self._last_stepped = False, stepped
        if self._files and self._files.is_watching:
            self._files.end_step()
        if (is_whole or stepped) and self._steps_before_exit is None:
            self._session.shared.samples += self.feed.reader.samples_in_batch

    def _count_steps(self, steps: int, *, is_whole: bool) -> None:
        checkpoints = self._checkpoints
        checkpoints.step += steps
        if 0 < checkpoints.notes.next_step <= checkpoints.step:
            self._note_step(is_whole=is_whole)
        if self._steps_before_exit is None:
            self._session.end_step(checkpoints.step)

    def _note_step(self, *, is_whole: bool) -> None:
        session, notes = self._session, self._checkpoints.notes
        logged, session.noted = {name: resolve(each) for name, each in (session.noted or {}).items()}, None
        # Else an exception, or a handler's flag, may have cut it short.
        if is_whole or (self._left_by_break and self._steps_before_exit is None):
            weights = self._state.weights(self._last_stepped)
            notes.see_step(self._checkpoints.step, weights, logged, updated=not self._accumulates())
        else:
            notes.next_step = 0
        if self._checkpoints.trial:
            session.noted = {}

    def _accumulates(self) -> bool:
        awaits_update = 0 < self._since_update < _LONGEST_ACCUMULATION and not self._session.has_captured_step
        return awaits_update and self._state.has_gradients()

    def _between_steps(self) -> None:
        checkpoints = self._checkpoints
        if self._steps_before_exit is not None:
            self._steps_before_exit -= 1
            if self._steps_before_exit <= 0:
                sys.exit(STOPPED)
        elif checkpoints.step >= checkpoints.next_sync or checkpoints.step == self._early_sync:
            batches = self.position.place.batches
            if self.position.step == self._max_steps and not self._is_joined:
                return
            if batches != self._last_batch or (self._is_nested and self._is_joined):
                self._save_or_stop()
            elif batches != self._most_batches and not self.feed.is_exhausted():  # its length was wrong
                self._save_or_stop(cannot_save=True)

    # Saving and stopping

    def _save_or_stop(self, *, cannot_save: bool = False) -> None:
        checkpoints, stops = self._checkpoints, self._stops
        if checkpoints.trial:
            checkpoints.trial.kill_if_due(checkpoints.step, checkpoints.peers)
        decided = checkpoints.agree(
            Wishes(
                accumulates=self._accumulates(),
                cannot_save=cannot_save,
                may_repeat=not (self._files and self._files.steps_write),
                steps_per_update=self._steps_per_update,
                has_handler=bool(stops and stops.scripts_own),
            )
        )
        if decided.save or decided.snapshot:
            self._save(snapshot=decided.snapshot)
        if decided.save and checkpoints.trial:
            checkpoints.trial.see_save(checkpoints.step)
        if decided.stop:
            self._stop(decided.more_steps)

    def _stop(self, more_steps: int) -> None:
        """Further steps show the resume what to expect, and let the script act on its own handler's flag."""
        self._session.shared.enter("Stopping")
        self._session.is_muted, self._steps_before_exit = True, more_steps
        if self._stops:
            self._stops.run_scripts_own()
        if not more_steps:
            sys.exit(STOPPED)

    def _save(self, *, snapshot: bool = False, ended: bool = False) -> None:
        checkpoints = self._checkpoints
        orders = buckets.record(self._state.wrappers)

        def fill(writer: StateWriter) -> Json:
            record = resume.record_of(self.position, self.feed)
            try:
                record["state"] = self._state.save(writer, self._last_stepped)
                record["feed"] = self.feed.record(within_epoch=self.feed.is_open, ended=ended)
            finally:  # the script's own state_dict may draw random numbers
                resume.set_generators(record["generators"])
            record |= {"world_size": checkpoints.world_size, "steps_per_update": self._steps_per_update}
            return record | {"run_step": checkpoints.step, "first_seed": self._first_seed, "buckets": orders}

        def finish() -> Json:
            """Before the writing begins, with which it would share a core."""
            coming = None if ended else self.feed.peek()
            self._session.noted = None
            checkpoints.notes.begin(checkpoints.step, self._state.weights([]), snapshot=snapshot)
            return {"next": coming}

        checkpoints.save(fill, finish, {"loop": self._number, "ended": ended}, snapshot=snapshot)

    # Ending

    def _end(self) -> None:
        if self._steps_before_exit is not None:
            sys.exit(STOPPED)
        self._save_end()
        super()._end()

    def _leave(self, by_break: bool) -> None:
        if self._is_paused or self._stops is None:
            return
        super()._leave(by_break)
        if by_break and self._steps_before_exit is None:
            self.position.was_left = True
            self._save_end()
        else:
            self._pause()

    def _save_end(self) -> None:
        """What the script does after its loop may yet be stopped. A stop that has come by now is for that."""
        global _unsaved
        checkpoints, peers = self._checkpoints, self._checkpoints.peers
        if checkpoints.trial:
            checkpoints.trial.kill_if_due(checkpoints.step, peers)
        if self._is_over or (self._saved_end == checkpoints.step and not self.position.was_left):
            _unsaved = None
        else:
            peers.go_away()
            are_in_step = (self._are_even or self._is_nested) and not self._is_joined
            if peers.meet(None if are_in_step else _MEETING_SECONDS):
                self._save_last_state()
        self._pause()

    def _save_late(self) -> None:
        """When the next loop begins, if the ranks did not come to this one's end together."""
        if not self._is_paused and self._is_abandoned():
            self._leave(False)
        if not self._is_paused:
            raise RunError(
                "InvalidConfig",
                "steps() was called while another loop of steps() or epochs() is under way, and loops must "
                "follow one another: use a plain `for` within a loop, or close() the first",
            )
        self.position.was_left = self._has_more()
        self._checkpoints.peers.go_away()
        self._save_last_state()

    def _save_last_state(self) -> None:
        global _unsaved
        checkpoints = self._checkpoints
        checkpoints.step = max(checkpoints.peers.gather(checkpoints.step))
        self._show_plan(ended=True)
        if checkpoints.keeps:
            self._save(ended=True)
        _unsaved = None

    def give_up(self) -> None:
        """Ends it without a save, as after an exception."""
        global _unsaved
        self._pause()
        self.feed.end_epoch()
        _unsaved = None

    def _pause(self) -> None:
        """Until the script asks for more, a stop is its own to handle."""
        self._is_paused, self._session.divergence.is_strict = True, False
        self._checkpoints.peers.await_background()  # as the script may now end its process group
        if self._files:
            self._files.remove()
        if self._stops and self._steps_before_exit is None:
            self._stops.remove()

    def _go_on(self) -> None:
        global _unsaved
        if self._is_paused:
            if self._number != self._checkpoints.loops - 1:
                raise RunError(
                    "InvalidConfig",
                    "a loop of steps() went on after the next had begun, and loops must follow one another: "
                    "use one loop, and take the other batches with a plain `for`",
                )
            self._is_paused, self._stops, _unsaved = False, StopHandler(self._session.shared), self
            self.position.was_left &= self._resume is not None
            self._saved_end, self._session.divergence.is_strict = None, True

    # Progress

    def _left(self, place: Place) -> int | None:
        left, most = self.feed.reader.left(place), self._most_batches
        return left if most is None else min(most - place.batches, most if left is None else left)

    def _show_plan(self, *, ended: bool = False) -> None:
        shared, position = self._session.shared, self.position
        left, length = self._left(position.place), self._left(Place())
        steps = epochs = None  # that are still to come
        if self._epochs is not None:
            epochs = self._epochs - position.place.epoch
            steps = None if left is None or length is None else left + (epochs - 1) * length
        if self._max_steps is not None and (steps is None or self._max_steps - position.step < steps):
            steps = self._max_steps - position.step
            epochs = 1 + max(0, -(-(steps - (left or 0)) // length)) if length else epochs
        if ended or not self._has_more():
            steps, epochs = 0, int(position.place.batches > 0)
        shared.step = self._checkpoints.step
        shared.total_steps = 0 if steps is None else shared.step + steps
        shared.total_epochs = 0 if epochs is None else position.place.epoch + epochs
        shared.epoch = position.place.epoch + (epochs != 0)
