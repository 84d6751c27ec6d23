"""One DDP script on two ranks, with the few lines that each way of recovering asks for.

It runs for as long as it is left to, and appends a line to LOG for each step of each rank.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
import zlib
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS, STEP_SECONDS, BATCH = 2, 0.1, 16
# About the best for a crash a minute, by Young's rule: sqrt(2 * 60 s * the time of a save, 10 or 30 ms).
STEPS_BETWEEN_SAVES, STEPS_BETWEEN_REPORTS = 10, 20
STEPS_BETWEEN_CHECKSUMS = 10


def build(rank):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(32_000, 64), torch.randint(10, (32_000,)))
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return model, optimizer, DataLoader(data, BATCH, sampler=DistributedSampler(data, RANKS, rank))


def batches(loader, done=0):
    """Numbered from 1. Those of the steps that are `done` are passed over without being loaded."""
    first_epoch, skipped = divmod(done, len(loader))
    for epoch in itertools.count(first_epoch):
        loader.sampler.set_epoch(epoch)
        rest = DataLoader(loader.dataset, BATCH, sampler=list(loader.sampler)[skipped * BATCH :])
        yield from enumerate(rest, epoch * len(loader) + skipped + 1)
        skipped = 0


def learn(model, optimizer, batch):
    began = time.time()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    return began


def end_step(log, model, rank, step, began, ranks=RANKS):
    """Sleeps for the rest of the step, as a host does while its GPU works. `ranks` took part in it."""
    checksum = None
    if rank == 0 and step % STEPS_BETWEEN_CHECKSUMS == 0:
        checksum = zlib.crc32(nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
    with log.open("a") as lines:
        time.sleep(max(0, began + STEP_SECONDS - time.time()))
        lines.write(json.dumps([rank, os.getpid(), step, began, time.time(), ranks, checksum]) + "\n")


def state_of(model, optimizer, step=0):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}


def restore(model, optimizer, state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def plain(log):
    dist.init_process_group("gloo")
    model, optimizer, loader = build(rank := dist.get_rank())
    model = nn.parallel.DistributedDataParallel(model)
    for step, batch in batches(loader):
        end_step(log, model, rank, step, learn(model, optimizer, batch))


def with_steps(log):
    import mnist_runtime as run

    dist.init_process_group("gloo")
    model, optimizer, loader = build(rank := dist.get_rank())
    model = nn.parallel.DistributedDataParallel(model)
    for done, batch in run.steps(loader, epochs=10_000):
        end_step(log, model, rank, done + 1, learn(model, optimizer, batch))


def with_ft_launcher(log):
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    dist.init_process_group("gloo")
    model, optimizer, loader = build(rank := dist.get_rank())
    model = nn.parallel.DistributedDataParallel(model)
    monitor, saved = RankMonitorClient(), log.with_name("saved.pt")
    monitor.init_workload_monitoring()
    for step, batch in batches(loader, restore(model, optimizer, torch.load(saved)) if saved.exists() else 0):
        end_step(log, model, rank, step, learn(model, optimizer, batch))
        monitor.send_heartbeat()
        if rank == 0 and step % STEPS_BETWEEN_SAVES == 0:
            torch.save(state_of(model, optimizer, step), aside := saved.with_suffix(".new"))
            aside.replace(saved)


def with_ray(log):
    import ray.train.torch

    def train():
        model, optimizer, loader = build(rank := ray.train.get_context().get_world_rank())
        model, done = ray.train.torch.prepare_model(model), 0
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                done = restore(model, optimizer, torch.load(Path(folder, "saved.pt")))
        for step, batch in batches(loader, done):
            end_step(log, model, rank, step, learn(model, optimizer, batch))
            if step % STEPS_BETWEEN_REPORTS == 0:
                checkpoint = None
                if rank == 0:
                    checkpoint = ray.train.Checkpoint.from_directory(folder := tempfile.mkdtemp())
                    torch.save(state_of(model, optimizer, step), Path(folder, "saved.pt"))
                ray.train.report({}, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC)

    ray.init(address="local", num_cpus=RANKS, include_dashboard=False, object_store_memory=100 << 20)
    settings = ray.train.RunConfig(
        storage_path=str(log.parent),
        failure_config=ray.train.FailureConfig(max_failures=-1),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
    )
    scaling = ray.train.ScalingConfig(num_workers=RANKS)
    ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=settings).fit()


def with_torchft(log):
    """Each rank is a replica group of its own. One that comes back gets its state from the other."""
    import torchft

    class Replicated(torchft.DistributedDataParallel):
        @staticmethod
        def _comm_hook(state, bucket):
            """torchft's own fails an assertion if the peer dies within an all-reduce, and both start anew."""
            state.allreduce(bucket.buffer()).wait()
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

    network, inner_optimizer, loader = build(rank := int(os.environ["REPLICA_GROUP_ID"]))
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        min_replica_size=1,
        state_dict=lambda: state_of(network, inner_optimizer),
        load_state_dict=lambda state: restore(network, inner_optimizer, state),
        replica_id=f"replica-{rank}",
        init_sync=False,  # as its docs advise for weights from one seed
    )
    model = Replicated(manager, network)
    optimizer = torchft.Optimizer(manager, inner_optimizer)
    log.with_name(f"ready-{rank}").touch()
    while len(list(log.parent.glob("ready-*"))) < RANKS:  # or the quicker would take the first steps alone
        time.sleep(0.01)
    for _, batch in batches(loader):
        before = manager.current_step()
        began = learn(model, optimizer, batch)
        if manager.current_step() > before:  # or the step was dropped
            end_step(log, model, rank, manager.current_step(), began, manager.num_participants())


if __name__ == "__main__":
    ways = {each.__name__: each for each in (plain, with_steps, with_ft_launcher, with_ray, with_torchft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=ways)
    parser.add_argument("log", type=Path, metavar="LOG")
    arguments = parser.parse_args()
    ways[arguments.way](arguments.log)
