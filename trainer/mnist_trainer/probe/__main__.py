"""A worker of a check: one rank for each device measures it and its links."""

import argparse
import functools
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from mnist_api.names import CODE_DIR_VARIABLE, CODE_MOUNT, TERMINATION_LOG
from mnist_supervisor import host
from mnist_supervisor.main import run_probe
from mnist_trainer.config import read_config
from mnist_trainer.flags import parse_flags


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True, help="how long to train")
    parser.add_argument("--batch-size", type=int, required=True, help="images in one device's step")
    parser.add_argument("--report", type=Path, default=Path(TERMINATION_LOG), help="where the report goes")
    parser.add_argument("--metrics-port", help="the port for the kubelet's probes")
    flags = parser.parse_args()
    sys.path.append(os.environ.get(CODE_DIR_VARIABLE) or CODE_MOUNT)  # the files of `check --code`
    config = read_config(parse_flags([f"--metrics-port={flags.metrics_port}"] if flags.metrics_port else []))

    def load() -> "functools.partial[Any]":
        host.prepare_for_torch(config.local_world_size, pod=True)
        # Only now, as numpy and torch read the number of threads when they load.
        from mnist_trainer.data.load import load_data
        from mnist_trainer.probe.rank import run_rank

        data = load_data(config.spec.recipe.data, config.data, ())
        return functools.partial(run_rank, config, data, seconds=flags.seconds, batch_size=flags.batch_size)

    run_probe(config, flags.report, load)


if __name__ == "__main__":
    main()
