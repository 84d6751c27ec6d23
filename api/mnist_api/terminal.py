"""Users' text as it may be printed."""

import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from mnist_api.worker import one_line

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def printable(line: str) -> str:
    """Removes what could steer a terminal, and keeps the indentation."""
    line = _ESCAPE_SEQUENCE.sub("", line)
    return "".join(char if char.isprintable() or char == "\t" else " " for char in line).rstrip()


def table(header: Sequence[str], rows: Iterable[Sequence[str | None]]) -> list[str]:
    """As kubectl prints one: never cut or wrapped. A column with nothing in it is left out."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        if any(cells):
            column = [title, *(one_line(cell or "-") for cell in cells)]
            width = max(map(cell_len, column))
            columns.append([cell + " " * (width - cell_len(cell)) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
