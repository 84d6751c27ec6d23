"""The ranks' own group, through which they agree. A rank whose data has run out answers from a thread."""

import atexit
import contextlib
import functools
import gc
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mnist_runtime.errors import RunError

_T = TypeVar("_T")
_NO_TIMEOUT = timedelta(days=20)  # hangs are the watchdog's to find
_WIDTH = 16  # of every sum, so that one who is away can answer any
_SIZE = struct.Struct("<q")


class Peers:
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        if world_size > 1 and not dist.is_initialized():
            raise RunError(
                "InvalidConfig",
                f"steps() runs on {world_size} ranks that have not met: "
                "call torch.distributed.init_process_group() before it",
            )
        self._group = _own_group(dist.group.WORLD) if world_size > 1 else None
        self._away: _Absence | None = None
        self._background: threading.Thread | None = None
        self._failure: Exception | None = None
        self._room = 4096
        """The bytes of each message of `decide`, which all ranks know."""
        self.all_were_present = True
        """At the last sum."""

    def total(self, numbers: list[float]) -> list[float]:
        """The sums over the ranks that are not away."""
        self.come_back()
        if self._group is None:
            return numbers
        present, *sums = _sum(self._group, [1.0, *numbers])
        self.all_were_present = present == self.world_size
        return sums[: len(numbers)]

    def gather(self, value: _T) -> list[_T]:
        everyone = [value] * self.world_size
        self.come_back()
        if self._group is not None:
            dist.all_gather_object(everyone, value, group=self._group)
        return everyone

    def decide(self, value: _T, answer: Callable[[list[_T]], list[Any]]) -> Any:
        """Rank 0 sees every rank's value, and gives each an answer.

        That is two collectives, where torch's for objects take five. Messages that do not fit go again.
        """
        if self._group is None:
            return answer([value])[0]
        pickled = pickle.dumps(value)
        while True:
            own = self._message(len(pickled), pickled)
            received = [self._message() for _ in range(self.world_size)] if self.rank == 0 else []
            dist.gather(_shared(own), [*map(_shared, received)] or None, dst=0, group=self._group)
            answers = received and self._answers(received, answer)
            dist.scatter(_shared(own), [*map(_shared, answers)] or None, src=0, group=self._group)
            if (needed := _SIZE.unpack_from(own)[0]) <= self._room:
                return pickle.loads(own[_SIZE.size :])
            self._room = 2 * needed

    def _answers(
        self, received: list[bytearray], answer: Callable[[list[Any]], list[Any]]
    ) -> list[bytearray]:
        """Each begins with the size of the largest message in either direction."""
        if (needed := max(_SIZE.unpack_from(each)[0] for each in received)) > self._room:
            return [self._message(needed) for _ in received]
        answers = [*map(pickle.dumps, answer([pickle.loads(each[_SIZE.size :]) for each in received]))]
        needed = max(needed, *map(len, answers))
        return [self._message(needed, each) for each in answers]

    def _message(self, size: int = 0, content: bytes = b"") -> bytearray:
        return bytearray(_SIZE.pack(size) + content[: self._room].ljust(self._room, b"\0"))

    def in_background(self, work: Callable[[], None], name: str) -> threading.Thread:
        """`work` may `decide`. The group's next use waits for it, so that all ranks keep one order.

        That use also raises what `work` has raised, since this rank is then out of step with the others.
        """

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._failure = error

        self._background = thread = threading.Thread(target=run, name=name)
        thread.start()
        return thread

    def await_background(self) -> None:
        if self._background:
            self._background.join()
            self._background = None

    def _take_turn(self) -> None:
        self.await_background()
        if failure := self._failure:
            self._failure = None
            raise failure

    def go_away(self) -> None:
        """Until all have. Meanwhile it is free for the script's own collectives, as under join()."""
        self._take_turn()
        if self._group is not None and self._away is None:
            self._away = _Absence(self._group)

    def meet(self, seconds: float | None) -> bool:
        """After `go_away`: whether all ranks waited here together. All get the same answer."""
        return self._away is None or self._away.wait(seconds)

    def come_back(self) -> None:
        self._take_turn()
        if away := self._away:
            self._away = None
            away.end()


class _Absence:
    def __init__(self, group: Any) -> None:
        self._group, self._lock = group, threading.Lock()
        self._waits = self._has_answered = self._met = False
        self._decided = threading.Event()
        self._thread = threading.Thread(target=self._answer, name="mnist-absence", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def wait(self, seconds: float | None) -> bool:
        self._waits = True
        self._decided.set()
        self._thread.join(seconds)
        with self._lock:
            self._waits = self._has_answered
        if self._waits:
            self._thread.join()
        return self._met

    def end(self) -> None:
        self._decided.set()
        self._thread.join()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self.end()

    def _answer(self) -> None:
        with contextlib.suppress(RuntimeError):  # a lost peer is for the script's own thread to find
            while _sum(self._group, [])[0]:
                pass
            self._decided.wait()
            with self._lock:
                self._has_answered, waits = True, self._waits
            self._met = _sum(self._group, [float(waits)])[0] == self._group.size()


def _sum(group: Any, numbers: list[float]) -> list[float]:
    """Of so few numbers, Gloo's all-gather takes a third of the time of its all-reduce."""
    padded = torch.tensor(numbers + [0.0] * (_WIDTH - len(numbers)), dtype=torch.float64, device="cpu")
    everyone = padded.new_empty(group.size(), _WIDTH)
    group.allgather([[*everyone]], [padded]).wait()
    sums: list[float] = everyone.sum(0).tolist()
    return sums


def _shared(message: bytearray) -> torch.Tensor:
    return torch.frombuffer(message, dtype=torch.uint8)


@functools.lru_cache(maxsize=1)
def _own_group(_: object) -> Any:
    """On the CPU, so that agreeing never waits for a GPU, nor comes between the script's collectives."""
    return dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)


def is_within_join(objects: list[Any]) -> bool:
    """Whether the script is inside `with model.join()`, or another Join of `objects`."""
    configs = (vars(each).get("_join_config") for each in objects if hasattr(each, "__dict__"))
    if not any(config and config.enable for config in configs):  # which stays so after the block
        return False
    kind = sys.modules["torch.distributed.algorithms.join"].Join
    return any(type(each) is kind for each in gc.get_objects())
