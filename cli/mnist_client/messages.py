"""Warnings and progress, through the logger `mnist_client`, which writes to standard error."""

import difflib
import logging
import sys
from collections.abc import Iterable

from mnist_api.worker import one_line


class _StandardError(logging.Handler):
    """Looks up sys.stderr for each line, as a notebook replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


log = logging.getLogger("mnist_client")
log.addHandler(_StandardError())
log.setLevel(log.level or logging.INFO)
log.propagate = False


def tell(line: str) -> None:
    log.info(one_line(line, 4096))


def warn(line: str) -> None:
    log.warning(one_line(line, 4096))


def suggestion(wrong: str, names: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    close = difflib.get_close_matches(wrong, names, n=1, cutoff=cutoff)
    return f"did you mean {close[0]}?" if close else None


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
