"""An all-reduce for CPU ranks of one machine, which gloo would send through TCP and two more threads."""

import mmap
import os
import select
import time
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

MOST_RANKS = 8  # each reads the values of all
_SPIN_SECONDS = 0.002  # a core that has gone idle is slow to wake


class SharedMemorySum:
    """Each rank has two slots, so that it can fill one while a slower rank still reads the other.

    The ranks signal through pipes, which also make their writes visible to each other. All add in the order
    of the ranks, so all get the same bits.
    """

    def __init__(self, size: int, memory: int, signals: int, peers: list[int]) -> None:
        """The last three are open files: the slots, this rank's pipe, and those of the others."""
        slots = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.float32).view(2, len(peers) + 1, size)
        self._slots = [turn.unbind() for turn in slots]
        self._signals, self._peers = open(signals, "rb", buffering=0), peers  # noqa: SIM115
        self._spins = len(peers) < len(os.sched_getaffinity(0))
        self.inputs: Sequence[Tensor] = [turn[dist.get_rank()] for turn in self._slots]
        self.total = torch.zeros(size)

    def add_up(self, turn: int) -> None:
        for peer in self._peers:
            os.write(peer, b".")
        self._await_peers()
        first, second, *others = self._slots[turn]
        torch.add(first, second, out=self.total)
        for each in others:
            self.total.add_(each)

    def _await_peers(self) -> None:
        """A peer may be one exchange ahead, but only once it has heard from all in this one."""
        awaited, until = len(self._peers), time.perf_counter() + (_SPIN_SECONDS if self._spins else 0)
        while awaited := awaited - len(self._signals.read(awaited) or b""):
            if time.perf_counter() < until:
                os.sched_yield()
            else:
                (poll := select.poll()).register(self._signals, select.POLLIN)
                poll.poll()


def connect(size: int) -> SharedMemorySum | None:
    """Every rank must call it. None on all if one cannot reach the others' files, as on macOS."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if not hasattr(os, "memfd_create") or world_size > MOST_RANKS:
        return None
    own, (signals, keeps_open) = os.memfd_create("mnist-gradients"), os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    os.ftruncate(own, 2 * world_size * size * 4)
    files = torch.zeros(world_size, 3, dtype=torch.int64)
    files[rank] = torch.tensor([os.getpid(), own, keeps_open])
    dist.all_reduce(files)
    rows, made = files.tolist(), None
    with suppress(OSError):
        memory = os.open(f"/proc/{rows[0][0]}/fd/{rows[0][1]}", os.O_RDWR)
        # For reading too, or a peer's death would be an error here before its supervisor has said why.
        peers = [os.open(f"/proc/{pid}/fd/{pipe}", os.O_RDWR) for pid, _, pipe in rows if pid != os.getpid()]
        made = SharedMemorySum(size, memory, signals, peers)
    dist.all_reduce(failures := torch.tensor([int(made is None)]))
    return None if failures else made
