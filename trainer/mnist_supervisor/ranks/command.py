"""Starts a command once for each rank, with what torchrun would give it."""

import errno
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from mnist_api import launchers
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json
from mnist_api.names import OUTPUT_DIR_VARIABLE
from mnist_api.reasons import Reason
from mnist_runtime import startup
from mnist_runtime.channel import CHANNEL_VARIABLE
from mnist_runtime.launchers.in_place import READER, RESIZABLE_VARIABLE
from mnist_runtime.trackers.keys import IDENTITY_VARIABLE, TAKEN_VARIABLE
from mnist_supervisor import host
from mnist_supervisor.config import RANK_PORTS, WorkerConfig
from mnist_supervisor.ranks.fork_server import RankSlot, Started, StartRanks
from mnist_supervisor.ranks.spares import Spares

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""Has malloc ask for transparent huge pages, as numpy does. Tensors on a CPU then fault and miss less."""
_PYTHON = re.compile(r"python[\d.]*")


def free_port() -> int:
    for _ in range(100):
        with socket.socket() as probe:
            try:
                probe.bind(("", port := secrets.choice(RANK_PORTS)))
            except OSError:
                continue
        return port
    raise TrainingError(
        Reason.EXCEPTION, f"no port from {RANK_PORTS[0]} to {RANK_PORTS[-1]} is free: free one"
    )


def search_path(config: WorkerConfig) -> str:
    """Locally ours comes last, so that `python` is found even if its environment is not activated."""
    path = os.environ.get("PATH", os.defpath)
    return path if config.mode == "pod" else f"{path}{os.pathsep}{Path(sys.executable).parent}"


def python_of(command: list[str], config: WorkerConfig) -> str | None:
    names = command[:1] if _PYTHON.fullmatch(Path(command[0]).name) else ["python3", "python"]
    path = search_path(config)
    if launchers.find_launcher(command) and (launcher := shutil.which(command[0], path=path)):
        path = _joined(Path(launcher).parent, path)  # its environment need not be the first on the path
    found = (shutil.which(name, path=path) for name in names)
    return next((str(Path(each).absolute()) for each in found if each), None)


def names_something_in(command: list[str], folder: Path) -> bool:
    modules = [word.partition(".")[0] for flag, word in pairwise(command) if flag == "-m"]
    words = [word for each in command for word in each.split()] + modules + [f"{each}.py" for each in modules]
    return any(_exists(folder / word) for word in words if word.strip(".") and not word.startswith("/"))


def _exists(path: Path) -> bool:
    return os.access(path, os.F_OK)  # Path.exists raises for a word that is too long


def require_file(command: list[str], folder: Path) -> None:
    """Python would say so too, but as a crash, which is tried again."""
    file = next((word for word in command[1:] if word not in ("-u", "-B", "-O")), "")
    is_python_file = _PYTHON.fullmatch(Path(command[0]).name) and re.fullmatch(r"[^-].*\.py", file)
    if is_python_file and not _exists(folder / file):
        raise invalid_config(f"there is no {file} in {folder}: correct the command, or send its code")


def runtime_folder(scratch: Path) -> Path:
    """All of ours that the script's Python sees."""
    folder, package = scratch / "runtime", Path(startup.__file__).parent
    if folder.exists():  # from an earlier round
        return folder
    folder.mkdir()
    (folder / package.name).symlink_to(package)
    (folder / "sitecustomize.py").symlink_to(startup.__file__)
    (folder / f"{READER}.py").symlink_to(launchers.__file__)
    return folder


def may_be_resized(config: WorkerConfig) -> bool:
    """A command cannot change, so the size that its launcher names must not fail a run that was scaled."""
    return config.mode == "pod" and bool(config.attempt or config.spec.min_workers)


def environment(
    config: WorkerConfig,
    *,
    stated: dict[str, str],
    start: Json,
    own_address: str,
    work: Path,
    runtime: Path,
    packages: Path | None,
) -> dict[str, str]:
    """For all of this worker's ranks. Locally they are one group, as they share the machine's devices.

    `stated` are the variables that the command begins with.
    """
    given = dict(os.environ) | stated
    pod, local_restarts = config.mode == "pod", config.restarts + config.restarts_left
    defaults = {
        "OMP_NUM_THREADS": host.thread_count(config.local_world_size, pod=pod),
        "PYTHONUNBUFFERED": 1,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 2500,  # a rank aborts four times this long after NCCL's error
        "USER": "mnist",  # torch names a cache after it, and a pod's uid has no name
    }
    defaults |= host.interface_variables(own_address)
    if not config.spec.gpus_per_worker:
        defaults |= HUGE_PAGES
    fixed = {
        "MASTER_ADDR": start["address"],
        "MASTER_PORT": start["port"],
        "WORLD_SIZE": config.world_size,
        "LOCAL_WORLD_SIZE": config.local_world_size,
        "GROUP_RANK": config.worker,
        "GROUP_WORLD_SIZE": config.workers,
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": config.world_size,
        "TORCHELASTIC_RUN_ID": config.uid or config.name,
        "TORCHELASTIC_RESTART_COUNT": start["restarts"],
        "TORCHELASTIC_MAX_RESTARTS": config.spec.recovery.max_restarts if pod else local_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        OUTPUT_DIR_VARIABLE: work,
        startup.PACKAGES_VARIABLE: packages or "",
        RESIZABLE_VARIABLE: "1" if may_be_resized(config) else "",
        IDENTITY_VARIABLE: start["identity"],
        TAKEN_VARIABLE: tempfile.mkdtemp(prefix="tracker-keys-", dir=runtime.parent),
        "PYTHONPATH": _joined(runtime, given.get("PYTHONPATH"), packages),
        "PATH": _joined(packages and packages / "bin", stated.get("PATH") or search_path(config)),
    }
    return {name: str(value) for name, value in (defaults | given | fixed).items()}


def load_command(scratch: Path, _: Json) -> StartRanks:
    """In the fork server. Each rank has a process group of its own, which ends with the supervisor."""
    os.setsid()  # so that it is left to do that when the supervisor's whole group is killed
    started: list[subprocess.Popen[bytes]] = []  # one that is collected would reap its process
    spares = Spares(scratch / "spares", _start)

    def start_ranks(slots: list[RankSlot], order: Json) -> Started:
        variables = {slot.rank: order["environment"] | _variables_of(slot) for slot in slots}
        started[:], remarks = spares.start_ranks(slots, order, variables)
        ranks = {process.pid: slot.rank for process, slot in zip(started, slots, strict=True)}
        return Started(ranks, remarks, spares.pids)

    return start_ranks


def _variables_of(slot: RankSlot) -> dict[str, str]:
    ranks = {"RANK": str(slot.rank), "ROLE_RANK": str(slot.rank), "LOCAL_RANK": str(slot.local_rank)}
    return ranks | {CHANNEL_VARIABLE: str(slot.channel)}


def _start(
    slot: RankSlot, order: Json, variables: dict[str, str], kept: tuple[int, ...]
) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            order["command"],
            cwd=order["folder"],
            env=variables,
            pass_fds=kept,
            stdout=slot.output,
            stderr=slot.output,
            start_new_session=True,
            preexec_fn=host.end_with_parent,
        )
    except ValueError:
        raise invalid_config("the command holds a NUL character: remove it") from None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ENOEXEC, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        raise invalid_config(
            f"cannot run {order['command'][0][:200]!r} ({error.strerror}): "
            "begin the command with a program, and give each word by itself, as in [python, train.py]",
        ) from None


def _joined(*paths: object) -> str:
    return os.pathsep.join(str(path) for path in paths if path)
