"""Has the script's own Accelerate turn its flags and its config file into variables, for this one rank."""

import argparse
import functools
import importlib
import io
import os
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from mnist_runtime.errors import RunError
from mnist_runtime.launchers.in_place import READER, RESIZABLE_VARIABLE, become, refuse
from mnist_runtime.spares import LINK_VARIABLE


def join_on_cpu(state: Any) -> None:
    """Without a GPU, Accelerate takes each rank for a run of its own, unless the script asks for the CPU."""
    choose = state.PartialState._prepare_backend

    @functools.wraps(choose)
    def choose_for_all_ranks(self: Any, cpu: bool = False, *others: Any, **named: Any) -> Any:
        chosen = choose(self, cpu, *others, **named)
        is_one_of_many = int(os.getenv("WORLD_SIZE", "1")) > 1 and int(os.getenv("LOCAL_RANK", "-1")) >= 0
        if chosen[1] != "NO" or not is_one_of_many:
            return chosen
        if _is_on("ACCELERATE_USE_DEEPSPEED"):  # which forms the group itself
            return chosen[0] or "gloo", chosen[1]
        if _is_on("ACCELERATE_USE_FSDP"):
            raise RunError(
                "InvalidConfig",
                "Accelerate runs FSDP only on GPUs: pass --gpus-per-worker, or leave FSDP out of its flags "
                "and its config file",
            )
        return choose(self, True, *others, **named)

    state.PartialState._prepare_backend = choose_for_all_ranks


def _is_on(variable: str) -> bool:
    return os.getenv(variable, "").lower() == "true"


def _launch(words: list[str]) -> None:
    """Accelerate goes its usual way, up to where it would start processes."""
    launch = importlib.import_module(READER).read_launch(words)
    theirs: Any = importlib.import_module("accelerate.commands.launch")
    torchrun: Any = importlib.import_module("torch.distributed.run")
    meeting = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}

    def start(variables: Mapping[str, str]) -> NoReturn:
        script = [arguments.training_script, *arguments.training_script_args]
        python = [] if arguments.no_python else [sys.executable, "-u", *(["-m"] if arguments.module else [])]
        become([*python, *script], {**variables, **meeting}, "accelerate")

    parser = theirs.launch_command_parser()
    parser.error = lambda message: refuse(f"accelerate launch: {message}: correct its flags")
    arguments = parser.parse_args(launch.arguments)
    theirs._validate_launch_command = functools.partial(_settle, theirs._validate_launch_command, launch)
    theirs.simple_launcher = lambda settled: start(theirs.prepare_simple_launcher_cmd_env(settled)[1])
    torchrun.run = lambda _: start(os.environ)
    theirs.launch_command(arguments)


def _settle(validate: Any, launch: Any, arguments: argparse.Namespace) -> Any:
    """Fills in the config file, and leaves the machines and their meeting to the run."""
    world_size, is_stated = int(os.environ["WORLD_SIZE"]), arguments.num_processes is not None
    arguments.num_processes = arguments.num_processes or (None if arguments.multi_gpu else world_size)
    settled = validate(arguments)
    arguments, file = settled[:2]
    if arguments.tpu or getattr(file, "compute_environment", None) == "AMAZON_SAGEMAKER":
        refuse("accelerate's config file is for a TPU or for SageMaker: pass --config_file with another")
    asked = None if is_stated or os.getenv(RESIZABLE_VARIABLE) else getattr(file, "num_processes", None)
    if asked not in (None, -1, world_size):
        who = f"accelerate's config file {arguments.config_file or 'default_config.yaml'}"
        reader = importlib.import_module(READER)
        refuse(reader.size_refusal(who, asked, world_size, launch.with_size(world_size)))
    arguments.num_processes, arguments.num_machines, arguments.machine_rank = world_size, 1, 0
    arguments.main_process_port, arguments.mpirun_hostfile = 0, None  # 0 is any that is free
    return settled


if __name__ == "__main__":
    if sys.path[0] == os.getcwd():  # noqa: PTH109 (where the launcher would not look for its imports)
        del sys.path[0]
    if LINK_VARIABLE in os.environ:  # the log has its warnings already
        sys.stdout = sys.stderr = io.StringIO()
    try:
        _launch(sys.argv[1:])
    except Exception as error:  # of its flags or its file, so another try would end alike
        refuse(f"accelerate launch raised {type(error).__name__}: {error}: correct its flags or config file")
