"""How a run looks while it is watched."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from mnist_api.reasons import BLOCKING, Reason
from mnist_api.status import Display, Status
from mnist_api.worker import Progress, one_line
from mnist_client.kube.runs import NO_OPERATOR, RunResource
from mnist_client.messages import count

_WIDEST = 100
_SILENCE_SECONDS = 10
_COLOURS = {"Running": "cyan", "Succeeded": "green", "Failed": "red", "Restarting": "yellow"}


class Dashboard:
    """Everything goes in as Text, which rich does not read as markup."""

    def __init__(self, run: RunResource) -> None:
        self._run, self._losses = run, dict[int, float]()
        self._moved = time.monotonic()

    def update(self, run: RunResource) -> None:
        if _position(run.status) != _position(self._run.status):
            self._moved = time.monotonic()
        if (progress := run.status.progress) and progress.loss is not None:
            # A restart goes back to its checkpoint, and so does the curve.
            kept = {step: loss for step, loss in self._losses.items() if step < progress.step}
            self._losses = kept | {progress.step: progress.loss}
        self._run = run

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        status, still = self._run.status, time.monotonic() - self._moved
        colour = "yellow" if status.reason in BLOCKING else _COLOURS.get(status.phase or "", "default")
        headline = _headline(status), f"bold {colour}"
        yield Text.assemble((self._run.name, "bold"), "  ", headline, "  ", _health(status, still))
        if status.progress:
            yield from self._progress(status.progress, colour, options)
        is_ignored = not status.phase and still >= _SILENCE_SECONDS
        if message := _message(status) or (NO_OPERATOR if is_ignored else ""):
            yield Text(message, style="default" if status.reason == Reason.COMPLETED else colour)

    def _progress(self, progress: Progress, colour: str, options: ConsoleOptions) -> RenderResult:
        room = max(5, min(options.max_width, _WIDEST) - 2 * len(str(progress.total_steps)) - 15)
        yield Text.assemble("step  ", _bar(progress, room, colour, ascii_only=options.ascii_only))
        if losses := list(self._losses.values()):
            curve = sparkline(losses, room, ascii_only=options.ascii_only)
            loss = (self._run.status.display or Display()).loss or ""
            yield Text.assemble("loss  ", (curve, colour), " " if curve else "", loss)
        if figures := _joined(_figures(self._run.status)):
            yield Text(f"      {figures}")


def plain_line(run: RunResource) -> str:
    status = run.status
    display, progress, facts = status.display or Display(), status.progress, []
    if progress and status.phase == "Running":
        loss = display.loss and f"loss {display.loss}"
        facts = [f"step {_steps(progress)}", loss, *_figures(status)]
    detail = "; ".join(filter(None, [_joined(facts), _message(status)]))
    return f"{run.name} {_headline(status)}{f': {detail}' if detail else ''}"


def sparkline(values: Sequence[float], width: int, *, ascii_only: bool = False) -> str:
    """On a logarithmic scale, since a loss falls fast and then for long."""
    if len(values) < 2:
        return ""
    marks, width = "_.-=*#" if ascii_only else "▁▂▃▄▅▆▇█", min(width, len(values))
    means = [
        fmean(values[at * len(values) // width : (at + 1) * len(values) // width]) for at in range(width)
    ]
    heights = [math.log(max(mean, 1e-6)) for mean in means]
    low, span = min(heights), max(heights) - min(heights) or 1
    return "".join(marks[round((height - low) / span * (len(marks) - 1))] for height in heights)


def _bar(progress: Progress, room: int, colour: str, *, ascii_only: bool) -> Text:
    if not progress.total_steps:
        return Text(_steps(progress))
    done = min(1, progress.step / progress.total_steps)
    full, empty = "#." if ascii_only else "█░"
    filled = math.floor(done * room)
    figures = f" {math.floor(done * 100):3d}%  {_steps(progress)}"
    return Text.assemble((full * filled, colour), (empty * (room - filled), "dim"), figures)


def _steps(progress: Progress) -> str:
    """An unchanged script does not say how many it will make."""
    return f"{progress.step}/{progress.total_steps}" if progress.total_steps else str(progress.step)


def _position(status: Status) -> object:
    return status.phase, status.reason, status.progress and status.progress.step


def _headline(status: Status) -> str:
    routine = status.reason in (None, Reason.TRAINING, Reason.COMPLETED, Reason.SUSPENDED)
    return one_line(status.phase or "Submitted" if routine else f"{status.phase} ({status.reason})")


def _health(status: Status, still: float) -> str:
    ready, restarts = status.display and status.display.ready, sum(status.restarts_by_cause.values())
    facts = [
        f"{ready} workers ready" if ready and not status.finished else None,
        count(restarts, "restart") if restarts else None,
        f"no change for {still:.0f}s" if still >= _SILENCE_SECONDS and not status.finished else None,
    ]
    return _joined(facts)


def _message(status: Status) -> str:
    """While training, the message's first part only repeats the figures. The rest are warnings."""
    message = status.message or ""
    return one_line(message.partition("; ")[2] if status.reason == Reason.TRAINING else message, 2048)


def _figures(status: Status) -> list[str | None]:
    display, newest = status.display or Display(), status.result or status.progress
    logged = (newest and newest.metrics) or {}
    counts_steps = bool(status.progress and status.progress.steps_per_second) or not display.throughput
    images = display.throughput and display.throughput.replace("/s", " images/s")
    return [
        display.epoch and f"epoch {display.epoch}",
        display.accuracy and f"accuracy {display.accuracy}",
        *(f"{name} {value:.4g}" for name, value in logged.items()),
        display.steps_per_second and f"{display.steps_per_second} steps/s" if counts_steps else images,
        display.eta and f"{display.eta} left",
    ]


def _joined(facts: Sequence[str | None]) -> str:
    return one_line(", ".join(filter(None, facts)))
