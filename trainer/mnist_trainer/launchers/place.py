"""Which rank of how many a launcher has made this process, and where the ranks meet."""

import os
import zlib
from typing import NamedTuple

from mnist_api.failure import invalid_config
from mnist_supervisor.config import RANK_PORTS, number
from mnist_trainer.launchers import slurm

_LOOPBACK = "127.0.0.1"


class RankPlace(NamedTuple):
    """The fields of a TrainerConfig that a launcher decides."""

    ranks: range
    world_size: int
    first_local_rank: int
    local_world_size: int
    worker: int
    master: tuple[str, int]
    may_hide_gpus: bool


def find_place(local_rank_flag: int | None = None) -> RankPlace | None:
    """Launchers nest, as in `srun torchrun` or an mpirun that starts its daemons with srun.

    The outer one's variables are inherited, so the one that is usually innermost is asked first.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _torch(local_rank_flag)
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return _open_mpi()
    if "SLURM_PROCID" in os.environ and (place := _slurm()):
        return place
    # Where PMIx is Slurm's default, a lone task or a shell has a PMIX_RANK too.
    if "PMIX_RANK" in os.environ and not os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."):
        return _pmix(local_rank_flag)
    return None


def _torch(local_rank_flag: int | None) -> RankPlace:
    """torchrun, torch.distributed.launch and deepspeed, or a script that does as they do."""
    world_size = number("WORLD_SIZE", least=1)
    rank = number("RANK", below=world_size)
    local_size = number("LOCAL_WORLD_SIZE", number("LOCAL_SIZE", 1, least=1), least=1)
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing and world_size > 1:
        raise invalid_config(f"RANK and WORLD_SIZE are set, but not {missing[0]}: set it, or unset those two")
    return RankPlace(
        ranks=range(rank, rank + 1),
        world_size=world_size,
        first_local_rank=number("LOCAL_RANK", local_rank_flag or 0),
        local_world_size=local_size,
        worker=number("GROUP_RANK", number("CROSS_RANK", rank // local_size)),
        master=_master(_LOOPBACK, job=str(os.getpid())),
        may_hide_gpus=local_size == 1,
    )


def _open_mpi() -> RankPlace:
    sizes = "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    return _mpi(sizes, ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), nodes=("SLURM_JOB_NODELIST",))


def _mpi(
    sizes: tuple[str, str],
    ranks: tuple[str, str],
    *,
    nodes: tuple[str, ...] = (),
    local_rank: int | None = None,
) -> RankPlace:
    """`sizes` and `ranks` name the variables of the world and of this machine, and `nodes` lists of nodes."""
    world_size = number(sizes[0], least=1)
    rank, local_size = number(ranks[0], below=world_size), number(sizes[1], world_size, least=1)
    host = _LOOPBACK if local_size == world_size else slurm.first_node(*nodes)
    return RankPlace(
        ranks=range(rank, rank + 1),
        world_size=world_size,
        first_local_rank=number(ranks[1], rank % local_size if local_rank is None else local_rank),
        local_world_size=local_size,
        worker=rank // local_size,
        master=_master(host, job=os.environ.get("PMIX_NAMESPACE", "")),
        may_hide_gpus=True,
    )


def _slurm() -> RankPlace | None:
    if (step := slurm.step()) is None:
        return None
    world_size = number("SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS", 1)
    if world_size <= 1:  # Slurm only lends the machine, and the manifest says how many processes
        return None
    rank, node = number("SLURM_PROCID", below=world_size), number("SLURM_NODEID", 0)
    local_size = slurm.tasks_on(node)
    host = _LOOPBACK
    if local_size < world_size and not os.environ.get("MASTER_ADDR"):
        host = slurm.first_node("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST") or ""
    return RankPlace(
        ranks=range(rank, rank + 1),
        world_size=world_size,
        first_local_rank=number("SLURM_LOCALID", 0),
        local_world_size=local_size,
        worker=node,
        master=_master(host, job=f"{os.environ.get('SLURM_JOB_ID')}.{step}"),
        may_hide_gpus=True,
    )


def _pmix(local_rank_flag: int | None) -> RankPlace:
    """PMIx puts only the rank in the environment. The rest is behind its C library."""
    if "WORLD_SIZE" not in os.environ:
        raise invalid_config(
            "PMIX_RANK is set, but PMIx does not say of how many: pass WORLD_SIZE to every rank, "
            "or use --mode localworker to train alone"
        )
    return _mpi(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ("PMIX_RANK", "LOCAL_RANK"), local_rank=local_rank_flag)


def _master(host: str | None, *, job: str) -> tuple[str, int]:
    """The port follows from the job's id, so its ranks agree and two jobs on a node seldom collide."""
    if not (host := os.environ.get("MASTER_ADDR") or host):
        raise invalid_config(
            "the ranks are on several machines, and MASTER_ADDR is not set: pass rank 0's host to "
            "every rank, as in mpirun -x MASTER_ADDR=HOST"
        )
    return host, number("MASTER_PORT", RANK_PORTS[zlib.crc32(job.encode()) % len(RANK_PORTS)])
