"""Loops with steps(), in the ways that people write them for a GPU."""

import copy
import functools
import os

import torch
import torch.distributed as dist
from common import (
    BATCH,
    DEVICE,
    KIND,
    RANK,
    RANKS,
    STEPS,
    be_deterministic,
    loss_of,
    network,
    tell_weights,
    tick,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import mnist_runtime as run

ON_GPU = DEVICE == "cuda"


def loader_of(*shape, **options):
    rows = torch.randn(10 * BATCH * RANKS, *shape, generator=torch.Generator().manual_seed(0))
    return DataLoader(rows, BATCH, sampler=DistributedSampler(rows), pin_memory=ON_GPU, **options)


def train(model, loss_of=loss_of, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.001, **options)
    for _, rows in run.steps(loader_of(8), max_steps=STEPS):
        tick()
        optimizer.zero_grad()
        (loss := loss_of(model, rows.to(DEVICE, non_blocking=True))).backward()
        optimizer.step()
        run.log(loss=loss)
    tell_weights(model)


def fp16():
    """A ResNet with a scaler that skips its first steps, a moving average, and noise from a generator."""
    from torchvision.models import resnet18

    net = resnet18(num_classes=3).to(DEVICE, memory_format=torch.channels_last)
    net.avgpool = nn.Identity()  # whose backward pass has no deterministic kernel
    model, average = DistributedDataParallel(net), copy.deepcopy(net).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.001, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**18, growth_factor=1.3, growth_interval=3)
    noise, total = torch.Generator(DEVICE).manual_seed(RANK), torch.zeros((), device=DEVICE)
    for _, pictures in run.steps(loader_of(3, 32, 32, num_workers=1), max_steps=STEPS):
        tick()
        noisy = pictures.to(DEVICE, non_blocking=True) + torch.rand(3, 1, 1, device=DEVICE, generator=noise)
        with torch.autocast(DEVICE, torch.float16):
            loss = (model(noisy).float() - total.tanh()).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total += loss.detach() / 100
        torch._foreach_lerp_([*average.parameters()], [each.detach() for each in net.parameters()], 0.1)
        run.log(loss=loss)
    tell_weights(model, average)


def large():
    train(DistributedDataParallel(network(4096).to(DEVICE)), fused=True)


def fsdp2(width=4096, **options):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = network(width), dist.init_device_mesh(DEVICE, (RANKS,))
    for each in (model[3], model):
        fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16), **options)
    train(model)


def fsdp2_offloaded():
    from torch.distributed.fsdp import CPUOffloadPolicy

    fsdp2(32, offload_policy=CPUOffloadPolicy(pin_memory=ON_GPU))


def fsdp1(**options):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([nn.Linear])
    train(FullyShardedDataParallel(network(), auto_wrap_policy=policy, device_id=0, **options))


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(DEVICE)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train(parallelize_module(model, dist.init_device_mesh(DEVICE, (RANKS,)), plan))


def compiled():
    """torch replays it as a CUDA graph from its third call on, so a resume takes other steps eagerly."""
    train(torch.compile(network().to(DEVICE), mode="reduce-overhead"))


def captured():
    """The whole step is one CUDA graph, which holds the addresses of the optimizer's state."""
    model, given = network().to(DEVICE), torch.zeros(BATCH, 8, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=ON_GPU)

    def take_step():
        optimizer.zero_grad()
        (loss := loss_of(model, given)).backward()
        optimizer.step()
        return loss.detach()

    loss, replay = torch.zeros(()), take_step
    if ON_GPU:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            take_step()
        with torch.cuda.graph(graph, stream=side):
            loss = take_step()
        replay = graph.replay
    for _, rows in run.steps(loader_of(8), max_steps=STEPS):
        tick()
        given.copy_(rows)
        replay()
        run.log(loss=loss)
    tell_weights(model)


def own_stream():
    """It trains on a stream of its own, on which the device lags behind the host."""

    def slow_loss(model, rows):
        torch.cuda._sleep(5 * 10**7)
        return loss_of(model, rows)

    model = network(4096).to(DEVICE)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(model, slow_loss)


def default_device():
    torch.set_default_device(DEVICE)
    model, table = DistributedDataParallel(network(4096)), torch.randn(100, 8)
    optimizer = torch.optim.AdamW(model.parameters(), 0.001)
    for _ in run.steps(range(STEPS)):
        tick()
        optimizer.zero_grad()
        (loss := loss_of(model, table[torch.randint(100, (BATCH,))])).backward()
        optimizer.step()
        run.log(loss=loss)
    tell_weights(model)


def unordered(*, forgets=False):
    """Its kernels add in no fixed order. If it `forgets`, its rate hangs on a count that is not kept."""
    torch.use_deterministic_algorithms(False)

    def scattered_loss(model, rows):
        os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
        many = rows.repeat(4096, 1) * torch.rand(4096 * BATCH, 1, device=DEVICE)
        sums = torch.zeros_like(rows).index_add(0, torch.arange(len(many), device=DEVICE) % BATCH, many)
        with torch.autocast(DEVICE, torch.bfloat16):
            return loss_of(model, sums / 2048) * (calls if forgets else 1)

    train(DistributedDataParallel(network(256).to(DEVICE)), scattered_loss)


fsdp1_original = functools.partial(fsdp1, use_orig_params=True)
forgetful = functools.partial(unordered, forgets=True)

be_deterministic()
dist.init_process_group("nccl" if ON_GPU else "gloo")
torch.manual_seed(0)
globals()[KIND]()
dist.destroy_process_group()
