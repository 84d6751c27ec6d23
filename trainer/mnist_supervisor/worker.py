"""A worker over all its rounds. Each round has a supervisor of its own; the zygote, log and port stay."""

import gc
import logging
import signal
import threading
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from mnist_api.rounds import FailedRound, Rounds
from mnist_api.worker import Heartbeat, Report
from mnist_store.tensorboard import load_messages
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.console import Console
from mnist_supervisor.scratch import Scratch
from mnist_supervisor.zygote import LoadRanks, Zygote

if TYPE_CHECKING:
    from mnist_supervisor.supervisor import Supervisor
    from mnist_supervisor.tracking.tracker import Tracker

log = logging.getLogger(__name__)


def _supervisor_for(config: WorkerConfig) -> "type[Supervisor]":
    """Imported after the fork, so that the zygote's imports need not wait for these."""
    if config.spec.script:
        from mnist_supervisor.script.supervisor import ScriptSupervisor

        return ScriptSupervisor
    from mnist_supervisor.supervisor import Supervisor

    return Supervisor


def _tracker_for(config: WorkerConfig) -> "Tracker | None":
    if config.spec.tracking is None or 0 not in config.ranks:
        return None
    from mnist_supervisor.tracking.tracker import Tracker

    return Tracker(config.spec.tracking.mlflow, uid=config.uid, namespace=config.namespace)


class Worker:
    """Make it before any thread, because it forks."""

    def __init__(self, config: WorkerConfig, console: Console, scratch: Scratch, load: LoadRanks) -> None:
        self._config, self._console, self._scratch = config, console, scratch
        self._zygote = Zygote(config, load, scratch.channels)
        self._tracker = _tracker_for(config)
        self._supervisor = _supervisor_for(config)(config, console, scratch, self._zygote, self._tracker)
        gc.enable()
        self._signalled: int | None = None

    def run(self) -> Report:
        ending = self._supervisor.run(self._begin)
        while (failed := self._supervisor.failed_round) and self._prepare_round(failed):
            outcome = self._supervisor.run()
            if not self._supervisor.state.met:
                log.info("the restart was given up before the workers had met again")
                break
            ending, self._config = outcome, self._supervisor.state.config
        self._zygote.kill()
        self._console.end_progress()
        if self._tracker:
            from mnist_supervisor.tracking.ending import end_tracking

            ending = ending.replace(tracking=end_tracking(self._tracker, self._config, ending))
        return ending.replace(rounds=self._rounds)

    def resume_hint(self, ending: Report) -> str | None:
        return self._supervisor.resume_hint(ending)

    def clean_up(self) -> None:
        """Last of all, since installed packages take a while to remove."""
        self._scratch.remove()

    def _begin(self) -> None:
        config, pod = self._config, self._config.mode == "pod"
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._hear_signal(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGINT})
        for pipe in self._zygote.outputs:
            self._console.follow(pipe)
        if config.ignored_fields and 0 in config.ranks:
            log.info("ignoring what only a cluster uses: %s", ", ".join(config.ignored_fields))
        if config.metrics_port is not None:
            from mnist_supervisor.http_server import serve

            # Under a launcher each rank has a supervisor, and they share a machine.
            port = config.metrics_port and config.metrics_port + config.first_local_rank
            log.info("serving metrics on port %d", serve(self, port, everywhere=pod))
        if pod and config.folder:
            self._console.ship_to(config.folder, attempt=config.attempt, worker=config.worker)
        if config.folder and 0 in config.ranks and host.thread_count(1, pod=pod) > 1:
            threading.Thread(target=load_messages, daemon=True).start()  # while imports leave a core idle

    def _hear_signal(self, number: int) -> None:
        self._signalled = number
        self._supervisor.hear_signal(number)

    def _prepare_round(self, failed: FailedRound) -> bool:
        config, last = self._config, self._supervisor
        if self._signalled or not last.close():
            return False
        self._console.close_bar()
        self._scratch.remove_staged()
        if config.mode == "pod":
            self._scratch.remove_build_locks()
        if config.round:
            gc.collect()  # the supervisor before the last holds descriptors, and is part of a cycle
        where = " in place" * (config.mode == "pod")
        count = f"{config.restarts + 1} of {config.restarts + config.restarts_left}"
        log.info("restarting%s (%s): %s", where, count, failed.message)
        saved, account = last.state.checkpoint, last.state.meter.account
        self._supervisor = last.successor(
            replace(
                config,
                rounds=config.rounds.after(failed),
                restarts=config.restarts + 1,
                restarts_left=config.restarts_left - 1,
                account=account and account.interrupted(failed.reason, datetime.now(UTC)),
                resume=last.state.resume,
                overwrite=config.overwrite and not last.owns_folder,
                saved_step=saved.step if saved and saved.step else config.saved_step,
            )
        )
        if self._signalled:  # the last supervisor got it
            self._supervisor.hear_signal(self._signalled)
        return True

    @property
    def _rounds(self) -> Rounds | None:
        state = self._supervisor.state
        rounds = (state.config if state.met else self._config).rounds
        return rounds if rounds.count else None

    # What the HTTP server asks

    @property
    def met(self) -> bool:
        state = self._supervisor.state
        return state.met or state.config.round > 0

    @property
    def watchdog_alive(self) -> bool:
        return self._supervisor.state.watchdog_alive

    def heartbeat(self) -> Heartbeat:
        return self._supervisor.state.heartbeat().replace(
            rounds=self._rounds, tracking=self._tracker and self._tracker.state
        )

    def metrics(self) -> bytes:
        return self._supervisor.state.metrics()
