"""Each start's diagnosis, beside its history. A stale start can therefore replace only its own."""

from mnist_api.diagnosis import DIAGNOSIS_FORMAT, Diagnosis
from mnist_api.names import DIAGNOSIS_SUFFIX, HISTORY_FOLDER
from mnist_store.folder import Folder
from mnist_store.starts import Start
from mnist_store.versioned import decode_versioned


def write_diagnosis(folder: Folder, start: Start, diagnosis: Diagnosis) -> None:
    content = diagnosis.model_dump_json(by_alias=True, exclude_none=True).encode()
    folder.write(f"{HISTORY_FOLDER}/{start.name}{DIAGNOSIS_SUFFIX}", content)


def read_diagnosis(folder: Folder) -> Diagnosis | None:
    """The newest start's. If that took no step, it gets the times of the last one that did."""
    newest = None
    for name in sorted(folder.names(HISTORY_FOLDER), reverse=True):
        if name.endswith(DIAGNOSIS_SUFFIX) and (content := folder.read(name)) is not None:
            found = decode_versioned(
                Diagnosis,
                content,
                where=f"{folder.location}/{name}",
                newest=DIAGNOSIS_FORMAT,
                if_damaged="is damaged: remove it",
            )
            newest = newest or found
            if found.ranks:
                return newest.replace(ranks=found.ranks)
    return newest
