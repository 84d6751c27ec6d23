"""The life of one rank of a check."""

import os
import signal
import threading
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from typing import Any, TypeVar

import torch.distributed as dist

from mnist_api.check import NODE_VARIABLE, Message, Reading
from mnist_api.model import Json
from mnist_api.reasons import Reason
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
    config: TrainerConfig,
    data: DataSet,
    rank: int,
    met: Event,
    supervisor: Connection,
    *,
    seconds: float,
    batch_size: int,
) -> None:
    """Never returns. A rank stays until it is killed, so that its own failure is heard before its echoes."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    local_rank, hardware = rank - config.ranks[0], None
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank))
    stuck = f"{config.describe(rank)} gave up on connecting to its peers: check the network"
    try:
        device = open_device(config, local_rank)
        hardware = Hardware(device, lambda: supervisor.send({"reason": Reason.PEER_LOST, "message": stuck}))
        load = Load(config, data, hardware, rank=rank, batch_size=batch_size)
        meet(config, rank)
        met.set()
        supervisor.send(_measure(config, rank, hardware, load, seconds))
    except BaseException as error:
        warning = hardware and hardware.last_warning()
        supervisor.send(describe_failure(error) | {"detail": f"; NCCL says: {warning}" if warning else ""})
        threading.Event().wait()  # in here, where the traceback keeps the connections to the peers open
    threading.Event().wait()


def _measure(config: TrainerConfig, rank: int, hardware: Hardware, load: Load, seconds: float) -> Json:
    node = os.environ[NODE_VARIABLE]
    links = measure_links(hardware, _of_all(node))
    result = load.train(seconds)
    assert result.weights_sha256
    reading = Reading(
        node=node,
        worker=config.worker,
        local_rank=rank - config.ranks[0],
        device=hardware.name,
        uuid=hardware.uuid,
        driver=hardware.driver,
        steps=result.steps,
        compute_seconds=load.compute_seconds,
        weights=result.weights_sha256,
        gradients=load.own_gradients(),  # last, while the device is hot
        non_finite_step=load.non_finite_step,
        links=links,
    )
    readings = _of_all(reading)
    if rank == 0:
        for each in readings:
            print(Message(reading=each).line(), flush=True)
    dist.barrier()  # or a worker that is done would hang up on one that is not
    return {
        "reason": Reason.COMPLETED,
        "message": f"measured {len(readings)} devices",
        "result": None if rank else result,
    }


def _of_all(own: _T) -> list[_T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values
