"""The ranks of one start, and the few things that they say to each other outside an engine."""

import os
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json
from mnist_api.reasons import Reason
from mnist_runtime.state import SharedRankState
from mnist_supervisor import host
from mnist_trainer.config import TrainerConfig
from mnist_trainer.engines.collectives import copy_from_rank_0
from mnist_trainer.engines.stopwatch import NO_TIMEOUT, Stopwatch
from mnist_trainer.training.rendezvous_store import RendezvousStore

_T = TypeVar("_T")


def _follow_launcher(config: TrainerConfig) -> None:
    """torch and DeepSpeed read torchrun's variables, so every launcher's are put in those terms."""
    os.environ.update(MASTER_ADDR=config.master[0], MASTER_PORT=str(config.master[1]))
    if config.local_world_size == config.world_size or config.master[0].startswith("127."):
        host.prefer_interface("127.0.0.1")
    # DeepSpeed wants it equal to LOCAL_RANK, which is 0 for every rank that sees only its own GPU.
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)


def _blame_launch(config: TrainerConfig, error: str) -> None:
    if "EADDRINUSE" in error:
        message = f"rank 0 cannot listen on port {config.master[1]}, which is in use: set another MASTER_PORT"
        raise invalid_config(message) from None
    if "Duplicate GPU" in error or "using the same GPU" in error:  # before NCCL 2.30, and since
        message = "two ranks were given the same GPU: start at most one rank for each GPU of a machine"
        raise TrainingError(Reason.GPU_UNAVAILABLE, message) from None


class Group:
    def __init__(self, *, rank: int, world_size: int, device: torch.device, shared: SharedRankState) -> None:
        self.rank, self.world_size, self.device, self.shared = rank, world_size, device, shared
        self.stopwatch = Stopwatch(device, shared)

    def connect(self, config: TrainerConfig, meeting: Json) -> None:
        """`meeting` is the supervisor's word that all workers have come, and where."""
        if self.world_size == 1 and config.spec.engine == "ddp":
            return
        on_gpu = self.device.type == "cuda"
        if not on_gpu and self.world_size > 1:
            host.take_turns()
        store: Store | None = None
        if config.mode == "launcher":
            _follow_launcher(config)
        else:
            host.prefer_interface(meeting["own_address"])
            # Kept here, because torch holds only the C++ half of a store that is written in Python.
            self._rendezvous = RendezvousStore(tuple(meeting["server"]), meeting["token"])
            store = self._rendezvous.native(self.rank, NO_TIMEOUT) if on_gpu else self._rendezvous
        try:
            with self.stopwatch.waiting():
                dist.init_process_group(
                    "nccl" if on_gpu else "gloo",
                    store=store,
                    rank=self.rank,
                    world_size=self.world_size,
                    timeout=NO_TIMEOUT,
                    # It connects at once. DeepSpeed has seen that crash with a single rank.
                    device_id=self.device if on_gpu and self.world_size > 1 else None,
                )
        except RuntimeError as error:
            if config.mode == "launcher":
                _blame_launch(config, str(error))
            raise

    def on_device(self, *numbers: float) -> Tensor:
        """Without waiting, so that the host blocks only where it says it does."""
        return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(self.device, non_blocking=True)

    def sum(self, values: Tensor) -> list[float]:
        """Over all ranks. The host waits for the device here, so this is not for every step."""
        return self.sum_on_host(values).tolist()

    def sum_on_host(self, values: Tensor) -> Tensor:
        if self.world_size == 1:
            return values.cpu()
        with self.stopwatch.waiting():
            dist.all_reduce(values)
            return values.cpu()

    def count(self, holds: bool) -> int:
        """For how many ranks it holds."""
        return round(self.sum(torch.tensor([float(holds)], device=self.device))[0])

    def share(self, value: _T | None) -> _T:
        """Rank 0's."""
        values = [value]
        if self.world_size > 1:
            with self.stopwatch.waiting():
                dist.broadcast_object_list(values, src=0, device=self.device)
        assert values[0] is not None
        return values[0]

    def gather(self, value: _T) -> list[_T]:
        """Every rank's on rank 0, and nothing on the others."""
        values = [value] * self.world_size if self.rank == 0 else None
        with self.stopwatch.waiting():
            dist.gather_object(value, values, dst=0)
        return values or []

    def share_in_place(self, tensors: list[Tensor]) -> None:
        if tensors and self.world_size > 1:
            with self.stopwatch.waiting():
                copy_from_rank_0(tensors)
