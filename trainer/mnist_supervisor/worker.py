"""A worker's supervisor over all its rounds. The fork server, the log and the port outlast each."""

import functools
import gc
import logging
import shlex
import signal
import threading
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from mnist_api.findings import newer_non_finite
from mnist_api.reasons import PERMANENT, UNCHARGED, Reason
from mnist_api.rounds import FailedRound, Rounds
from mnist_api.worker import Heartbeat, Report
from mnist_store.tensorboard import load_messages
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.program import Program
from mnist_supervisor.ranks.fork_server import ForkServer
from mnist_supervisor.scratch import Scratch
from mnist_supervisor.serve.console import Console

if TYPE_CHECKING:
    from mnist_supervisor.tracking.tracker import Tracker

log = logging.getLogger(__name__)


def _tracker_for(config: WorkerConfig) -> "Tracker | None":
    if config.spec.tracking is None or 0 not in config.ranks:
        return None
    from mnist_supervisor.tracking.tracker import Tracker

    return Tracker(config.spec.tracking.mlflow, uid=config.uid, namespace=config.namespace)


class Supervisor:
    """Make it before any thread, because it forks."""

    def __init__(self, config: WorkerConfig, console: Console, program: Program) -> None:
        self._config, self._console = config, console
        self._scratch = scratch = Scratch(pod=config.mode == "pod")
        self._fork_server = ForkServer(config, program.preload, scratch)
        # Only now, so that the fork server's imports need not wait for these.
        from mnist_supervisor.folder.snapshots import Snapshots
        from mnist_supervisor.round import Round
        from mnist_supervisor.setup import WorkerParts

        self._tracker = _tracker_for(config)
        gc.freeze()  # or the collection at each restart would go through all that the imports have made
        parts = WorkerParts(console, scratch, self._fork_server, self._tracker, Snapshots(config, scratch))
        self._make_round = functools.partial(Round, program=program, parts=parts)
        self._round = self._make_round(config)
        gc.enable()
        self._signalled: int | None = None

    def run(self) -> Report:
        ending = self._round.run(self._begin)
        while (failed := self._round.failed_round) and self._prepare_round(failed):
            outcome = self._round.run()
            if not self._round.state.met:
                log.info("the restart was given up before the workers had met again")
                break
            ending, self._config = outcome, self._round.state.config
        if self._round.failed_round:  # the restart has not come about
            self._round.store_snapshot()
        ending = ending.replace(checkpoint=self._round.state.checkpoint or ending.checkpoint)
        self._fork_server.kill()
        self._console.end_progress()
        if self._tracker:
            from mnist_supervisor.tracking.ending import end_tracking

            ending = ending.replace(tracking=end_tracking(self._tracker, self._config, ending))
        return ending.replace(rounds=self._earlier_rounds)

    def resume_hint(self, ending: Report) -> str | None:
        config = self._round.state.config
        if ending.reason == Reason.COMPLETED or ending.reason in PERMANENT:
            return None
        if config.mode == "pod":  # an earlier attempt may have saved, even if this one knows of nothing
            return config.resume_hint
        if not (self._round.has_left_work or (ending.checkpoint and ending.checkpoint.step is not None)):
            return None
        without = " and without --overwrite" if config.overwrite else ""
        return f"to resume, run the same command with --output {shlex.quote(str(config.folder))}{without}"

    def clean_up(self) -> None:
        """Last of all, since installed packages take a while to remove."""
        self._scratch.remove()

    def _begin(self) -> None:
        config, pod = self._config, self._config.mode == "pod"
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._hear_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGINT})
        for pipe in self._fork_server.outputs:
            self._console.follow(pipe)
        if config.metrics_port is not None:
            self._serve(config.metrics_port)
        if pod and config.folder:
            self._console.ship_to(config.folder, attempt=config.attempt, worker=config.worker)
        if config.folder and 0 in config.ranks and host.thread_count(1, pod=pod) > 1:
            threading.Thread(target=load_messages, daemon=True).start()  # while imports leave a core idle

    def _hear_signal(self, number: int, _: object) -> None:
        self._signalled = number
        self._round.hear_signal(number)

    def _prepare_round(self, failed: FailedRound) -> bool:
        config, last = self._config, self._round
        if self._signalled or not last.close():
            return False
        self._console.close_bar()
        self._scratch.remove_staged()
        if config.round:
            gc.collect()  # the round before the last holds descriptors, and is part of a cycle
        where = " in place" if config.mode == "pod" else ""
        if is_charged := failed.reason not in UNCHARGED:
            count = f"{config.restarts + 1} of {config.restarts + config.restarts_left}"
            log.info("restarting%s (%s): %s", where, count, failed.message)
        else:
            log.info("going back to take the last steps again: %s", failed.message)
        saved, account = last.state.checkpoint, last.state.meter.account
        self._round = self._make_round(
            replace(
                config,
                rounds=config.rounds.after(failed),
                restarts=config.restarts + is_charged,
                restarts_left=config.restarts_left - is_charged,
                account=account and account.interrupted(failed.reason, datetime.now(UTC)),
                resume=last.state.resume,
                non_finite=newer_non_finite(last.state.non_finite.fault, last.peers_non_finite),
                overwrite=config.overwrite and last.folder.publisher.store is None,
                saved_step=saved.step if saved and saved.step else config.saved_step,
            )
        )
        if self._signalled:  # the last round got it
            self._round.hear_signal(self._signalled)
        return True

    @property
    def _earlier_rounds(self) -> Rounds | None:
        state = self._round.state
        rounds = (state.config if state.met else self._config).rounds
        return rounds if rounds.count else None

    def _serve(self, port: int) -> None:
        from mnist_supervisor.serve.http_server import serve

        # Under a launcher each rank has a supervisor, and they share a machine.
        port = port and port + self._config.first_local_rank
        port = serve(lambda: self._round.state, self._heartbeat, port, everywhere=self._config.mode == "pod")
        log.info("serving metrics on port %d", port)

    def _heartbeat(self) -> Heartbeat:
        return self._round.state.heartbeat().replace(
            rounds=self._earlier_rounds, tracking=self._tracker and self._tracker.state
        )
