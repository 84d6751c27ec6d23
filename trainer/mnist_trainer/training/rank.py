"""The life of one rank, from its fork to its end."""

import contextlib
import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import torch

from mnist_runtime.divergence import Fault
from mnist_runtime.session import Session
from mnist_supervisor import host
from mnist_trainer.config import TrainerConfig
from mnist_trainer.data.dataset import DataSet, describe_shape, invalid_data
from mnist_trainer.data.streaming.pictures import Pictures
from mnist_trainer.models.faults import describe_failure, fault_of_step
from mnist_trainer.recipe.deepspeed_config import parse_deepspeed_config
from mnist_trainer.recipe.schedules import warmup_steps
from mnist_trainer.training import ending
from mnist_trainer.training.checkpoints import DivergedError
from mnist_trainer.training.device import device_name, open_device
from mnist_trainer.training.group import Group
from mnist_trainer.training.loop import train
from mnist_trainer.training.resume import ResumePlan, plan_start
from mnist_trainer.training.run import RecipeRun

log = logging.getLogger(__name__)


def run_rank(config: TrainerConfig, data: DataSet, channel: Path, rank: int, local_rank: int) -> None:
    """Never returns. A rank stays until it is killed, so its peers hear of a failure before they feel it."""
    faulthandler.enable()
    session = Session(channel)
    signal.signal(signal.SIGTERM, lambda *_: setattr(session.shared, "stop_requested", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGINT})
    gc.enable()
    try:
        group = _connect(config, data, session, rank, local_rank)
        run = _start(config, data, session, group)  # held to the end, with its connections to the peers
        _train(run)
    except DivergedError as error:
        session.report_divergence(Fault(*error.args))
    except BaseException as error:
        _say(session, "raised", pid=os.getpid(), error=describe_failure(fault_of_step(error) or error))
        threading.Event().wait()  # in here, where the traceback keeps the connections to the peers open
    session.look_for_work = lambda: setattr(session.shared, "waiting", True)
    session.shared.waiting = True
    _say(session, "done")
    threading.Event().wait()


def _say(session: Session, kind: str, **fields: object) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    session.channel.tell(kind, **fields)


def _connect(config: TrainerConfig, data: DataSet, session: Session, rank: int, local_rank: int) -> Group:
    torch.set_num_threads(threads := int(os.environ["OMP_NUM_THREADS"]))
    # Activations of pictures are so large that keeping them all would take much more memory.
    host.keep_freed_memory(largest_megabytes=16 if data.streamed else 32)
    device = open_device(config, local_rank)
    os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else local_rank)
    hardware = device_name(device) or f"{threads} CPU thread{'s' if threads > 1 else ''}"
    log.info("rank %d of %d is process %d, on %s", rank, config.world_size, os.getpid(), hardware)
    group = Group(rank=rank, world_size=config.world_size, device=device, shared=session.shared)
    if device.type == "cuda":
        session.look_for_work = group.stopwatch.look_at_device
    group.connect(config, session.channel.ask("loop")["meeting"])
    return group


def _start(config: TrainerConfig, data: DataSet, session: Session, group: Group) -> RecipeRun:
    session.shared.enter("Preparing")
    if group.share(data.fingerprint) != data.fingerprint:
        raise invalid_data(
            f"{config.describe(group.rank)} has read other data than rank 0: "
            "give every worker the same files, or make the factory repeatable"
        )
    plan = group.share(plan_start(config, data, session.channel.ask) if group.rank == 0 else None)
    session.channel.tell("ready", folder=plan.folder)
    run = RecipeRun(config, plan, data, group=group, session=session)
    if group.rank == (config.ranks[0] if config.mode == "pod" else 0):
        _announce(config, plan, run)
    return run


def _train(run: RecipeRun) -> None:
    run.group.count(True)  # the watch for stalls begins when the slowest rank is ready
    (ending.finish if train(run) else ending.interrupt)(run)
    if run.config.mode == "launcher":
        with contextlib.suppress(RuntimeError):  # a launcher may end all ranks as soon as one has exited
            run.group.count(True)


def _announce(config: TrainerConfig, plan: ResumePlan, run: RecipeRun) -> None:
    settings, stage, passes = run.settings, run.resolution.zero_stage, run.resolution.accumulation
    engine = "DDP" if stage is None else f"DeepSpeed ZeRO {stage}"
    log.info(
        f"training {settings.model} for {run.order.total_steps} steps of {settings.global_batch_size} images"
        f"{f' in {passes} passes' if passes > 1 else ''}, with {engine}, in {run.classifier.precision}, "
        f"on {config.world_size} process{'es' if config.world_size > 1 else ''}"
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
