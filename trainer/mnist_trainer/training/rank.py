"""The life of one rank, from its fork to its last words."""

import contextlib
import faulthandler
import functools
import gc
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_api.result import Result
from mnist_api.worker import Report
from mnist_runtime.channel import RankChannel
from mnist_supervisor import host
from mnist_supervisor.causes import explain, report
from mnist_supervisor.zygote import RankSlot
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.dataset import DataSet, describe_shape, invalid_data
from mnist_trainer.data.streaming.pictures import Pictures
from mnist_trainer.engines.stopwatch import Stopwatch
from mnist_trainer.models.faults import fault_of_step
from mnist_trainer.recipe.deepspeed_config import parse_deepspeed_config
from mnist_trainer.recipe.schedules import warmup_steps
from mnist_trainer.training import ending
from mnist_trainer.training.device import device_name, gpu_uuid, open_device
from mnist_trainer.training.group import Group
from mnist_trainer.training.loop import train
from mnist_trainer.training.resume import ResumePlan, plan_start
from mnist_trainer.training.run import Run, fetch_pretrained, prepare, try_model

log = logging.getLogger(__name__)
_HISTORY_SECONDS = 2


def run_rank(config: TrainerConfig, slot: RankSlot, data: DataSet) -> None:
    """Never returns. A rank stays until it is killed, so its peers hear of a failure before they feel it."""
    host.name_process(f"mnist-rank-{slot.rank}")
    os.environ.update(RANK=str(slot.rank), LOCAL_RANK=str(slot.local_rank), WORLD_SIZE=str(config.world_size))
    os.environ["LOCAL_WORLD_SIZE"] = str(config.local_world_size)
    faulthandler.enable()
    signal.signal(signal.SIGTERM, lambda *_: setattr(slot.shared, "stop_requested", True))
    channel = RankChannel(slot.channel)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGINT})
    gc.enable()
    try:
        last_words = _live(config, slot, data, channel)
    except BaseException as error:
        last_words = explain(fault_of_step(error) or error, config.describe(slot.rank), config)
        _say(last_words, channel)
        threading.Event().wait()  # in here, where the traceback keeps the connections to the peers open
    if last_words:
        _say(last_words, channel)
    channel.on_pulse = [lambda: setattr(slot.shared, "waiting", True)]
    slot.shared.waiting = True
    threading.Event().wait()


def _say(last_words: Report, channel: RankChannel) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    channel.tell("ended", report=last_words.to_json())


def _live(config: TrainerConfig, slot: RankSlot, data: DataSet, channel: RankChannel) -> Report | None:
    shared, threads = slot.shared, int(os.environ["OMP_NUM_THREADS"])
    torch.set_num_threads(threads)
    # Activations of pictures are so large that keeping them all would take much more memory.
    host.keep_freed_memory(largest_megabytes=16 if data.streamed else 32)
    device = open_device(config, slot.local_rank)
    os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else slot.local_rank)
    hardware = device_name(device) or f"{threads} CPU thread{'s' * (threads > 1)}"
    log.info("rank %d of %d is process %d, on %s", slot.rank, config.world_size, os.getpid(), hardware)
    group = Group(
        rank=slot.rank, world_size=config.world_size, device=device, stopwatch=Stopwatch(device, shared)
    )
    if device.type == "cuda":
        channel.on_pulse = [group.stopwatch.look_at_device]
    group.connect(config, channel.ask("meeting"))

    shared.enter("Preparing")
    if group.share(data.fingerprint) != data.fingerprint:
        raise invalid_data(
            f"{config.describe(slot.rank)} has read other data than rank 0: "
            "give every worker the same files, or make the factory repeatable"
        )
    vet = functools.partial(try_model, data=data)
    fetch = functools.partial(fetch_pretrained, data=data, config=config)
    found = plan_start(config, data.fingerprint, channel.ask, vet, fetch) if slot.rank == 0 else None
    plan: ResumePlan | Result = group.share(found)
    if isinstance(plan, Result):
        shared.step = shared.total_steps = plan.steps
        shared.epoch = shared.total_epochs = plan.epochs
        shared.loss, shared.accuracy = plan.train_loss, plan.accuracy
        return ending.conclude(config, plan) if slot.rank == 0 else None
    # Under a launcher a worker has a supervisor for each rank, and one of them stores the log.
    ships_log = config.mode != "launcher" or slot.local_rank == 0
    channel.tell("ready", folder=plan.folder if ships_log else None, gpu=gpu_uuid(device))
    run = prepare(config, plan, data, group=group, shared=shared, channel=channel)
    if slot.rank == (config.ranks[0] if config.mode == "pod" else 0):
        _announce(config, plan, run)
    del found, plan  # they hold the bytes of the first weights
    group.count(True)  # the watch for stalls begins when the slowest rank is ready

    try:
        finished = train(run)
        last_words = (
            ending.finish(config, run, channel) if finished else ending.interrupt(config, run, channel)
        )
    except TrainingError as error:
        # Rank 0 has met it too and has the curve that led to it, and the first to speak ends the run.
        if error.reason == Reason.NON_FINITE_LOSS and slot.rank and config.folder:
            time.sleep(_HISTORY_SECONDS)
        raise
    if config.mode != "launcher":
        return last_words
    with contextlib.suppress(RuntimeError):  # a launcher may end all ranks as soon as one has exited
        group.count(True)
    if finished:
        return last_words or report(Reason.COMPLETED, f"rank {slot.rank} is done")
    return last_words or report(Reason.INTERRUPTED, f"rank {slot.rank} did so at step {shared.step}")


def _announce(config: TrainerConfig, plan: ResumePlan, run: Run) -> None:
    settings, stage, passes = run.settings, run.resolution.zero_stage, run.resolution.accumulation
    engine = "DDP" if stage is None else f"DeepSpeed ZeRO {stage}"
    log.info(
        f"training {settings.model} for {run.order.total_steps} steps of {settings.global_batch_size} images"
        f"{f' in {passes} passes' if passes > 1 else ''}, with {engine}, in {run.precision}, "
        f"on {config.world_size} process{'es' * (config.world_size > 1)}"
    )
    if isinstance(run.data.train.images, Pictures):
        log.info("the model gets each image as %s", describe_shape(run.data.input_shape))
    if (rise := warmup_steps(settings.optimizer, total := run.order.total_steps)) >= total:
        log.warning(
            f"the warm-up of {rise} steps outlasts the run, so the rate never reaches its peak: shorten it"
        )
    if ignored := parse_deepspeed_config(settings.deepspeed_config).ignored:
        log.info("ignoring what has no effect on a recipe's run: %s", ", ".join(ignored))
    if stage is None and "zero_optimization" in settings.deepspeed_config:
        log.info("zero_optimization of recipe.deepspeedConfig has no effect until the engine is deepspeed")
    log.info(f"the run's folder is {plan.folder}" if plan.folder else "no storage, so nothing is saved")
    gpus_unsaid = config.mode != "pod" and "gpus_per_worker" not in config.spec.model_fields_set
    if gpus_unsaid and Path("/dev/nvidiactl").exists():
        log.info("this machine has a GPU, which is not used: pass --gpus-per-worker, or --no-cuda")
    if plan.checkpoint:
        source = f" of {plan.borrowed_from}" if plan.borrowed_from else ""
        log.info("resumed from step %d%s", plan.checkpoint.step, source)
