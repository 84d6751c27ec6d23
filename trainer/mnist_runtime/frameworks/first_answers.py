"""Gives a restart the answers that the run's first start got, to questions such as "which folder is free?".

They lie in work/, so they are kept, and go back, together with the files that they are about.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mnist_runtime.trackers.keys import IDENTITY_VARIABLE

_T = TypeVar("_T")
_FILE = ".first-answers.jsonl"
_FORMAT = 1


def first_answer(question: str, answer: Callable[[], _T]) -> _T:
    """What rank 0 was told in an earlier start, or else `answer()`: a value that JSON can hold."""
    if question in (known := earlier_answers()):
        first: _T = known[question]
        return first
    found = answer()
    if os.environ["RANK"] == "0":
        entry = {"formatVersion": _FORMAT, "start": _start(), "question": question, "answer": found}
        with _path().open("a") as file:
            file.write("\n" + json.dumps(entry))  # on a new line, as a kill may have cut off the last
    return found


@functools.cache
def earlier_answers() -> dict[str, Any]:
    answers: dict[str, Any] = {}
    with contextlib.suppress(FileNotFoundError):
        for line in _path().read_text().splitlines():
            with contextlib.suppress(ValueError):
                if (entry := json.loads(line))["start"] != _start():
                    answers.setdefault(entry["question"], entry["answer"])
    return answers


def _path() -> Path:
    return Path(os.environ["MNIST_OUTPUT_DIR"], _FILE)


def _start() -> str:
    return f"{os.environ[IDENTITY_VARIABLE]} {os.environ['TORCHELASTIC_RESTART_COUNT']}"
