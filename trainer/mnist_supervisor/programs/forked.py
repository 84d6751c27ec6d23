"""A recipe: the fork server loads torch and the data once, and each rank is a fork of it.

Rank 0 opens the run, as only it can tell whether the checkpoint fits the data and the model.
"""

import functools
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from mnist_api.model import Json
from mnist_api.names import MODEL_FILES
from mnist_api.result import Result
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.folder.format import FolderFormat
from mnist_supervisor.program import Program
from mnist_supervisor.ranks.fork_server import RankSlot, Started, StartRanks, print_to

if TYPE_CHECKING:  # the fork server need not wait for its import
    from mnist_supervisor.setup import Setup

RankMain = Callable[[Path, int, int], None]
"""A rank's life, given its channel, its rank and its local rank. It reports its own end."""
LoadRank = Callable[[Path, str | None, str | None], RankMain]
"""Gets a temporary folder, and the folders of the user's code and of the installed requirements."""


def forked_program(config: WorkerConfig, load: LoadRank) -> Program:
    return Program(
        prepare=_prepare,
        preload=functools.partial(_preload, config, load),
        folder_format=FolderFormat(
            section="recipe",
            version_key="stateFormat",
            places=MODEL_FILES,
            fix_if_finished="that run is finished, so use recipe.initFrom to train on from its weights",
            summarize=_summarize,
            kept_in="the model is in",
            not_kept="the model is not kept",
        ),
        is_clean_exit=lambda *_: False,  # a rank says that it is done, and waits to be killed
        omitted_figures=("steps_per_second",),  # so that its speed is shown in images
    )


def _summarize(result: Result) -> str:
    best = f" with the weights of epoch {result.best_epoch}," if result.best_epoch else ""
    return f"accuracy {result.accuracy:.2%}{best} after {result.steps} steps in {result.train_seconds:.1f} s"


def _prepare(setup: "Setup") -> Json:
    config, scratch = setup.config, setup.scratch.disk
    if config.round or not (config.spec.code or config.spec.requirements):  # the fork server needs no more
        return {}
    from mnist_supervisor.project import code  # only now, so that no other run starts later for them
    from mnist_supervisor.project.requirements import Requirements

    project = code.folder_in_place(config)
    if code.has_code_to_unpack(config):
        code.unpack_code(config, project := scratch / "code")
    requirements = Requirements(
        config.spec.requirements, project=project, python=sys.executable, scratch=scratch
    )
    packages = setup.install(requirements) if requirements else None  # which waits for the other workers
    return {"project": project and str(project), "packages": packages and str(packages)}


def _preload(config: WorkerConfig, load: LoadRank, scratch: Path, order: Json) -> StartRanks:
    main = load(scratch, order.get("project"), order.get("packages"))
    if config.spec.recipe.compile and config.mode == "pod":
        from mnist_supervisor.folder import compile_cache

        compile_cache.restore(config.folder)
    return lambda slots, _: Started({_fork(config, slot, main): slot.rank for slot in slots})


def _fork(config: WorkerConfig, slot: RankSlot, main: RankMain) -> int:
    slot.shared.enter("Starting")
    slot.shared.handles_stop = True
    gc.freeze()  # so that no collection ever copies the pages that the ranks share
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        print_to(slot.output)
        host.name_process(f"mnist-rank-{slot.rank}")
        os.environ.update(RANK=str(slot.rank), LOCAL_RANK=str(slot.local_rank))
        os.environ.update(WORLD_SIZE=str(config.world_size), LOCAL_WORLD_SIZE=str(config.local_world_size))
        main(slot.channel, slot.rank, slot.local_rank)
    finally:
        os._exit(1)
