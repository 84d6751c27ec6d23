"""The loop of `epochs()`, driven by a framework that asks for each batch and counts the steps itself."""

import sys
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from mnist_runtime.frameworks.calls import PACKAGE, Call
from mnist_runtime.frameworks.metrics import is_number
from mnist_runtime.logged import as_value
from mnist_runtime.loops.feed import Feed
from mnist_runtime.loops.prepared import END
from mnist_runtime.loops.supervised import STOPPED, SupervisedLoop
from mnist_runtime.saving.names import Held
from mnist_runtime.seeds import Seeds


class Plan(NamedTuple):
    """None for what is not known."""

    steps_left: int | None
    epochs: int | None


class Framework(Protocol):
    """One call of `train` or `fit`."""

    @property
    def step(self) -> int: ...

    @property
    def batches_per_step(self) -> int: ...

    def plan(self) -> Plan: ...

    def state_dict(self) -> dict[str, Any]:
        """The framework's own counters."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class FrameworkLoop(SupervisedLoop):
    """The adapter calls `begin`, then for each epoch `begin_epoch` and for each batch `next_batch` and
    `end_batch`, and last `end` or `give_up`. Saves and stops happen within those calls.
    """

    def __init__(
        self, call: Call, title: str, framework: Framework, loader: Any, held: Mapping[str, Held]
    ) -> None:
        super().__init__(call.session, Feed(loader, PACKAGE), sys.maxsize, None, {})
        self._call = call
        self._title, self._framework = f"following {title}, the run", framework
        self._held = {**held, "progress": Held(_Progress(self, framework))}
        self._is_nested = True
        self._batches: Generator[tuple[int, Any], None, bool] | None = None
        self._is_ending = self._may_save = False
        self.steps_at_once = 1
        self._losses: list[Any] = []

    @property
    def is_over(self) -> bool:
        """Whether an earlier start has got past this loop."""
        return self._is_over

    @property
    def number(self) -> int:
        return self._number

    @property
    def is_resumed(self) -> bool:
        return self._checkpoints.saved_loop(self._number) is not None

    @property
    def is_resized(self) -> bool:
        return self.is_resumed and self._checkpoints.saved_ranks(self._number) != self._checkpoints.world_size

    def begin(self) -> None:
        """Restores the loop, if it was saved."""
        self._begin()
        if self._most_batches:
            self._most_batches *= self._framework.batches_per_step
        self._counted = self._framework.step

    def _take_number(self) -> int:
        checkpoints = self._checkpoints
        checkpoints.begin_loop()
        number = checkpoints.peers.gather(self._call.number)[0]
        checkpoints.loops = number + 1
        if not number:  # the script may have named a checkpoint of its own
            checkpoints.step = self._framework.step
        elif checkpoints.header and number > checkpoints.newest_loop:  # or have skipped what it had finished
            checkpoints.step = max(checkpoints.step, checkpoints.header["step"])
        return number

    def _take_seeds(self, torch_states: list[tuple[int, int]], rank: int) -> None:
        super()._take_seeds(torch_states, rank)
        self.first_seeds = self.position.seeds

    def begin_epoch(self, epoch: int) -> None:
        """Before the framework's callbacks, which a resume within the epoch runs again."""
        self._finish_epoch()
        self.position.place.epoch = epoch
        self._begin_epoch()
        self._batches, self._may_save = self._steps_of_epoch(), False

    def seed_for_loader(self, epoch: int) -> None:
        """So that a loader which is made for an epoch can be made again."""
        self.first_seeds.mixed("loader", epoch).seed_host()

    def change_loader(self, loader: Any) -> None:
        self.feed.change(loader)
        self._watch_feed()

    def move_to(self, epoch: int, batches: int) -> None:
        """Has a resume go on at this place, in place of the saved one."""
        self.position.place.epoch = epoch
        self.position.place.batches = batches
        self.position.place.samples = self.feed.reader.samples_in(batches)
        if self._resume:
            self._resume.record["left"] = None

    def skip(self, batches: int, *, has_own_place: bool = False) -> None:
        """Before an epoch's first batch, if the script's own checkpoint has begun the epoch.

        A loader that `has_own_place` has been restored by the framework.
        """
        if batches and not (self._resume or self.feed.is_open):
            self.move_to(self.position.place.epoch, batches)
            begin = self.feed.begin_epoch if has_own_place else self.feed.resume_afresh
            begin(self.position.place, self.position.seeds)

    def next_batch(self) -> Any:
        """Or END."""
        assert self._batches
        if self.feed.is_open and self.position.place.batches + self._in_step == self._last_batch:
            return END  # transformers 4 asks for more only after a resume, and that must draw no numbers
        item = next(self._batches, None)
        return END if item is None else item[1]

    def add_loss(self, loss: Any) -> None:
        """A batch's share of its step's loss."""
        if type(loss) is Tensor and loss.is_cpu and not loss.ndim:  # the usual case, in the fewest calls
            self._losses.append(loss.tolist())
        elif is_number(loss):
            self._losses.append(loss.detach() if getattr(loss, "requires_grad", False) else loss)

    def end_batch(self) -> None:
        """When the framework has trained on all that it has taken, and before it logs, evaluates or saves."""
        stepped, session = self._stepped(), self._session
        steps = self._framework.step - self._counted
        self._counted += steps
        if (steps or stepped) and self._losses:
            session.step_in_progress = True
            session.log({"loss": as_value("loss", sum(self._losses[1:], self._losses[0]))})
        if self._in_step:
            self._end_step(stepped, is_whole=True)
        if not (steps or stepped):
            return
        session.step_in_progress, self._last_stepped = False, stepped
        self._since_update, self._may_save, self._losses = 0, True, []
        self._count_steps(max(1, steps), is_whole=True)
        if steps > self.steps_at_once:  # as with several optimizers
            self.steps_at_once = steps
            self._show_plan()
        if self._steps_before_exit is not None and not (self._stops and self._stops.scripts_own):
            sys.exit(STOPPED)

    def save_soon(self) -> None:
        """When the framework has deleted a file that the last checkpoint may name."""
        self._checkpoints.owe_save()

    def end(self) -> None:
        self._is_ending = True
        self._finish_epoch()
        self._end()

    def _finish_epoch(self) -> None:
        if batches := self._batches:
            self._batches = None
            if self._steps_before_exit is not None:
                sys.exit(STOPPED)
            batches.close()
            self._end_epoch()

    # Where it differs from a script's own loop

    def _has_more(self) -> bool:
        return not (self._is_over or self._is_ending)

    def _finish_resume(self, *, keep: bool = False) -> None:
        self._counted = self._framework.step
        super()._finish_resume(keep=keep)

    def _note_batch(self, batch: Any) -> None:
        if not self._since_update:
            super()._note_batch(batch)

    def _end_step(self, stepped: list[Any], *, is_whole: bool) -> None:
        self._end_batch(stepped, is_whole=is_whole)
        self._since_update += 1

    def _between_steps(self) -> None:
        if self._may_save:
            self._may_save = False
            super()._between_steps()

    def _accumulates(self) -> bool:
        """As DeepSpeed does across an epoch's end."""
        return self._since_update > 0

    def _steps_in(self, batches: int) -> int:
        return -(-batches // self._framework.batches_per_step)

    def _end_steps(self) -> None:
        """Nothing, as the framework may yet have to train on the epoch's last batches."""

    def _show_plan(self, *, ended: bool = False) -> None:
        shared, epoch = self._session.shared, self.position.place.epoch
        steps, epochs = Plan(0, epoch) if ended or not self._has_more() else self._framework.plan()
        shared.step = self._checkpoints.step
        shared.total_steps = 0 if steps is None else shared.step + max(0, steps)
        shared.total_epochs = epochs or 0
        shared.epoch = epoch + (steps != 0)


class _Progress:
    def __init__(self, loop: FrameworkLoop, framework: Framework) -> None:
        self._loop, self._framework = loop, framework

    def state_dict(self) -> dict[str, Any]:
        return {"seeds": tuple(self._loop.first_seeds), "framework": self._framework.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loop.first_seeds = Seeds(*state["seeds"])
        self._framework.load_state_dict(state["framework"])
