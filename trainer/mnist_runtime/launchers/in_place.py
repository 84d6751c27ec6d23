"""Replaces a launcher's process with the script's, before the launcher has imported anything.

By then a shell has filled in its variables, and the launcher's own Python is known. So it makes no difference
whether the launcher is the command's first word, or lies deep in a shell script.
"""

import importlib
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from mnist_runtime.spares import LINK_VARIABLE

READER = "mnist_launchers"
"""The name under which the supervisor gives a rank mnist_api/launchers.py."""
RESIZABLE_VARIABLE = "MNIST_RESIZABLE"
"""Every rank has it. It is empty unless the run may have been resized since it was submitted."""
_SCRIPT_VARIABLE = "MNIST_IN_SCRIPT"


def leave_to_script(_: object = None) -> None:
    """A launcher that the training script starts, as for an evaluation, is the script's own."""
    os.environ[_SCRIPT_VARIABLE] = "1"


def replace_launcher() -> None:
    """Returns only if this process is none."""
    if _SCRIPT_VARIABLE in os.environ or not {RESIZABLE_VARIABLE, "LOCAL_RANK"} <= os.environ.keys():
        return
    reader = importlib.import_module(READER)
    words = ["python", *sys.orig_argv[1:]]
    if not (found := reader.find_launcher(words)) or {"-h", "--help", "--version"} & set(found[2][:1]):
        return
    if sys.argv[0] != "-m":  # a program is shown as the user wrote it, without its Python
        words = [Path(sys.argv[0]).name, *sys.argv[1:]]
    try:
        launch = reader.read_launch(words)
        if not os.environ.get(RESIZABLE_VARIABLE):
            launch.require_size(int(os.environ["WORLD_SIZE"]))
    except reader.LauncherError as error:
        refuse(str(error))
    leave_to_script()
    if launch.launcher == "accelerate":
        os.execv(sys.executable, [sys.executable, "-m", f"{__package__}.accelerate", *words])
    python = sys.executable if launch.launcher == "deepspeed" else os.getenv("PYTHON_EXEC", sys.executable)
    command = launch.rank_command(python, int(os.environ["LOCAL_RANK"]))
    become(command, os.environ | _variables(launch), launch.launcher, launch.unused)


def become(
    command: Sequence[str], variables: Mapping[str, str], launcher: str, unused: Sequence[str] = ()
) -> NoReturn:
    if variables["RANK"] == "0" and LINK_VARIABLE not in variables:
        ignored = f", and the run has no use for {', '.join(unused)}" if unused else ""
        what = f"each of the {variables['WORLD_SIZE']} ranks runs `{shlex.join(command)}`"
        print(f"in place of {launcher}, {what}{ignored}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        os.execvpe(command[0], list(command), variables)
    except OSError as error:
        refuse(f"{launcher} cannot run {command[0]!r} ({error.strerror}): name a program that is on PATH")


def refuse(message: str) -> NoReturn:
    """Python would print an exception of `sitecustomize`, and then run the launcher after all."""
    from mnist_runtime.channel import tell_exception
    from mnist_runtime.errors import RunError

    if LINK_VARIABLE not in os.environ:  # a spare must not end the ranks that are at work
        tell_exception(RunError("InvalidConfig", message))
    os._exit(2)


def _variables(launch: Any) -> dict[str, str]:
    """What the launcher gives beside torchrun's."""
    values, own = launch.values, os.environ
    local_size, workers = own["LOCAL_WORLD_SIZE"], own["GROUP_WORLD_SIZE"]
    if launch.launcher == "fabric":
        stated = {name: values[name] for name in ("accelerator", "strategy", "precision") if name in values}
        devices = values.get("devices", "")
        names_gpus = "," in devices and len(devices.rstrip(",").split(",")) == int(local_size)
        stated |= {"cli_used": "1", "devices": devices if names_gpus else local_size, "num_nodes": workers}
        return {f"LT_{name.upper()}": value for name, value in stated.items()}
    if launch.launcher == "deepspeed":
        given = {"LOCAL_SIZE": local_size, "CROSS_RANK": own["GROUP_RANK"], "CROSS_SIZE": workers}
        if launch.gpus and workers == "1":
            given["CUDA_VISIBLE_DEVICES"] = launch.gpus
        return (_deepspeed_file() if workers != "1" or "force_multi" in values else {}) | given
    return {"ROLE_NAME": values["role"]} if "role" in values else {}


def _deepspeed_file() -> dict[str, str]:
    """The variables that deepspeed passes to several machines."""
    variables: dict[str, str] = {}
    for folder in (Path.home(), Path.cwd()):
        if (file := folder / os.getenv("DS_ENV_FILE", ".deepspeed_env")).is_file():
            lines = (line.strip().partition("=") for line in file.read_text(errors="replace").splitlines())
            variables |= {name: value for name, equals, value in lines if equals and name.isidentifier()}
    if "PYTHONPATH" in variables:
        variables["PYTHONPATH"] = os.environ["PYTHONPATH"] + os.pathsep + variables["PYTHONPATH"]
    return variables
