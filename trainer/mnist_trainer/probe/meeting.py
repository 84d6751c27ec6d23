"""The rendezvous. It has no timeout: only the plugin can tell a slow image pull from a dead node."""

import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from mnist_api.check import Message
from mnist_api.names import POD_IP_VARIABLE
from mnist_supervisor import host
from mnist_trainer.config import TrainerConfig

TIMEOUT = timedelta(minutes=3)
"""For a collective."""


def meet(config: TrainerConfig, rank: int) -> None:
    """The default group is gloo's even on GPUs, so that the ranks can still talk when NCCL is slow."""
    name, port = config.master
    address = os.environ.get(POD_IP_VARIABLE, "127.0.0.1")
    host.prefer_interface(address)
    # Worker 0 must not need DNS to find itself.
    master = address if rank == 0 else _reach(address if config.worker == 0 else name, port)
    store = TCPStore(master, port, is_master=rank == 0, timeout=TIMEOUT, wait_for_workers=False)
    store.set(f"here/{rank}", "")
    if rank == 0:
        _await_all_ranks(config, store)
        store.set("met", "")
    while not store.check(["met"]):
        time.sleep(0.1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=config.world_size, timeout=TIMEOUT)


def _reach(name: str, port: int) -> str:
    while True:
        try:
            with socket.create_connection((name, port), timeout=3) as connection:
                return str(connection.getpeername()[0])
        except OSError:
            time.sleep(0.25)


def _await_all_ranks(config: TrainerConfig, store: TCPStore) -> None:
    absent, told = list(range(config.world_size)), None
    while told != []:
        absent = [rank for rank in absent if not store.check([f"here/{rank}"])]
        if (workers := sorted(set(map(config.worker_of, absent)))) != told:
            print(Message(missing_workers=workers).line(), flush=True)
            told = workers
        time.sleep(0.1)
