"""The batches of `steps()` and `epochs()`. By itself it keeps nothing, as under plain `python`."""

import dis
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from mnist_runtime.errors import RunError
from mnist_runtime.loops import counters
from mnist_runtime.loops.feed import Feed
from mnist_runtime.loops.prepared import END
from mnist_runtime.loops.readers import Place
from mnist_runtime.observer import observe
from mnist_runtime.saving.variables import leaves_loop, looping_frame
from mnist_runtime.seeds import Seeds, as_left, first_seeds, following

_PAUSE: Any = object()


@dataclass
class Position:
    """How far a loop is."""

    seeds: Seeds
    generators: Seeds
    """As they were left after the last epoch, which shows whether the script has seeded them since."""
    step: int = 0
    place: Place = field(default_factory=Place)
    was_left: bool = False
    """Whether the script has left the loop before its end."""
    first_step: int = 0
    """Of the `for` statement that takes the steps, as a script may take them in several."""


class Items(Iterator[Any]):
    """Gives each `for` statement a generator of its own, whose end shows when the script leaves the loop."""

    def __init__(
        self,
        source: Generator[Any, None, None],
        on_enter: Callable[[bool], int],
        on_leave: Callable[[bool], None],
        count_on: Callable[[int], None],
    ) -> None:
        """`on_enter` is called with a statement's first item, and told whether the statement is the first.

        It returns how many items came before a resume, which `count_on` tells to what is around the loop.
        `on_leave` is told whether it was by `break`. A later `for` goes on from there.
        """
        self._source, self._on_enter, self._on_leave, self._count_on = source, on_enter, on_leave, count_on
        self._was_taken = False
        self._taker: tuple[FrameType, int] | None = None
        """The call that runs the `for` statement, and where that stands in its code."""

    def __next__(self) -> Any:
        self._was_taken = True
        if (item := next(self._source)) is _PAUSE:
            raise StopIteration
        return item

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        return self._take(by_statement=dis.opname[caller.f_code.co_code[caller.f_lasti]] == "GET_ITER")

    def _take(self, *, by_statement: bool) -> Iterator[Any]:
        frame, is_first, has_entered = looping_frame(), not self._was_taken, False
        is_bare = by_statement and frame is sys._getframe(1)  # which spares a search through all objects
        self._was_taken = True
        self._taker = frame and (frame, frame.f_lasti)
        try:
            for item in self._source:
                if item is _PAUSE:
                    return
                if not has_entered:
                    has_entered = True
                    if (earlier := self._on_enter(is_first)) and not is_bare:
                        self._count_on(earlier)
                yield item
        except GeneratorExit:
            if not sys.is_finalizing():  # by then the modules are taken apart
                self._on_leave(leaves_loop(frame))
            raise
        finally:
            self._taker = None

    def is_abandoned(self) -> bool:
        """Whether the script is past its `for` statement, whose generator something else keeps open."""
        if not self._taker:
            return False
        (taker, offset), frame = self._taker, sys._getframe().f_back
        while frame and frame is not taker:
            frame = frame.f_back
        statement = [each for each in dis.get_instructions(taker.f_code) if each.offset <= offset][-1]
        return statement.opname == "FOR_ITER" and not (frame and offset <= frame.f_lasti < statement.argval)

    def close(self) -> None:
        self._on_leave(True)
        self._source.close()


