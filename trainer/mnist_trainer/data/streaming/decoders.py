"""Processes that decode pictures ahead of their use, into memory that they share with their parent."""

import collections
import itertools
import math
import mmap
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_supervisor import host
from mnist_trainer.data.picture import UnreadableError
from mnist_trainer.data.streaming.crops import Draw
from mnist_trainer.data.streaming.encoded import EncodedSource
from mnist_trainer.data.streaming.pictures import Pictures, Rows
from mnist_trainer.data.streaming.survey import refuse_unreadable, say_skipped

_CHUNK_IMAGES, _CHUNK_BYTES = 16, 4 << 20
_MOST_PROCESSES = 16
_STREAMS = 2  # training, and an evaluation between its steps
_inherited: "Decoders"


class Request(NamedTuple):
    pictures: Pictures
    positions: Rows
    draw: Draw | None = None


class Decoded(NamedTuple):
    request: Request
    images: Tensor
    """uint8, of shape [N, channels, height, width]."""
    positions: Rows
    """Those of the request, less the unreadable ones that were skipped."""


class Decoders:
    """Make it early: the processes are forked here, and keep what memory the parent has by then."""

    def __init__(
        self,
        splits: Sequence[Pictures],
        *,
        batch_size: int,
        pinned: bool = False,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        """`heartbeat` is called during long work that gives no batch."""
        self._splits, self._pinned, self._heartbeat = list(splits), pinned, heartbeat
        channels, height, width = splits[0].framing.shape
        self._chunk = max(1, min(_CHUNK_IMAGES, _CHUNK_BYTES // (channels * height * width)))
        processes = min(torch.get_num_threads(), _MOST_PROCESSES)
        self._ahead = max(3 * processes, -(-2 * batch_size // self._chunk))
        shape = (_STREAMS * self._ahead, self._chunk, height, width, channels)
        self._slots = np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8).reshape(shape)
        self._free = list(range(len(self._slots)))
        self._skipped: set[str] = set()
        self._pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _begin, (self,))
        self._pool.submit(int).result()

    def stream(self, requests: Iterable[Request]) -> Generator[Decoded]:
        """One for each request, in their order."""
        requests, upcoming = itertools.tee(requests)
        chunks = (
            each._replace(positions=each.positions[start : start + self._chunk])
            for each in upcoming
            for start in range(0, len(each.positions), self._chunk)
        )
        pending = collections.deque[tuple[int, Future[dict[int, str]]]]()

        def top_up() -> None:
            for pictures, positions, draw in itertools.islice(chunks, self._ahead - len(pending)):
                slot, split = self._free.pop(), self._splits.index(pictures)
                pending.append((slot, self._pool.submit(_decode, slot, split, positions, draw)))

        try:
            top_up()
            for request in requests:
                count, problems = len(request.positions), dict[int, str]()
                shape = (count, *self._slots.shape[2:])
                batch = torch.empty(shape, dtype=torch.uint8, pin_memory=self._pinned)
                for start in range(0, count, self._chunk):
                    slot, future = pending[0]
                    problems |= {start + index: each for index, each in future.result().items()}
                    part = batch.numpy()[start : start + self._chunk]
                    part[:] = self._slots[slot, : len(part)]
                    self._free.append(pending.popleft()[0])
                    top_up()
                yield self._without(problems, Decoded(request, batch.permute(0, 3, 1, 2), request.positions))
        except BrokenProcessPool:
            raise TrainingError(
                Reason.KILLED, "a process that decodes pictures has died: check that there is enough memory"
            ) from None
        finally:
            wait([future for _, future in pending])
            self._free += [slot for slot, _ in pending]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def decode(self, slot: int, split: int, positions: Rows, draw: Draw | None) -> dict[int, str]:
        """In a decoding process. Returns what is wrong with each picture that it could not read."""
        pictures, problems = self._splits[split], {}

        def decode_one(index: int) -> None:
            try:
                self._slots[slot, index] = pictures.read(positions[index], draw)
            except UnreadableError as error:
                problems[index] = error.message

        if pictures.source.remote:
            with ThreadPoolExecutor(len(positions), initializer=torch.set_num_threads, initargs=(1,)) as pool:
                list(pool.map(decode_one, range(len(positions))))
        else:
            for index in range(len(positions)):
                decode_one(index)
        return problems

    def _without(self, problems: dict[int, str], decoded: Decoded) -> Decoded:
        if not problems:
            return decoded
        source = decoded.request.pictures.source
        if not isinstance(source, EncodedSource):
            raise TrainingError(Reason.INVALID_DATA, next(iter(problems.values())))
        if not source.options.skip_unreadable:
            raise refuse_unreadable(source, self._heartbeat)
        for problem in sorted(set(problems.values()) - self._skipped):
            self._skipped.add(problem)
            say_skipped(problem)
        kept = [index for index in range(len(decoded.positions)) if index not in problems]
        return Decoded(decoded.request, decoded.images[kept], decoded.positions[kept])


def _begin(decoders: Decoders) -> None:
    global _inherited  # by the fork, as it cannot be sent
    _inherited = decoders
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent decides when to stop
        signal.signal(number, signal.SIG_IGN)
    host.name_process("mnist-decoder")
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _decode(slot: int, split: int, positions: Rows, draw: Draw | None) -> dict[int, str]:
    return _inherited.decode(slot, split, positions, draw)
