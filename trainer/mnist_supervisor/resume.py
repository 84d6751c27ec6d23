"""Where a start begins: afresh, from a checkpoint, or already at the end. It only reads."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import mnist_store as storage
from mnist_api.documents import dump_document
from mnist_api.failure import TrainingError
from mnist_api.model import Json
from mnist_api.names import (
    API_VERSION,
    CHECKPOINTS_FOLDER,
    KIND,
    MANIFEST_FILE,
    MODEL_FILES,
    WORK_FOLDER,
)
from mnist_api.reasons import Reason
from mnist_api.result import Result
from mnist_api.spec import Spec
from mnist_store import Checkpoint, Folder
from mnist_store.folder import retry
from mnist_store.run import has_work_of_a_run
from mnist_supervisor.config import WorkerConfig

_T = TypeVar("_T")
PATIENCE_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    checkpoint: Checkpoint | None = None
    borrowed_from: str | None = None
    """The other run's folder, if the run has no checkpoint of its own and resumeFrom names one."""

    @property
    def summary(self) -> Json | None:
        """What the publisher needs of the checkpoint."""
        if (saved := self.checkpoint) is None:
            return None
        time = saved.time and saved.time.isoformat()
        return {"step": saved.step, "time": time, "name": saved.name, "resume": saved.header.get("resume")}


def open_run(
    config: WorkerConfig, *, plan: Callable[[ResumePoint], _T], begin: Callable[[_T], None]
) -> _T | Result:
    """`begin` makes the first write. What is refused is refused before, so the folder stays as it was."""
    if config.folder is None:
        return _survey(config, None, plan)
    folder = storage.open_folder(config.folder)
    before = _checkpoint_files(folder)
    planned = _survey(config, None if config.overwrite else folder, plan)
    if isinstance(planned, Result):
        return planned
    if config.spec.script and config.mode != "pod":
        _refuse_to_adopt_foreign_work(folder)
    if not config.overwrite and config.mode != "pod":
        _refuse_to_replace_foreign_files(folder)
    begin(planned)
    # Until the fence that has just gone up, an earlier start that lives on could still write.
    if not config.overwrite and (_checkpoint_files(folder) != before or read(storage.read_result, folder)):
        return _survey(config, folder, plan)
    return planned


def refuse_to_delete(source: str | None, config: WorkerConfig) -> None:
    if not (source and config.folder and config.overwrite):
        return
    if len({os.path.realpath(storage.open_folder(each).location) for each in (source, config.folder)}) == 1:
        raise TrainingError(
            Reason.INVALID_CONFIG,
            f"--overwrite would delete {source}, which this run starts from: choose another --output",
        )


def read(reader: Callable[[Folder], _T], folder: Folder) -> _T:
    return retry(lambda: reader(folder), PATIENCE_SECONDS)


def elsewhere(config: WorkerConfig) -> str:
    """Goes on from a fix for a folder that holds nothing."""
    fix = ", and set storage.claimName to that run's status.storage.claimName if it has a claim of its own"
    return fix if config.mode == "pod" and "://" not in (config.storage_root or "") else ""


def manifest_text(name: str, spec: Spec, labels: dict[str, str] | None = None) -> str:
    stated = {key: value for key, value in spec.to_json().items() if value not in ({}, [])}
    if spec.script:
        del stated["engine"]
    metadata = {"name": name, "labels": labels} if labels else {"name": name}
    return dump_document({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": stated})


def _survey(config: WorkerConfig, own: Folder | None, plan: Callable[[ResumePoint], _T]) -> _T | Result:
    if own and (result := read(storage.read_result, own)):
        if config.mode == "pod" or config.round:
            return result
        raise TrainingError(
            Reason.INVALID_CONFIG,
            f"{config.folder} holds a finished run: "
            "choose another --output, or pass --overwrite to replace it",
        )
    checkpoint = read(storage.newest_checkpoint, own) if own else None
    borrowed_from = None
    if checkpoint is None and config.spec.resume_from:
        borrowed_from = storage.resolve(config.storage_root, config.spec.resume_from)
        refuse_to_delete(borrowed_from, config)
        checkpoint = _borrow_checkpoint(borrowed_from, config)
    saved = config.saved_step
    if saved and (checkpoint is None or (borrowed_from and checkpoint.step < saved)):
        raise TrainingError(
            Reason.CHECKPOINT_REFUSED,
            f"the run had saved step {saved}, but {config.folder} holds no usable checkpoint, as when "
            "its storage was emptied or replaced: restore the folder and name it in a new run's resumeFrom, "
            "or apply a new run to start again",
        )
    return plan(ResumePoint(checkpoint=checkpoint, borrowed_from=borrowed_from))


def _borrow_checkpoint(location: str, config: WorkerConfig) -> Checkpoint | None:
    folder, spec = storage.open_folder(location), config.spec
    if checkpoint := read(storage.newest_checkpoint, folder):
        return checkpoint
    if spec.script and read(has_work_of_a_run, folder):
        return None  # it goes on from what it saved in work/
    fix = f"name the folder of a run that saved one{elsewhere(config)}"
    fix += ", or remove resumeFrom to start from step 0"
    if read(storage.read_result, folder) and not spec.script:
        fix = "that run is finished, so use recipe.initFrom to train on from its weights"
    raise TrainingError(
        Reason.CHECKPOINT_REFUSED, f"resumeFrom: {location} holds no usable checkpoint: {fix}"
    )


def _refuse_to_replace_foreign_files(folder: Folder) -> None:
    if _checkpoints_listing(folder):  # every start leaves a marker there first
        return
    for name in (MANIFEST_FILE, *MODEL_FILES):
        if folder.read(name) is not None:
            raise TrainingError(
                Reason.INVALID_CONFIG,
                f"{folder.location} holds a {name} that no unfinished run has left: "
                "choose another --output, or pass --overwrite to replace it",
            )


def _refuse_to_adopt_foreign_work(folder: Folder) -> None:
    """With --overwrite too, as the next one would delete it."""
    if not read(has_work_of_a_run, folder) and read(lambda each: each.names(WORK_FOLDER), folder):
        raise TrainingError(
            Reason.INVALID_CONFIG,
            f"{folder.location} holds a {WORK_FOLDER}/ folder that no run has left: "
            "move it away, or choose another --output",
        )


def _checkpoints_listing(folder: Folder) -> list[str]:
    return read(lambda each: each.names(CHECKPOINTS_FOLDER), folder)


def _checkpoint_files(folder: Folder) -> list[str]:
    return [name for name in _checkpoints_listing(folder) if name.endswith(".ckpt")]
