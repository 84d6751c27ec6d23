"""Two ranks share one GPU as workers that NCCL takes for different hosts. That tests results, not speed."""

from pathlib import Path

from mnist_api.check import NODE_VARIABLE
from tests.local.processes import free_port

SCRIPTS = Path(__file__).with_name("scripts")
EXAMPLE = Path(__file__).parents[2] / "examples/scripts/steps/train.py"


def pair(trainers, spec, gpu, *, workers=2, **options):
    spec, port = spec | {"workers": workers, "gpusPerWorker": gpu}, free_port()
    return [
        trainers.worker(
            spec, index, port=port, NCCL_HOSTID=f"host-{index}", **{NODE_VARIABLE: f"node-{index}"}, **options
        )
        for index in range(workers)
    ]
