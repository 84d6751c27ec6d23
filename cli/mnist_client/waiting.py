"""Waits for runs to end, and shows how they are doing."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TextIO, TypedDict

from rich.console import Console, Group
from rich.jupyter import JupyterMixin
from rich.live import Live
from rich.text import Text

from mnist_api.errors import MnistError
from mnist_api.terminal import printable
from mnist_api.why import cost
from mnist_api.worker import one_line
from mnist_client.backends.base import Backend
from mnist_client.dashboard import Dashboard, plain_line
from mnist_client.kube.runs import RunResource

Show = Callable[[list[RunResource]], None]
_MOST_DASHBOARDS = 4
_NOTEBOOK_SECONDS = 0.5


class WaitTimeoutError(MnistError, TimeoutError):
    """The runs go on."""


class Waiting(TypedDict, total=False):
    progress: bool | TextIO
    """Whether to show it, or where. By default on standard error, or in the notebook."""
    outage: float
    """For how many seconds the cluster may be away. By default for ever."""


def wait_for(
    backend: Backend,
    runs: list[RunResource],
    timeout: float | None,
    *,
    progress: bool | TextIO = True,
    outage: float = math.inf,
) -> list[RunResource]:
    """Returns those that have not been deleted meanwhile."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)

    def check() -> None:
        if time.monotonic() >= deadline:
            late = ", ".join(run.name for run in runs if not run.status.finished)
            raise WaitTimeoutError(f"{late} did not end in {timeout:g} s, and may go on: wait again")

    with _screen(progress) as show, closing(backend.changes(runs, outage, check)) as changes:
        for runs in changes:
            show(runs)
            if all(run.status.finished for run in runs):
                break
            check()
    return runs


class _Board(JupyterMixin):
    """A dashboard for each of a few runs, and a line for each of many."""

    def __init__(self) -> None:
        self._runs: list[RunResource] = []
        self._dashboards: dict[str, Dashboard] = {}

    def update(self, runs: list[RunResource]) -> None:
        for run in runs:
            self._dashboards.setdefault(run.uid, Dashboard(run)).update(run)
        self._runs = runs

    def __rich__(self) -> Group:
        if len(self._runs) <= _MOST_DASHBOARDS:
            return Group(*(self._dashboards[run.uid] for run in self._runs))
        ended = sum(run.status.finished for run in self._runs)
        runs = sorted(self._runs, key=lambda run: (run.status.finished, run.status.phase != "Running"))
        lines = [Text(plain_line(run), no_wrap=True, overflow="ellipsis") for run in runs]
        return Group(Text(f"{ended} of {len(runs)} runs have ended", style="bold"), *lines)


@contextmanager
def _screen(progress: bool | TextIO) -> Iterator[Show]:
    if progress is False:
        yield lambda _: None
        return
    stream = sys.stderr if progress is True else progress
    if progress is True and Console().is_jupyter:
        with _in_notebook() as show:
            yield _with_findings(show, partial(print, flush=True))
    elif stream.isatty() and not (console := Console(file=stream)).is_dumb_terminal:
        with Live(board := _Board(), console=console, refresh_per_second=2):
            yield _with_findings(board.update, lambda line: console.print(Text(line, style="yellow")))
    else:
        yield _with_findings(_line_by_line(stream), partial(print, file=stream, flush=True))


def _with_findings(show: Show, say: Callable[[str], object]) -> Show:
    """Also says each finding once, however its figures change and however often it comes back."""
    said = set[tuple[str, str, int | None]]()

    def show_both(runs: list[RunResource]) -> None:
        show(runs)
        for run in runs:
            for each in run.status.findings:
                if (key := (run.uid, each.kind, each.rank)) not in said:
                    said.add(key)
                    remedy = f": {each.remedy}" if each.remedy else ""
                    say(one_line(f"{run.name} {each.kind} ({cost(each)}): {each.message}{remedy}", 2048))

    return show_both


@contextmanager
def _in_notebook() -> Iterator[Show]:
    """rich's own Live would need ipywidgets."""
    from IPython.display import display

    board, shown = _Board(), -math.inf
    output = display(board, display_id=True)

    def show(runs: list[RunResource]) -> None:
        nonlocal shown
        board.update(runs)
        if time.monotonic() > shown + _NOTEBOOK_SECONDS or any(run.status.phase != "Running" for run in runs):
            shown = time.monotonic()
            output.update(board)

    yield show
    output.update(board)


def _line_by_line(stream: TextIO) -> Show:
    last: dict[str, str] = {}

    def show(runs: list[RunResource]) -> None:
        for run in runs:
            if run.status.phase and (line := plain_line(run)) != last.get(run.uid):
                last[run.uid] = line
                print(printable(line), file=stream, flush=True)

    return show
