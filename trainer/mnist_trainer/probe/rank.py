"""The life of one rank of a check."""

import gc
import os
import threading
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from mnist_api.check import NODE_VARIABLE, Message, Reading
from mnist_api.model import Json
from mnist_api.reasons import Reason
from mnist_runtime.channel import RankChannel
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.dataset import DataSet
from mnist_trainer.models.faults import describe_failure
from mnist_trainer.probe.hardware import Hardware
from mnist_trainer.probe.links import measure_links
from mnist_trainer.probe.load import Load
from mnist_trainer.probe.meeting import meet
from mnist_trainer.training.device import open_device

_T = TypeVar("_T")


def run_rank(
    config: TrainerConfig, data: DataSet, seconds: float, batch_size: int, folder: Path, rank: int, local: int
) -> None:
    """Never returns. A rank stays until it is killed, so that its own failure is heard before its echoes."""

    def fail(error: Json, detail: str = "") -> None:
        channel.tell("raised", pid=os.getpid(), error=error, detail=detail)

    def look_for_stop() -> None:
        if channel.shared.stop_requested:  # there is nothing to save
            fail({"reason": Reason.INTERRUPTED, "message": "did so"})

    def gave_up(what: str) -> Json:
        message = f"{config.describe(rank)} gave up on {what}: check the network"
        return {"reason": Reason.PEER_LOST, "message": message}

    gc.enable()
    channel, hardware = RankChannel(folder, look_for_stop), None
    try:
        hardware = Hardware(open_device(config, local), lambda: fail(gave_up("connecting to its peers")))
        if hardware.on_gpu:  # NCCL's watchdog aborts the ranks that wait, not the one that they wait for
            channel.tell("may_abort", error=gave_up("an all-reduce"))
        load = Load(config, data, hardware, rank=rank, batch_size=batch_size)
        meet(config, channel, rank)
        channel.shared.enter("Training")
        _measure(config, rank, hardware, load, seconds)
        # The supervisor makes the run's result of these.
        channel.shared.step, channel.shared.accuracy = load.steps, load.accuracy
        channel.shared.compute_seconds = load.steps * load.compute_seconds
        channel.tell("done")
    except BaseException as error:
        warning = hardware and hardware.last_warning()
        fail(describe_failure(error), f"; NCCL says: {warning}" if warning else "")
        threading.Event().wait()  # in here, where the traceback keeps the connections to the peers open
    threading.Event().wait()


def _measure(config: TrainerConfig, rank: int, hardware: Hardware, load: Load, seconds: float) -> None:
    node = os.environ[NODE_VARIABLE]
    links = measure_links(hardware, _of_all(node))
    load.train(seconds)
    reading = Reading(
        node=node,
        worker=config.worker,
        local_rank=rank - config.ranks[0],
        device=hardware.name,
        uuid=hardware.uuid,
        driver=hardware.driver,
        steps=load.steps,
        compute_seconds=load.compute_seconds,
        weights=load.own_weights(),
        gradients=load.own_gradients(),  # last, while the device is hot
        non_finite_step=load.non_finite_step,
        links=links,
    )
    readings = _of_all(reading)
    if rank == 0:
        for each in readings:
            print(Message(reading=each).line(), flush=True)
    dist.barrier()  # or a worker that is done would hang up on one that is not


def _of_all(own: _T) -> list[_T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values
