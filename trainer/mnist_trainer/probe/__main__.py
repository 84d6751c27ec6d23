"""A worker of a check: one rank for each device measures it and its links."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mnist_supervisor import host
from mnist_supervisor.main import Invocation, Supervised, run_worker
from mnist_trainer.code_path import add_packages, put_on_path
from mnist_trainer.config import TrainerConfig, read_config
from mnist_trainer.flags import parse_flags


def _make_worker(invocation: Invocation) -> Supervised:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are those of mnist-train.")
    parser.add_argument("--seconds", type=float, required=True, help="how long to train")
    parser.add_argument("--batch-size", type=int, required=True, help="images in one device's step")
    own, others = parser.parse_known_args()
    config = read_config(flags := parse_flags(others))
    invocation.report_file = flags.report or invocation.report_file
    # The plugin decides who is late, and a collective has its own timeout. Only the run's deadline is left.
    recovery = config.spec.recovery.replace(stall_timeout_seconds=config.spec.recovery.start_timeout_seconds)
    config = replace(config, spec=config.spec.replace(recovery=recovery))
    return invocation.supervise_forks(config, functools.partial(_preload, config, own))


def _preload(
    config: TrainerConfig, flags: argparse.Namespace, _: Path, project: str | None, packages: str | None
) -> Callable[[Path, int, int], None]:
    host.prepare_for_torch(config.local_world_size, pod=True)
    if packages:
        add_packages(packages)
    # Only now, as numpy and torch read the number of threads when they load.
    from mnist_trainer.data.load import load_data
    from mnist_trainer.probe.rank import run_rank

    put_on_path([project] if project else [])  # the files of `check --code`
    data = load_data(config.spec.recipe.data, config.data, ())
    return functools.partial(run_rank, config, data, flags.seconds, flags.batch_size)


if __name__ == "__main__":
    run_worker(_make_worker)
