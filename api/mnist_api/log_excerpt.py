"""Finds the lines of a worker's log that tell of its last failure."""

import re

from mnist_api.terminal import printable

_MOST_LINES, _PLAIN_LINES = 60, 15
_RESTART = re.compile(r"restarting( in place)? \(\d+ of \d+\): |going back to take the last steps again: ")
_STACKS = re.compile(r"stacks of ranks? ")
_RANK_PREFIX = r"(?:\[rank\d+\]: ?)?"  # torch's, once there is a process group
_TRACEBACK = re.compile(rf"{_RANK_PREFIX}Traceback \(most recent call last\)")
_CHAINED = re.compile(rf"{_RANK_PREFIX}(During handling of the above|The above exception was the direct)")
_EXCEPTION = re.compile(rf"{_RANK_PREFIX}(?:[\w<>]+\.)*(\w+(?:: .{{0,60}}|$))")


def telling_lines(log: str, message: str, *, went_on: bool = False) -> list[str]:
    """The stacks of a hang, or the traceback that the failure's `message` speaks of, or else the last lines.

    `went_on` says that the worker has restarted in place since.
    """
    lines = [printable(line.rstrip("\r").rpartition("\r")[2]) for line in log.rstrip().split("\n")]
    restarts = [0, *(at + 1 for at, line in enumerate(lines) if _RESTART.match(line))]
    if restarts[1:] and (went_on or restarts[-1] == len(lines)):
        lines = lines[restarts[-2] : restarts[-1]]
    else:
        lines = lines[restarts[-1] :]
    if stacks := _stacks(lines, message):
        return _shortened(stacks, head=_MOST_LINES)
    found = _traceback(lines, message) or lines[-_PLAIN_LINES:]
    return _shortened(found, head=_MOST_LINES // 3) if any(found) else []


def _stacks(lines: list[str], message: str) -> list[str]:
    """From those of the rank that is blamed, if this worker has it."""
    starts = [at for at, line in enumerate(lines) if _STACKS.match(line)]
    rank = re.search(r"\brank \d+", message)
    blamed = [at for at in starts if rank and re.search(rf"{rank[0]}\b", lines[at])]
    return lines[(blamed or starts)[0] :] if starts else []


def _traceback(lines: list[str], message: str) -> list[str]:
    """Other ranks print theirs too, and a script may have logged one that it caught long before."""
    starts: list[int] = []
    named = None
    for at, line in enumerate(lines):
        if _TRACEBACK.match(line) and not (starts and at >= 2 and _CHAINED.match(lines[at - 2])):
            starts.append(at)
        elif starts and (raised := _EXCEPTION.match(line)):
            named = starts[-1] if f"raised {' '.join(raised[1].split())}" in message else named
    if named is not None:
        return lines[named : next((at for at in starts if at > named), None)]
    recent = [at for at in starts if at >= len(lines) - 2 * _MOST_LINES]
    return lines[recent[0] :] if recent else []


def _shortened(lines: list[str], *, head: int) -> list[str]:
    if (excess := len(lines) - _MOST_LINES) <= 1:
        return lines
    return [*lines[:head], f"[{excess} lines are left out]", *lines[head + excess :]]
