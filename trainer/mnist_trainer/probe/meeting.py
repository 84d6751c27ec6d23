"""The ranks' meeting. It has no timeout: only the plugin can tell a slow image pull from a dead node."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from mnist_api.check import Message
from mnist_runtime.channel import RankChannel
from mnist_supervisor import host
from mnist_trainer.config import TrainerConfig
from mnist_trainer.training.rendezvous_store import RendezvousStore

TIMEOUT = timedelta(minutes=3)
"""For a collective."""


def meet(config: TrainerConfig, channel: RankChannel, rank: int) -> None:
    """The default group is gloo's even on GPUs, so that the ranks can still talk when NCCL is slow."""
    if rank == 0:
        _await_workers(lambda: channel.ask("missing")["workers"])
    meeting = channel.ask("loop")["meeting"]
    host.prefer_interface(meeting["own_address"])
    rendezvous = RendezvousStore(tuple(meeting["server"]), meeting["token"])
    rendezvous.set(f"here/{rank}", "")
    if rank == 0:  # a worker may have come although one of its ranks hangs on its device
        workers = {f"here/{each}": config.worker_of(each) for each in range(config.world_size)}
        _await_workers(lambda: sorted({workers[key] for key in workers if not rendezvous.check([key])}))
        print(Message(missing_workers=[]).line(), flush=True)
    store = rendezvous.native(rank, TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=config.world_size, timeout=TIMEOUT)


def _await_workers(missing: Callable[[], list[int]]) -> None:
    """Tells the plugin who is missing, until nobody is."""
    told = None
    while workers := missing():
        if workers != told:
            print(Message(missing_workers=workers).line(), flush=True)
            told = workers
        time.sleep(0.1)
