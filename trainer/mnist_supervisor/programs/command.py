"""A script: each rank runs the user's command. The run is opened, and work/ filled, before it starts."""

import functools
import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mnist_api.command import check_launcher, plain_command
from mnist_api.documents import DocumentError, parse_documents
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.launchers import LauncherError, split_variables
from mnist_api.masking import is_same_command, masked_command
from mnist_api.model import Json
from mnist_api.names import WORK_FOLDER
from mnist_api.result import Result
from mnist_runtime.startup import FRAMEWORKS_VARIABLE
from mnist_store.folder import read
from mnist_store.run import has_work_of_a_run
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.folder.format import FolderFormat
from mnist_supervisor.folder.work import WorkFolder
from mnist_supervisor.program import Program
from mnist_supervisor.project import code
from mnist_supervisor.project.requirements import Requirements
from mnist_supervisor.ranks import command as processes
from mnist_supervisor.ranks.open_files import OpenFiles
from mnist_supervisor.setup import Setup
from mnist_supervisor.tracking.identity import stored_identity

log = logging.getLogger(__name__)


def command_program(command: list[str], *, frameworks: bool) -> Program:
    return Program(
        prepare=functools.partial(_prepare, command, frameworks),
        preload=processes.load_command,
        folder_format=FolderFormat(
            section="script",
            version_key="scriptFormat",
            places=(WORK_FOLDER,),
            resumes_without_checkpoint=has_work_of_a_run,
            other_command=lambda manifest: _other_command(manifest, command),
            summarize=_summarize,
            kept_in="its files are in",
            not_kept="nothing is kept",
        ),
        is_clean_exit=lambda code, stopping: code == 0 or stopping,
    )


def _other_command(manifest: str | None, command: Sequence[str]) -> str | None:
    """A renewed secret makes no difference."""
    with suppress(DocumentError, LookupError, TypeError):
        stored = [str(word) for word in parse_documents(manifest or "")[0]["spec"]["script"]["command"]]
        if not is_same_command(stored, command):
            return shlex.join(masked_command(stored))
    return None


def _summarize(result: Result) -> str:
    steps = f" after {result.steps} steps" if result.steps else ""
    scored = "" if result.accuracy is None else f" with accuracy {result.accuracy:.2%}"
    return f"the script finished{steps}{scored}"


def _prepare(whole_command: list[str], frameworks: bool, setup: Setup) -> Json:
    config, scratch = setup.config, setup.scratch.disk
    stated, words = split_variables(whole_command)
    command = _without_launcher(whole_command, config)
    setup.state.assumed_stage = "Preparing"
    setup.folder.work = work = WorkFolder(config, scratch, setup.folder.work_peers, setup.held_work)
    project = work.path if _has_code_in_work(command, config) else code.folder_in_place(config)
    # An image's own script stays where the image has it.
    stays = config.mode != "pod" or processes.names_something_in(command, Path.cwd())
    folder = project or (Path.cwd() if stays else work.path)
    start = setup.share("start", lambda: _lead(command, folder, setup, work))
    if not config.leads:
        setup.join_run()
        work.join(setup.folder.start, start["generation"])
    python = processes.python_of(words, config)
    variables = processes.environment(
        config,
        stated=stated,
        start=start,
        own_address=setup.own_address(),
        work=work.path,
        runtime=processes.runtime_folder(scratch),
        packages=setup.install(
            Requirements(config.spec.requirements, project=project, python=python, scratch=scratch)
        ),
    )
    setup.await_all_workers()  # or a script's own timeout for its peers would run while one still installs
    if work.is_copy and work.journal:
        setup.ranks.open_files = OpenFiles(work.journal, setup.ranks.cut_off_files)
        work.watch(setup.ranks.open_files)
    setup.state.assumed_stage = "Training"
    log.info(f"the run's folder is {config.folder}" if config.folder else "no storage, so nothing is saved")
    variables |= work.variables(folder) | {FRAMEWORKS_VARIABLE: str(frameworks)}
    return {
        "command": words,
        "folder": str(folder),
        "environment": variables,
        "may_restart": config.restarts_left > 0,
    }


def _without_launcher(command: list[str], config: WorkerConfig) -> list[str]:
    """Refuses a launcher that cannot be followed before the run's folder is touched."""
    try:
        check_launcher(command, None if processes.may_be_resized(config) else config.world_size)
        return plain_command(command)
    except LauncherError as error:
        raise invalid_config(str(error)) from None


def _has_code_in_work(command: list[str], config: WorkerConfig) -> bool:
    """A run without code of its own may get the script with the work/ of the run that it continues."""
    if config.spec.code or not config.spec.resume_from or config.overwrite:
        return code.has_code_to_unpack(config)
    try:
        processes.require_file(command, Path.cwd())
    except TrainingError:
        return True
    return False


def _lead(command: list[str], folder: Path, setup: Setup, work: WorkFolder) -> Json:
    """Worker 0 opens the run and fills work/. Returns what the ranks of every worker are told."""
    config, point = setup.config, None
    if not _has_code_in_work(command, config):  # before the run's folder is made, or an earlier run deleted
        processes.require_file(command, folder)
    spec = {key: value for key, value in config.spec.to_json().items() if key != "engine"}
    while point is None:
        setup.opening.survey()
        work.refuse_if_foreign()
        point = setup.accept_run(spec)
    if point.borrowed_from and not point.checkpoint:
        log.info(
            "resumeFrom: %s holds no checkpoint, so only its work/ is used, and steps() begins at step 0",
            point.borrowed_from,
        )
    generation = work.lead(setup.folder.start)
    processes.require_file(command, folder)
    rounds = max(config.round, setup.folder.saves.start.serial if setup.folder.saves else 0)
    return {
        "address": setup.own_address(),
        "generation": generation,
        "identity": config.uid or read(stored_identity, setup.folder.publisher.folder),
        "port": processes.free_port(),
        "restarts": (config.attempt or 0) + config.earlier_rounds + rounds,
    }
