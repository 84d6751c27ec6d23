"""Trains many small cases on one group of real ranks, so that they share one import of torch.

`python -m tests.local.ranks FOLDER WORLD_SIZE...` runs the cases of FOLDER/cases.json, and leaves
each one's state in FOLDER/NAME.pt. A case with `after` goes on from the state of that earlier case.
"""

import dataclasses
import gc
import json
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from mnist_api.manifest import parse_spec
from mnist_runtime.profiler import Profiler
from mnist_runtime.state import SharedRankState
from mnist_store import Checkpoint
from mnist_trainer.config import read_config
from mnist_trainer.data.dataset import Split
from mnist_trainer.data.load import load_data
from mnist_trainer.flags import parse_flags
from mnist_trainer.models.weights import to_bytes
from mnist_trainer.recipe.resolve import resolve
from mnist_trainer.training.group import Group
from mnist_trainer.training.loop import train
from mnist_trainer.training.resume import ResumePlan
from mnist_trainer.training.run import RecipeRun

IMAGES = 131
TEST_IMAGES = 2  # fewer than the ranks


def run_case(folder, name, case, data, *, rank, world_size):
    checkpoint = None
    if after := case.get("after"):
        counters = json.loads((folder / f"{after}.json").read_text())
        checkpoint = Checkpoint(counters["step"], {"tally": counters}, (folder / f"{after}.pt").read_bytes())
    spec = parse_spec(case["spec"])
    plan = ResumePlan(resolution=resolve(spec, world_size=world_size), folder=None, checkpoint=checkpoint)
    shared, device = SharedRankState.blank(), torch.device("cpu")
    group = Group(rank=rank, world_size=world_size, device=device, shared=shared)
    config = dataclasses.replace(read_config(parse_flags([])), spec=spec)
    channel = SimpleNamespace(tell=lambda *_, **__: None)
    session = SimpleNamespace(channel=channel, profiler=Profiler(group.shared, folder))
    run = RecipeRun(config, plan, data, group=group, session=session)
    assert train(run)
    state = run.engine.export()
    if rank == 0:
        (folder / f"{name}.pt").write_bytes(to_bytes(vars(state)))
        (folder / f"{name}.json").write_text(json.dumps(dataclasses.asdict(run.recorder.counters)))
    dist.barrier()


def run_rank(folder, data, *, rank, world_size):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # as under a launcher; never connected to
    store = dist.FileStore(str(folder / f"store-{world_size}"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        if case["world"] == world_size:
            print(f"rank {rank}: {name}", flush=True)
            run_case(folder, name, case, data, rank=rank, world_size=world_size)


def main(folder, world_sizes):
    import mnist_trainer.engines.deepspeed  # noqa: F401 (once, before the forks)

    whole = load_data(None, parse_flags([]).data)
    data = dataclasses.replace(
        whole,
        train=Split(whole.train.images[:IMAGES], whole.train.labels[:IMAGES]),
        test=Split(whole.test.images[:TEST_IMAGES], whole.test.labels[:TEST_IMAGES]),
    )
    gc.freeze()  # DeepSpeed collects garbage many times in each start
    for world_size in world_sizes:
        for rank in range(world_size):
            if os.fork() == 0:
                try:
                    run_rank(folder, data, rank=rank, world_size=world_size)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
        if any([os.wait()[1] for _ in range(world_size)]):  # noqa: C419 (all must be waited for)
            sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