class Loop:
    def __init__(self, feed: Feed, epochs: int | None, max_steps: int | None) -> None:
        self.feed, self._epochs, self._max_steps = feed, epochs, max_steps
        self.position = Position(Seeds(0, 0, 0), Seeds(0, 0, 0))
        self._is_nested = self._in_step = self._is_paused = False
        """The first says whether the script has code between epochs."""
        self._most_batches: int | None = None
        self._stepped = observe().take_stepped
        self._items: Callable[[], Items | None] = lambda: None

    def steps(self) -> Items:
        return self._give(Items(self._all_steps(), self._enter_steps, self._leave, self._count_on))

    def epochs(self) -> Items:
        self._is_nested = True
        return self._give(Items(self._all_epochs(), self._enter_epochs, self._leave, self._count_on))

    def _give(self, items: Items) -> Items:
        self._items = weakref.ref(items)
        return items

    def _is_abandoned(self) -> bool:
        items = self._items()
        return items is not None and items.is_abandoned()

    def _enter_steps(self, is_first: bool) -> int:
        position = self.position
        position.first_step = position.first_step if is_first else position.step
        return position.step - position.first_step

    def _enter_epochs(self, is_first: bool) -> int:
        return self.position.place.epoch if is_first else 0

    def _enter_epoch(self, is_first: bool) -> int:
        return self.position.place.batches if is_first else 0

    def _count_on(self, items: int) -> None:
        for name in counters.advance(items):
            self.feed.say(
                f"the resume may not be exact: the {name}() around the loop starts anew: "
                "count with the loop's own step, and give all loaders to steps(), as in steps(zip(a, b))"
            )

    def _all_steps(self) -> Generator[Any, None, None]:
        yield from self._begin()
        while self._has_more():
            self.feed.set_epoch(self.position.place.epoch)
            if (yield from self._steps_of_epoch()):
                self._end_epoch()
        self._end()

    def _all_epochs(self) -> Generator[Any, None, None]:
        yield from self._begin()
        while self._has_more():
            self.feed.set_epoch(epoch := self.position.place.epoch)
            self._begin_epoch()
            steps: Any = self._steps_of_epoch()
            yield epoch, Items(steps, self._enter_epoch, self._leave_epoch, self._count_on)
            self._go_on()
            self._leave_epoch(False)
            steps.close()
            self._end_epoch()
        self._end()

    def _has_more(self) -> bool:
        position = self.position
        has_epochs = self._epochs is None or position.place.epoch < self._epochs
        return has_epochs and (self._max_steps is None or position.step < self._max_steps)

    def _steps_of_epoch(self) -> Generator[tuple[int, Any], None, bool]:
        """Returns whether the epoch has come to its end."""
        self._open_epoch()
        position, feed, most = self.position, self.feed, self._most_batches
        place, series = position.place, position.seeds.mixed("step")
        seed_host = series.seed_torch if feed.reader.batch_seeds else series.seed_host
        while (
            is_wanted := self._max_steps is None or position.step < self._max_steps
        ) and place.batches != most:
            if (batch := self._fetch()) is END:
                break
            self._begin_step(batch)
            seed_host(position.step)
            if torch.cuda.default_generators:
                series.seed_gpus(position.step)
            self._in_step = True
            yield position.step, batch
            if self._is_paused:
                self._go_on()
            if self._in_step:
                self._end_step(self._stepped(), is_whole=True)
            self._between_steps()
        if is_wanted and not place.batches and self._epochs is None:
            raise RunError(
                "InvalidConfig",
                f"the loader has no batch in epoch {place.epoch}, so steps() cannot reach max_steps: "
                "give it something that can be read again, such as a DataLoader, and not an iterator",
            )
        if is_wanted or self._is_nested:
            after = position.seeds.mixed("after", place.epoch)
            after.seed_host()
            after.seed_gpus()
            position.generators = as_left()
            self._end_steps()
        return is_wanted

    def _end_step(self, stepped: list[Any], *, is_whole: bool) -> None:
        """A step that the script has left counts if it got as far as its optimizer."""
        position, reader = self.position, self.feed.reader
        self._in_step = False
        position.place.batches += 1
        position.place.samples += reader.samples_in_batch * reader.replicas
        position.step += is_whole or bool(stepped)

    def _leave_epoch(self, _: bool) -> None:
        if self._in_step:
            self._end_step(self._stepped(), is_whole=False)

    def _leave(self, by_break: bool) -> None:
        self._leave_epoch(by_break)
        self.feed.leave()

    def _begin(self) -> Iterator[Any]:
        rank = int(number) if (number := os.environ.get("RANK", "")).isdecimal() else 0
        self._take_seeds([(torch.initial_seed(), 0)] * (rank + 1), rank)
        return iter(())

    def _take_seeds(self, torch_states: list[tuple[int, int]], rank: int) -> None:
        self.feed.begin_loop(has_epochs=self._epochs != 1)
        self.position = Position(first_seeds(torch_states, rank), as_left())

    def _as_left_before(self) -> Iterator[Any]:
        """Ends one `for` statement at once, if the script had broken out of it."""
        return iter([_PAUSE] if self.position.was_left else [])

    def _open_epoch(self) -> None:
        position = self.position
        if not self.feed.is_open:
            position.seeds = following(position.seeds, position.generators)
            self.feed.begin_epoch(position.place, position.seeds)

    def _end_epoch(self) -> None:
        self.feed.end_epoch()
        self.position.place = Place(self.position.place.epoch + 1)

    def _end(self) -> None:
        self.feed.end_epoch()

    # Where a supervised loop has more to do

    def _begin_epoch(self) -> None:
        """Before the script's own code at the top of an epoch."""

    def _fetch(self) -> Any:
        """The next batch, or END."""
        return self.feed.next()

    def _begin_step(self, batch: Any) -> None:
        """Before the script has the batch."""

    def _go_on(self) -> None:
        """The script has asked for the next item."""

    def _between_steps(self) -> None:
        """After each step, and before the next batch is read."""

    def _end_steps(self) -> None:
        """After an epoch's last step, and before the script's own code at its end."""
