"""What a rank leaves for its spare, in a folder of the worker's that outlasts the rounds."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

Note = dict[str, Any]
IMPORTS_FILE = "imports"
"""A line for each import, in order. A spare touches it while it makes progress."""
_REFUSALS_FILE = "refusals"


class Notes:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def forget_imports(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / IMPORTS_FILE).unlink()

    def add_import(self, note: Note) -> None:
        self._append(IMPORTS_FILE, note)

    def imports(self) -> list[Note]:
        return self._read(IMPORTS_FILE)

    def refuse(self, module: str, why: str) -> None:
        """From now on no spare of this rank imports `module`, or anything that the script imports later."""
        self._append(_REFUSALS_FILE, {"module": module, "why": why})

    def refusals(self) -> dict[str, str]:
        return {each["module"]: each["why"] for each in self._read(_REFUSALS_FILE)}

    def show_progress(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder / IMPORTS_FILE)

    def _append(self, name: str, note: Note) -> None:
        with contextlib.suppress(OSError):  # a full disk is for the script to find
            descriptor = os.open(self.folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, json.dumps(note).encode() + b"\n")
            finally:
                os.close(descriptor)

    def _read(self, name: str) -> list[Note]:
        notes = []
        with contextlib.suppress(OSError, ValueError):  # a kill may have cut off the last line
            for line in (self.folder / name).read_bytes().splitlines():
                notes.append(json.loads(line))
        return notes
