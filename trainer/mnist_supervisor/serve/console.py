"""A worker's one log: its own lines and its ranks', on the terminal and in the storage."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

from mnist_api.failure import TrainingError
from mnist_api.masking import mask
from mnist_api.worker import Progress
from mnist_store import LogShipper, open_folder
from mnist_store.logs import Backlog

_LINE_SECONDS = 5
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_LONGEST_LINE = 1 << 16
_LONGEST_SECRET = 1 << 13


def log_to(handler: logging.Handler) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[handler], force=True)
    for package in ("mnist_store", "mnist_supervisor", "mnist_trainer"):
        logging.getLogger(package).setLevel(logging.INFO)


class Console(logging.Handler):
    """Shows progress as a bar on a terminal, and as a plain line now and then anywhere else."""

    def __init__(self) -> None:
        super().__init__()
        self._writing = threading.RLock()
        self._backlog: Backlog | None = Backlog()
        self._shipper: LogShipper | None = None
        self._opening: threading.Thread | None = None
        self._followers: list[threading.Thread] = []
        self._last_lines: dict[int, str] = {}
        self._terminal = sys.stdout.isatty()
        self._bar: Any = None
        self._last_line, self._last_step = time.monotonic(), 0

    def emit(self, record: logging.LogRecord) -> None:
        self.write(self.format(record))

    def write(self, line: str, stream: TextIO | None = None) -> None:
        """Takes several lines too."""
        line = mask(line)
        with self._writing:
            if kept := self._shipper or self._backlog:
                kept.write(line + "\n")
            stream = stream or sys.stdout
            with contextlib.suppress(OSError):  # a closed terminal must not end the run
                if self._bar is not None:
                    self._bar.clear()
                print(
                    line.encode(stream.encoding, "replace").decode(stream.encoding), file=stream, flush=True
                )
                if self._bar is not None:
                    self._bar.refresh()

    def follow(self, pipe: int) -> None:
        def copy() -> None:
            rest, drawn = b"", 0.0
            while chunk := os.read(pipe, _LONGEST_LINE):
                *lines, rest = (rest + chunk).split(b"\n")
                # A script's progress bar redraws one line for hours. Its state is shown now and then.
                if (end := rest.rfind(b"\r", 0, -1)) >= 0:
                    states, rest = rest[:end], rest[end + 1 :]
                    if states and time.monotonic() - drawn >= _LINE_SECONDS:
                        lines, drawn = [*lines, states], time.monotonic()
                if len(rest) >= _LONGEST_LINE + _LONGEST_SECRET:  # its end may be the start of a secret
                    rest = mask(rest.decode(errors="surrogateescape")).encode(errors="surrogateescape")
                    lines, rest = [*lines, rest[:-_LONGEST_SECRET]], rest[-_LONGEST_SECRET:]
                self._copy(pipe, lines)
            self._copy(pipe, [rest] if rest else [])

        self._followers.append(threading.Thread(target=copy, name="output", daemon=True))
        self._followers[-1].start()

    def last_line(self, pipe: int) -> str:
        time.sleep(0.1)  # for what is still in the pipe
        return self._last_lines.get(pipe, "")

    def _copy(self, pipe: int, lines: list[bytes]) -> None:
        if texts := [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in lines]:
            self.write("\n".join(texts))
        if last := next(filter(str.strip, reversed(texts)), None):
            self._last_lines[pipe] = last

    def keep_nothing(self) -> None:
        """For a run without storage."""
        self._backlog = None

    def ship_to(self, folder: str, *, attempt: int | None, worker: int) -> None:
        """With all that was written so far. In a thread, because an S3 client is slow to make."""

        def begin() -> None:
            with contextlib.suppress(TrainingError):  # whoever opens the run meets it too, and reports it
                self._shipper = LogShipper(open_folder(folder), attempt, worker, backlog=self._backlog)

        if self._opening is None:
            self._opening = threading.Thread(target=begin, daemon=True)
            self._opening.start()

    def show(self, measure: Callable[[], Progress]) -> None:
        """It leaves out what a script does not make known."""
        if not (self._terminal or time.monotonic() - self._last_line >= _LINE_SECONDS):
            return
        if not (progress := measure()).step or not (progress.steps_per_second or progress.samples_per_second):
            return
        epoch = f"epoch {_part(progress.epoch, progress.total_epochs)}" if progress.epoch else ""
        rate = progress.steps_per_second
        speed = f"{rate:,.3g} steps/s" if rate and rate < 100 else f"{rate or 0:,.0f} steps/s"
        figures = [
            "" if progress.loss is None else f"loss {progress.loss:.4f}",
            speed if rate else f"{progress.samples_per_second:,.0f} images/s",
        ]
        if self._terminal:
            with self._writing, contextlib.suppress(OSError):
                self._draw(progress, epoch, _listed(*figures))
        elif progress.step != self._last_step:
            self._last_line, self._last_step = time.monotonic(), progress.step
            left = "" if progress.eta_seconds is None else f"{progress.eta_seconds:.0f} s left"
            place = _listed(epoch, f"step {_part(progress.step, progress.total_steps)}")
            self.write(f"{place}: {_listed(*figures, left)}")

    def end_progress(self) -> None:
        """Call it once the ranks have ended, so that their last lines come before the report."""
        deadline = time.monotonic() + 0.5
        for follower in self._followers:
            follower.join(max(0, deadline - time.monotonic()))
        self.close_bar()

    def close_bar(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            bar, self._bar = self._bar, None
            if bar is not None:
                bar.close()

    def finish(self, seconds: float) -> None:
        """Gives up on a storage that takes nothing for `seconds`."""
        if self._opening:
            self._opening.join(seconds)
        if self._shipper:
            self._shipper.close(seconds)

    def _draw(self, progress: Progress, epoch: str, figures: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            tqdm.set_lock(threading.RLock())  # its default is a semaphore, which needs a tidy exit
            self._bar = tqdm(
                desc=epoch,
                bar_format="{desc}",
                initial=progress.step,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
            )
        self._bar.n, self._bar.total = progress.step, progress.total_steps or None
        self._bar.bar_format = _BAR if progress.total_steps else "{desc} step {n_fmt}{postfix}"
        self._bar.set_description_str(epoch, refresh=False)
        self._bar.set_postfix_str(figures)


def _part(done: int, total: int) -> str:
    return f"{done}/{total}" if total else str(done)


def _listed(*parts: str) -> str:
    return ", ".join(filter(None, parts))
