"""Each function is a script for several ranks."""

import faults
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from toy import EPOCHS, adam, begin, hand_in, learn, loss_of, network

import mnist_runtime as run


def tables_that_differ_in_a_few_rows():
    loader, table = begin(), nn.Embedding(50_000, 4, sparse=True)
    optimizer, rows = torch.optim.SparseAdam(table.parameters(), 0.1), torch.tensor([1001, 31_337])
    for _, (x, _) in run.steps(loader, epochs=EPOCHS):
        faults.tick()
        optimizer.zero_grad()
        (table(rows[dist.get_rank()]) - x).square().sum().backward()
        optimizer.step()
    hand_in(rows=table(rows), moments=optimizer.state[table.weight]["exp_avg"][rows])


def pipeline_stages_of_the_same_shape():
    loader, stage = begin(), nn.Linear(4, 4)
    optimizer = adam(stage)
    for _, (x, _) in run.steps(loader, epochs=EPOCHS):
        faults.tick()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            dist.send((hidden := stage(x)).detach(), 1)
            dist.recv(gradient := torch.empty_like(x), 1)
            hidden.backward(gradient)
        else:
            dist.recv(hidden := torch.empty_like(x), 0)
            (stage(hidden.requires_grad_()) - x).square().mean().backward()
            dist.send(hidden.grad, 0)
        optimizer.step()
    hand_in(stage=stage, optimizer=optimizer)


def zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    loader, model = begin(), DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
    for _, batch in run.steps(loader, epochs=EPOCHS):
        learn(model, optimizer, batch)
        schedule.step()
    hand_in(weights=nn.utils.parameters_to_vector(model.parameters()).tolist())


def fully_sharded_data_parallel():
    from torch.distributed.fsdp import FullyShardedDataParallel

    loader, model = begin(), FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    optimizer = adam(model)
    for _, batch in run.steps(loader, epochs=EPOCHS):
        learn(model, optimizer, batch)
    hand_in(output=model(torch.eye(4)))


def _deepspeed(stage, **config):
    import deepspeed

    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False  # needs a compiler
    loader, model = begin(), nn.Sequential(nn.Linear(4, 4).requires_grad_(False), network())
    buckets = {"reduce_bucket_size": 1024, "allgather_bucket_size": 1024}
    engine, optimizer, _, schedule = deepspeed.initialize(
        model=model,
        model_parameters=list(model[1].parameters()),
        config={
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 2,
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 10}},
            "zero_optimization": {"stage": stage, **buckets},
            **config,
        },
    )
    dtype = model[0].weight.dtype
    for _, batch in run.steps(loader, epochs=EPOCHS):
        engine.backward(loss_of(engine, [each.to(dtype) for each in batch]))
        engine.step()
    with torch.no_grad():
        output = engine(torch.eye(4, dtype=dtype))
    hand_in(output=output, schedule=schedule, rate=optimizer.param_groups[0]["lr"], steps=engine.global_steps)


def deepspeed_zero_1():
    _deepspeed(1)


def deepspeed_zero_2():
    _deepspeed(2, bf16={"enabled": True})


def deepspeed_zero_3():
    _deepspeed(3)
