"""Slurm's variables, and its short notations for lists."""

import os
import re

from mnist_api.failure import invalid_config

# Slurm numbers the batch script and salloc's shell as steps too, from the top of 32 bits.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def step() -> str | None:
    """The id of the step that srun started this process in, unless that is somebody's shell.

    A batch script has SLURM_PROCID and SLURM_NTASKS as well, although it runs only once.
    """
    found = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    is_task = found.isdecimal() and int(found) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ
    return found if is_task else None


def first_node(*variables: str) -> str | None:
    """Of the first of these lists that is set: gpu007 of gpu[007-009,012],login."""
    for variable in variables:
        if nodes := os.environ.get(variable):
            first = re.sub(r"\[(\d+)[-,\d]*\]", r"\1", nodes).partition(",")[0]
            if not re.fullmatch(r"[\w.-]+", first):
                raise invalid_config(
                    f"{variable} is {nodes!r}, which is no list of nodes: set MASTER_ADDR to rank 0's host"
                )
            return first
    return None


def tasks_on(node: int) -> int:
    """2(x3),1 stands for two tasks on each of three nodes, and one on the fourth."""
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        node -= int(nodes or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1
