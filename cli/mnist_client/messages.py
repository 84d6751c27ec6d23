"""Warnings and word of long work, through the logger `mnist_client`, which writes to standard error."""

import logging
import re
import sys

from mnist_api.worker import one_line

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class _StandardError(logging.Handler):
    """Whichever that is at the time, as a notebook replaces it."""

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


def printable(line: str) -> str:
    """What comes from a cluster is text, and never an order to the terminal. This keeps the indentation."""
    line = _ESCAPE_SEQUENCE.sub("", line)
    return "".join(char if char.isprintable() or char == "\t" else " " for char in line).rstrip()


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
