"""The one process of a rank that trains, and what it tells its supervisor."""

import atexit
import contextlib
import fcntl
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from math import isfinite
from pathlib import Path
from typing import Any, NoReturn

from mnist_runtime.activity import ActivityMonitor
from mnist_runtime.channel import (
    CHANNEL_VARIABLE,
    STEPS_WITHOUT_LOOP,
    TRAINS_ON_FILE,
    TRIAL_VARIABLE,
    RankChannel,
)
from mnist_runtime.divergence import DivergenceCheck, Fault
from mnist_runtime.logged import COLUMNS, LogBuffer
from mnist_runtime.profiler import Profiler
from mnist_runtime.state import STAGES
from mnist_runtime.timing import BREAK, STEP, StepTimer

_ENTRIES_IN_A_MESSAGE = 200
_UPDATE_SECONDS = 0.2
_TRAINING = STAGES.index("Training")
attached: "Session | None" = None
"""Code that runs in every step reads this, as a call would show in the time of a short one."""
_tried = False


class Session:
    def __init__(self, folder: Path) -> None:
        self._busy, self._closed = threading.Lock(), True  # to the heartbeat, until all is there
        self.channel = RankChannel(folder, self._on_heartbeat)
        self.shared = shared = self.channel.shared
        self._log, self.divergence = LogBuffer(), DivergenceCheck(shared)
        self.timer, self.profiler = StepTimer(shared), Profiler(shared, folder)
        self.look_for_work: Callable[[], None] = lambda: None
        """Called with each heartbeat, to note in `shared` whether the rank works or waits."""
        self.send_notes: Callable[[], None] = lambda: None
        """Called whenever logged values are sent: with each heartbeat, before a save, and at the end."""
        self.counts_optimizer_steps = True
        """Until `steps()` takes over the counting."""
        self.step_in_progress = False
        self.has_captured_step = False
        """An optimizer's is in a CUDA graph, whose replays are not seen."""
        self.learning_rate: float | None = None
        self.loader_workers = -1
        """Of the DataLoader that gave the last batch."""
        self.is_muted = False
        """While the script does again what the history already has, or does what will not be kept."""
        self.noted: dict[str, Any] | None = None
        """Collects the loss and the accuracy during a step that is noted."""
        self.trial_plan = os.environ.get(TRIAL_VARIABLE)
        self._calls_after_loop = 0
        self._step_ended = self._next_update = 0.0
        self._closed = False
        atexit.register(self._close)

    def log(self, values: dict[str, Any]) -> None:
        shared = self.shared
        shared.activity += 1
        if self.noted is not None:
            self.noted.update({name: values[name] for name in COLUMNS if name in values})
        if self.is_muted:
            return
        step = shared.step + self.step_in_progress
        self._log.waiting.append((step, shared.epoch, time.time(), self.learning_rate, values))
        # One that is no float has yet to come from its device.
        if type(loss := values.get("loss")) is float and not isfinite(loss):
            self.divergence.see_logged_loss(loss, step)
            if not self.step_in_progress:
                self._halt_at(self.divergence.after_step())

    def begin_timing(self) -> None:
        """The time since the last step belongs to none."""
        self.timer.note(BREAK)
        self._next_update = 0

    def end_step(self, step: int) -> None:
        timer, self.shared.step = self.timer, step
        timer.marks.append((STEP, None, timer.mark()))
        self._step_ended = now = time.time()
        if now >= self._next_update or self.divergence.suspicion:
            self._after_step(now)

    def _after_step(self, now: float) -> None:
        """All that need not be done after every one."""
        shared, timer = self.shared, self.timer
        timer.thread, timer.is_in_span = threading.get_ident(), False
        shared.stage_index, shared.loader_workers = _TRAINING, self.loader_workers
        self._show_steps()
        if self.divergence.suspicion or 0 < shared.suspect_step <= shared.step:
            self._halt_at(self.divergence.after_step())
        if shared.profile_steps:
            self.profiler.end_step()
        self._next_update = 0 if shared.profile_steps else now + _UPDATE_SECONDS
        if self.trial_plan and self.counts_optimizer_steps and sum(shared.step_buckets) > STEPS_WITHOUT_LOOP:
            os._exit(0)

    def see_call_in_trial(self) -> None:
        """Of an optimizer, once a loop has begun. `verify` cannot cut short what follows the loop."""
        self._calls_after_loop = 0 if self.shared.handles_stop else self._calls_after_loop + 1
        if self._calls_after_loop > STEPS_WITHOUT_LOOP:
            Path(json.loads(str(self.trial_plan))["folder"], TRAINS_ON_FILE).touch()
            sys.stdout.flush()
            os._exit(0)

    def _show_steps(self) -> None:
        self.timer.add_up()
        if self._step_ended:
            self.shared.mark_step_time(self._step_ended)

    def send_logged(self) -> None:
        self._show_steps()
        with self._busy:
            self._send(wait=True)

    def check_before_saving(self, unless: Collection[tuple[int, int]]) -> None:
        """It never returns if training has diverged, so nothing is replaced.

        `unless` has the address and the size of each tensor whose copy the caller checks.
        """
        self._halt_at(self.divergence.before_keeping(unless=unless))

    def before_own_save(self, content: Any) -> None:
        """The same for a save that the script makes itself, in any thread."""
        self._halt_at(self.divergence.before_own_save(content))

    def _halt_at(self, fault: Fault | None) -> None:
        """An exception could be caught, and a `finally` might save."""
        if fault:
            with self._busy:
                self._send(wait=True)
            self.report_divergence(fault)

    def report_divergence(self, fault: Fault) -> NoReturn:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        self.channel.tell("diverged", **fault._asdict())
        while True:
            time.sleep(60)

    def _send(self, *, wait: bool) -> None:
        self.send_notes()
        entries = self._log.take(wait=wait)
        self.divergence.collect()
        for step, *_, values in entries:
            if not isfinite(loss := values.get("loss", 0)):
                self.divergence.see_logged_loss(loss, step)
        for at in range(0, len(entries), _ENTRIES_IN_A_MESSAGE):
            self.channel.tell("logged", entries=entries[at : at + _ENTRIES_IN_A_MESSAGE])

    def _on_heartbeat(self) -> None:
        with self._busy:
            if self._closed:  # a thread that is inside torch when Python ends aborts the process
                return
            with contextlib.suppress(RuntimeError):  # a broken device is for the script to find
                self._send(wait=False)
                self.look_for_work()

    def _close(self) -> None:
        if attached is self:
            has_failed = hasattr(sys, "last_value")
            with self._busy:
                self._closed = True
                self._send(wait=not has_failed)
            self.profiler.stop()
            with contextlib.suppress(RuntimeError):  # the device may be what has failed
                self._show_steps()
            if not has_failed and self.shared.stage != "Stopping":
                self._halt_at(self.divergence.before_keeping(with_state=False))
            self.channel.ask("leaving")


def attach() -> Session | None:
    """None without a supervisor, and in a loader's worker or any other helper of the training process."""
    global attached, _tried
    if not _tried:
        _tried = True
        if (folder := os.environ.get(CHANNEL_VARIABLE)) and not _is_loader_worker() and _claim(Path(folder)):
            attached = Session(Path(folder))
            attached.look_for_work = ActivityMonitor(attached.shared, attached.timer).look
            os.register_at_fork(after_in_child=_forget)
    return attached


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _claim(folder: Path) -> bool:
    """The lock ends with this process, so a command may run one script after another."""
    try:
        fcntl.lockf(os.open(folder / "claim", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _forget() -> None:
    global attached
    attached = None
