"""A script with gigabytes of state, on two ranks. It prints the moments that benchmarks/large_state.py needs.

| --saver | does |
| --- | --- |
| steps | leaves all to mnist_runtime |
| async | calls `async_save` with a kept stager for so many `--saves`, and ends with a `torch.save` |
| load | loads that file, and takes one step |

With `--bare-copies` it only times saves. Each then has a quiet machine, and a bare copy right before it.
"""

import argparse
import json
import os
import time

import torch
import torch._dynamo  # which the optimizer would import, within what counts as building
import torch.distributed as dist
from torch import nn

_LAYER_BYTES = 4 * 2048 * 2048
_DEVICE = os.environ.get("DEVICE", "cpu")
_ON_GPU = _DEVICE == "cuda"
_PAUSE_SECONDS = 1  # after each save is stored, as they are far apart in a real run
_LONGEST_WAIT_SECONDS = 10


def tell(event, **figures):
    print(f"{json.dumps({'event': event, 'time': time.time(), **figures})}\n", end="", flush=True)


def meet():
    if _ON_GPU:
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


def build(flags):
    """With Adam, a layer that is trained takes three times its size."""
    units = round(flags.gigabytes * 1e9 / _LAYER_BYTES)
    frozen = round(units * flags.frozen)
    trained = max(1, (units - frozen) // 3) * (dist.get_world_size() if flags.fsdp else 1)
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, _DEVICE) for _ in range(frozen + trained)))
    for number, layer in enumerate(model):
        layer.requires_grad_(number * trained % len(model) < trained)
    if flags.fsdp:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(_DEVICE, (dist.get_world_size(),))
        for each in (*model, model):
            fully_shard(each, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model, torch.optim.Adam([each for each in model.parameters() if each.requires_grad], fused=True)


def train(model, optimizer, step=None):
    tell("step begins")
    optimizer.zero_grad()
    model(torch.randn(2, 2048, device=_DEVICE)).sum().backward()
    optimizer.step()
    meet()
    tell("step ends", step=step)


def copy_barely(model, optimizer, copies):
    """Times a copy of the state into tensors that it has had before. Returns those."""
    moments = (each for own in optimizer.state.values() for each in own.values())
    tensors = [getattr(each, "_local_tensor", each).detach() for each in (*model.parameters(), *moments)]
    copies = copies or [torch.zeros_like(each, device="cpu", pin_memory=_ON_GPU) for each in tensors]
    meet()
    began = time.perf_counter()
    for copy, each in zip(copies, tensors, strict=True):
        copy.copy_(each, non_blocking=True)
    if _ON_GPU:
        torch.cuda.synchronize()
    tell("copied", seconds=time.perf_counter() - began, bytes=sum(each.nbytes for each in copies))
    meet()
    return copies


def await_quiet():
    """What follows a save, such as deleting the one before, is over long before the next in a real run."""
    import psutil

    os.sync()
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while psutil.cpu_percent(_PAUSE_SECONDS) * psutil.cpu_count() > 25 and time.monotonic() < deadline:
        pass


def await_storage():
    from mnist_runtime import session

    shared = session.attached.shared
    while shared.saves_ended < shared.saves_begun and not shared.stop_requested:
        time.sleep(0.05)
    time.sleep(0 if shared.stop_requested else _PAUSE_SECONDS)


def with_steps(model, optimizer, flags):
    import mnist_runtime as run

    began = copies = None
    for step, _ in run.steps(range(1000), state={"began": None, "copies": None}):
        if began:
            tell("saved", seconds=time.perf_counter() - began)
            await_storage()
            if flags.bare_copies:
                await_quiet()
        train(model, optimizer, step)
        copies = copy_barely(model, optimizer, copies) if flags.bare_copies else None
        began = time.perf_counter()


def with_async_save(model, optimizer, flags):
    from torch.distributed.checkpoint import async_save
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    stager = DefaultStager(StagingOptions(_ON_GPU, False, False, False))  # pinned, and done when it returns
    stager._state_dict_stager.close = lambda: None  # torch 2.11 would close it after the first save
    copies = None
    for _ in range(flags.saves):
        train(model, optimizer)
        copies = copy_barely(model, optimizer, copies) if flags.bare_copies else None
        began = time.perf_counter()
        saving = async_save(state(), checkpoint_id=f"{flags.folder}/async", async_stager=stager)
        tell("saved", seconds=time.perf_counter() - began)
        saving.result()
        time.sleep(_PAUSE_SECONDS)
        if flags.bare_copies:
            await_quiet()
    tell("saves are over")
    del stager
    if not flags.bare_copies:
        torch.save(state(), f"{flags.folder}/{dist.get_rank()}.pt")


def with_load(model, optimizer, flags):
    saved = torch.load(f"{flags.folder}/{dist.get_rank()}.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    meet()
    train(model, optimizer)


def main():
    savers = {"steps": with_steps, "async": with_async_save, "load": with_load}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saver", choices=savers, required=True)
    parser.add_argument("--gigabytes", type=float, required=True, help="of each rank's state")
    parser.add_argument("--frozen", type=float, default=0, help="a share of that")
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--bare-copies", action="store_true")
    parser.add_argument("--saves", type=int)
    parser.add_argument("--folder")
    flags = parser.parse_args()
    os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"  # so that the ranks may share a GPU
    dist.init_process_group("cpu:gloo,cuda:nccl" if _ON_GPU else "gloo")
    torch.manual_seed(0)
    meet()
    began = time.perf_counter()
    model, optimizer = build(flags)
    meet()
    tell("built", seconds=time.perf_counter() - began, pid=os.getpid())
    savers[flags.saver](model, optimizer, flags)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
