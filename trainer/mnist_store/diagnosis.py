"""Each start's diagnosis, beside its history. A stale start can therefore replace only its own."""

import re

from mnist_api.diagnosis import DIAGNOSIS_FORMAT, Diagnosis
from mnist_api.names import DIAGNOSIS_SUFFIX, HISTORY_FOLDER
from mnist_store.folder import Folder
from mnist_store.starts import START_PATTERN, Start
from mnist_store.versioned import decode_versioned

_NAME = re.compile(rf"{HISTORY_FOLDER}/{START_PATTERN}{re.escape(DIAGNOSIS_SUFFIX)}")


def write_diagnosis(folder: Folder, start: Start, diagnosis: Diagnosis) -> None:
    content = diagnosis.model_dump_json(by_alias=True, exclude_none=True).encode()
    folder.write(f"{HISTORY_FOLDER}/{start.name}{DIAGNOSIS_SUFFIX}", content)


def read_diagnoses(folder: Folder) -> dict[Start, Diagnosis]:
    """Of all starts that have left one, the oldest first."""
    found = {}
    for match in sorted(filter(None, map(_NAME.fullmatch, folder.names(HISTORY_FOLDER))), key=Start.of):
        if (content := folder.read(match[0])) is not None:
            found[Start.of(match)] = decode_versioned(
                Diagnosis,
                content,
                where=f"{folder.location}/{match[0]}",
                newest=DIAGNOSIS_FORMAT,
                if_damaged="is damaged: remove it",
            )
    return found


def read_diagnosis(folder: Folder) -> Diagnosis | None:
    return latest(read_diagnoses(folder))


def latest(diagnoses: dict[Start, Diagnosis]) -> Diagnosis | None:
    """The newest start's. If that took no step, it gets the times of the last one that did."""
    newest_first = list(reversed(diagnoses.values()))
    times = next((each.ranks for each in newest_first if each.ranks), [])
    return newest_first[0].replace(ranks=times) if newest_first else None
