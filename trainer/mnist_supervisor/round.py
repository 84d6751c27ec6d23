"""One round of a worker: it meets its peers, starts and watches its ranks, and decides how it ends."""

import contextlib
import logging
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable

from mnist_api.findings import NonFinite
from mnist_api.model import Json
from mnist_api.reasons import PERMANENT, Reason
from mnist_api.rounds import FailedRound
from mnist_api.worker import Report
from mnist_store import SaverState
from mnist_supervisor import events, host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import wait_until
from mnist_supervisor.folder import work_peers
from mnist_supervisor.folder.opening import AlreadyFinishedError
from mnist_supervisor.folder.rescue import Rescue
from mnist_supervisor.health import non_finite
from mnist_supervisor.health.evidence import HoldUp
from mnist_supervisor.health.explanations import explain, explain_death, explain_described, is_timeout, report
from mnist_supervisor.health.failure_cause import FailureClassifier, RoundOutcome
from mnist_supervisor.health.restart_policy import failed_round, may_restart
from mnist_supervisor.health.usage import UsageMeter
from mnist_supervisor.health.watchdog import Watchdog
from mnist_supervisor.peers.client import RendezvousClient
from mnist_supervisor.peers.server import RendezvousServer
from mnist_supervisor.program import Program
from mnist_supervisor.requests import RankRequests
from mnist_supervisor.setup import Setup, WorkerParts

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.2
_USAGE_SECONDS = 0.55
_SAVE_SECONDS = 2.0
_HISTORY_SECONDS = 1.0
_LAST_STORE_SECONDS = 2.0  # of what a stop leaves after the ranks' share of the grace period
_RETURN_SECONDS = 30  # for the other workers to end the last round, beyond what they may take to store


class Round:
    def __init__(self, config: WorkerConfig, program: Program, parts: WorkerParts) -> None:
        self._config, self._program, self._console = config, program, parts.console
        self._inbox: events.Inbox = queue.SimpleQueue()
        peers = work_peers.WorkPeers(config, self._post, self._post_to_all, self._absent_workers)
        self._setup = setup = Setup(config, parts, program.folder_format, self._inbox, self._post, peers)
        self._ranks, self.folder, self._publisher = setup.ranks, setup.folder, setup.folder.publisher
        self.state = setup.state
        self.state.omitted_figures = program.omitted_figures
        self.failed_round: FailedRound | None = None
        """Set at the end, if all workers are to begin another round."""
        storing = max(config.grace_seconds, config.spec.recovery.stall_seconds)
        self._meeting_deadline = time.monotonic() + storing + _RETURN_SECONDS
        self._cause, self._watchdog = FailureClassifier(config), Watchdog(config)
        self._hold_up: HoldUp | None = None
        self._usage, self._next_usage = UsageMeter(config, self.state.shared), 0.0
        self._nodes: dict[int, str | None] = {}
        self.peers_non_finite: NonFinite | None = None
        """On another worker, what worker 0 has ended the round with."""
        self._peers: RendezvousServer | RendezvousClient | None = None
        self._oom_kills, self._interrupts, self._is_finishing = host.oom_kills(), 0, False
        self._rescued: SaverState | None = None
        self._done: dict[int, bool] = {}
        """On worker 0, the workers whose ranks have ended, and whether they were stopped."""

    def run(self, first: Callable[[], None] = lambda: None) -> Report:
        """`first` comes before the ranks are started."""
        try:
            if self._config.leads:
                self._peers = RendezvousServer(self._config, self._inbox, self._hear)
            else:
                self._peers = RendezvousClient(self._config, self._inbox, self._hear)
            self._ranks.serve(RankRequests(self._setup, self._inbox, self._explain).converse)
            first()
            self._in_background(lambda: self._ranks.start(self._program.prepare(self._setup)))
            next_look = 0.0
            while not self._cause.outcome:
                with contextlib.suppress(queue.Empty):
                    self._handle(self._inbox.get(timeout=max(0, next_look - time.monotonic())))
                if time.monotonic() >= next_look and not self._cause.outcome:
                    self._look()
                    next_look = time.monotonic() + _LOOK_SECONDS
                self._cause.look_at_clock(time.monotonic())
        except Exception as error:
            self._report(self._explain(error))
        assert self._cause.outcome
        return self._end(self._cause.outcome)

    def hear_signal(self, number: int) -> None:
        self._inbox.put(events.Signalled(number))

    def close(self) -> bool:
        """Frees what the next round needs, and says whether that worked."""
        if self._peers:
            self._peers.close()
        return self._ranks.close() and self.folder.close()

    @property
    def has_left_work(self) -> bool:
        return self.folder.work is not None and self._ranks.is_ordered

    def _in_background(self, work: Callable[[], Report | None]) -> None:
        def run() -> None:
            try:
                ending = work()
            except Exception as error:
                ending = self._explain(error)
            if ending:
                self._inbox.put(events.Ended(ending))

        threading.Thread(target=run, daemon=True).start()

    def _explain(self, error: Exception) -> Report:
        if not isinstance(error, AlreadyFinishedError):
            return explain(error, f"worker {self._config.worker}", self._config)
        shared, result = self.state.shared[0], error.result
        shared.step = shared.total_steps = result.steps
        shared.epoch = shared.total_epochs = result.epochs or 0
        shared.loss = math.nan if result.train_loss is None else result.train_loss
        shared.accuracy = math.nan if result.accuracy is None else result.accuracy
        return self._program.folder_format.conclude(self._config, result)

    def _report(self, ending: Report) -> None:
        self._cause.own(ending, time.monotonic())

    def _post(self, message: Json) -> None:
        assert self._peers
        self._peers.post(message)

    def _post_to_all(self, message: Json) -> None:
        assert isinstance(self._peers, RendezvousServer)
        self._peers.post_to_all(message)

    def _hear(self, message: Json) -> None:
        """On worker 0 from every worker, and on the others what it posts to all."""
        if message["kind"] == work_peers.KIND:
            self.folder.work_peers.hear(message)
        elif message["kind"] == "done":
            self._done[message["worker"]] = message["stopped"]
        elif message["kind"] == "diverged":
            self.state.non_finite.hear(time.monotonic(), message["rank"], message["step"], message["what"])
        else:
            self.folder.hear(message)

    # Watching

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.Signalled(number):
                self._interrupts += number == signal.SIGINT
                self._stop(self._config.worker)
                if self._interrupts > 1:
                    self._cause.interrupt("was then forced to, without saving")
            case events.Met():
                self.state.met = True
                self._setup.meeting.set_result(event)
                self.folder.snapshots.meet(self._setup.own_address(), event)
            case events.PeerStopping(worker):
                self._stop(worker)
            case events.PeerEnded(worker) | events.PeerGone(worker) if self._needs_no_peers:
                self._done.setdefault(worker, True)
            case events.PeerEnded(worker, ending):
                if worker == 0 and ending.checkpoint:
                    self.state.checkpoint = SaverState.model_validate(ending.checkpoint.to_json())
                self.peers_non_finite = ending.non_finite
                self._cause.peer_ended(worker, ending)
            case events.PeerGone(worker):
                lost = f"worker {self._config.worker} lost worker {worker}, which left without a word"
                self._report(report(Reason.PEER_LOST, f"{lost}: see its pod", culprit=worker))
            case events.Saved(state):
                self.state.checkpoint = state
            case events.Ended(ending) if is_timeout(ending) and (
                given_up := self._given_up(self._ranks.raised)
            ):
                self._cause.gave_up(given_up, time.monotonic())
            case events.Ended(ending):
                self._report(ending)
            case events.RankDone(rank):
                self._rank_ended(rank)
            case events.ProcessDied(rank, code):
                self._process_died(rank, code)

    def _process_died(self, rank: int | None, code: int) -> None:
        config, who, last_line = self._config, f"worker {self._config.worker}", ""
        if rank is not None:
            slot, who = self._ranks.slots[rank], config.describe(rank)
            if self._program.is_clean_exit(code, self.state.stopping or slot.shared.stage == "Stopping"):
                self._rank_ended(rank)
                return
            if failure := self._ranks.raised.get(rank):
                self._handle(events.Ended(failure))
                return
            if code == -signal.SIGABRT and (error := self._ranks.if_aborted.get(rank)):
                self._report(explain_described(error, who, config))
                return
            # NCCL's watchdog aborts a rank that has waited too long. A shell passes that on as the second.
            if code in (-signal.SIGABRT, 128 + signal.SIGABRT) and (given_up := self._given_up([rank])):
                self._cause.gave_up(given_up, time.monotonic())
                return
            last_line = self._console.last_line(slot.output) if code > 0 else ""
        oom_killed = host.oom_kills() > self._oom_kills
        self._report(explain_death(code, who, config, oom_killed=oom_killed, last_line=last_line))

    def _given_up(self, ranks: Iterable[int]) -> Report | None:
        """If one of these ranks was waiting for its peers, the stall that its end stands for."""
        if (
            not (hold_up := self._hold_up)
            or (rank := min({*ranks} & {*hold_up.waiting}, default=None)) is None
        ):
            return None
        stall = hold_up.given_up_by(self._config.describe(rank))
        return report(Reason.STALLED, stall.message, culprit=stall.culprit)

    def _rank_ended(self, rank: int) -> None:
        if self._ranks.slots[rank].shared.stage == "Stopping":
            self._stop(self._config.worker)  # on the word of a peer, which may come before its supervisor's
        self._ranks.ended.add(rank)
        self._follow_ranks()

    def _follow_ranks(self) -> None:
        if self.state.stopping and not self._cause.outcome:
            self._ranks.terminate()
        if not self._is_finishing and not self._cause.outcome and self._ranks.have_ended:
            self._is_finishing, stopped = True, self.state.stopping
            self._in_background(lambda: self._finish(stopped=stopped))

    def _look(self) -> None:
        assert self._peers
        config, state = self._config, self.state
        if any(shared.stop_requested for shared in state.shared):  # a signal sent to a rank itself
            self._stop(config.worker)
        if config.round and not state.met and time.monotonic() >= self._meeting_deadline:
            self._report(report(Reason.RENDEZVOUS_TIMEOUT, "the workers did not meet again"))
        state.resume, state.missing_workers = self._publisher.check.verdict, self._peers.missing
        if self.folder.checkpoint:
            state.non_finite.is_exact = not self._publisher.check.differs
        state.checkpoint = saved = self._publisher.state or state.checkpoint
        state.refresh()
        self.folder.look()
        self._ranks.look_at_open_files()
        if saved and saved.superseded and 0 in config.ranks:  # training on would only hold the GPUs
            self._report(report(Reason.STORAGE_FAILED, str(saved.error)))
        if saved and (state.shared[0].stage, state.shared[0].step) == ("Stopping", saved.step):
            self._cause.overdue = f"saved step {saved.step}"  # the ranks only take a step that is not kept
        if time.monotonic() >= self._next_usage:
            self._look_at_usage(self._peers)
        self._look_for_stall(self._peers)
        self._follow_ranks()
        if (config.mode == "pod" or 0 in config.ranks) and state.shared[0].stage == "Training":
            self._console.show(state.progress)

    def _look_at_usage(self, peers: RendezvousServer | RendezvousClient) -> None:
        now, saves = time.monotonic(), self.folder.saves
        self._next_usage = now + _USAGE_SECONDS
        usage = self._usage.read(now, storing=saves.storing_seconds if saves else 0)
        if usages := peers.share_usage(usage):
            self._nodes = {worker: each.node for worker, each in usages.items()}
            self.state.findings.add(now, usages, self.state.progress().eta_seconds)

    def _look_for_stall(self, peers: RendezvousServer | RendezvousClient) -> None:
        state = self.state
        samples, messages = peers.exchange(self._ranks.samples(), state.checkpoint)
        if stall := self._watchdog.check(time.monotonic(), samples, messages):
            self._report(report(Reason.STALLED, stall.message, culprit=stall.culprit))
        if self._config.leads and (
            diverged := state.non_finite.check(time.monotonic(), samples, self._node_of)
        ):
            self._report(diverged)
        state.silent_workers = peers.share_silent(self._watchdog.silent)
        self._hold_up = peers.share_hold_up(self._watchdog.hold_up)
        if self._needs_no_peers:
            self._done |= {worker: True for worker in state.silent_workers if worker not in self._done}
        elif state.stopping and state.silent_workers:
            # A save needs every rank, and the next attempt waits for this one's end.
            self._cause.interrupt(f"could not save, as worker {state.silent_workers[0]} does not answer")

    def _node_of(self, rank: int) -> str | None:
        return self._nodes.get(self._config.worker_of(rank))

    # Stopping and finishing

    def _stop(self, worker: int) -> None:
        if not self._cause.stop_asked(worker, time.monotonic()):
            return
        self.state.stopping = True
        for shared in self.state.shared:
            shared.stop_requested = True
        if not (self.state.has_begun and self._peers):
            self._cause.interrupt("did so before its first step")
            return
        self._peers.announce_stop(worker)
        if self.folder.work:
            self.folder.work.expect_end()
        if any(shared.handles_stop or shared.stage == "Stopping" for shared in self.state.shared):
            log.info("stopping: saving a checkpoint first")
        else:
            log.info("stopping: sending SIGTERM to the script")
            self._cause.overdue = "had not ended when its grace period did, so it was killed"
        self._ranks.terminate()

    @property
    def _needs_no_peers(self) -> bool:
        """Worker 0 has all that is left to store: the result, or the step at which the ranks stopped."""
        shared = self.state.shared[0]
        has_last_save = shared.stage == "Stopping" and 0 < shared.step == self._publisher.newest_step
        return has_last_save or bool(self.folder.result) or len(self._done) == self._config.workers

    def _finish(self, *, stopped: bool) -> Report | None:
        """Once this worker's ranks have ended. Worker 0 speaks for all, when every worker is done."""
        config, state, folder = self._config, self.state, self.folder
        self._ranks.await_messages_of_the_dead(_SAVE_SECONDS)
        folder.finish_saves()
        if folder.work:
            folder.work.note_end()
        self._post({"kind": "done", "worker": config.worker, "stopped": stopped})
        wait_until(lambda: not config.leads or len(self._done) == config.workers or state.ending)
        if not config.leads or state.ending:
            return None
        if folder.work:
            folder.work.store_last(completed=not any(self._done.values()))
        folder.logged.write(everything=True)
        return self._last_report(stopped=any(self._done.values()))

    def _last_report(self, *, stopped: bool) -> Report:
        shared, rank, folder = self.state.shared[0], self._config.ranks[0], self.folder
        if rank:  # under a launcher
            if shared.stage == "Stopping":
                return report(Reason.INTERRUPTED, f"rank {rank} did so at step {shared.step}")
            return report(Reason.COMPLETED, f"rank {rank} is done")
        if stopped and not folder.result:
            if shared.stage == "Stopping":
                return report(Reason.INTERRUPTED, self._publisher.outcome_of_stop(shared.step))
            return report(Reason.INTERRUPTED, f"did so at step {shared.step}" if shared.step else "did so")
        result = folder.result or self._setup.publish(folder.result_of(self.state.progress()))
        return self._program.folder_format.conclude(self._config, result)

    # Ending

    def _end(self, outcome: RoundOutcome) -> Report:
        state, (origin, origins_report) = self.state, outcome.origin
        state.ending, state.checkpoint = True, self._publisher.state or state.checkpoint
        if self.folder.work:
            self.folder.work.expect_end()
        ending = state.complete(outcome.report)
        self._announce_end(origin, ending if origin == self._config.worker else origins_report)
        if ending.reason == Reason.STALLED:
            self._ranks.log_stacks()
        self._end_ranks(ending, has_diverged=origins_report.reason in non_finite.REASONS)
        if ending.reason != Reason.COMPLETED:
            self._store_for_a_resume(ending)
        saved = self._rescued or self._publisher.state or state.checkpoint
        if ending.reason == Reason.NON_FINITE_LOSS and saved and saved.step is not None:
            ending = ending.replace(message=f"{ending.message}; the checkpoint of step {saved.step} is kept")
        state.last_report = origins_report if ending.reason == Reason.PEER_LOST else ending
        self._publisher.close(_HISTORY_SECONDS)
        state.checkpoint = self._rescued or self._publisher.state or state.checkpoint
        return ending.replace(checkpoint=state.checkpoint, resume=state.resume)

    def _announce_end(self, origin: int, ending: Report) -> None:
        config, state, peers = self._config, self.state, self._peers
        if isinstance(peers, RendezvousClient):
            peers.announce_end(origin, ending)
            may_go_on = config.restarts_left or may_restart(config, ending)
            if state.met and may_go_on and not state.stopping and 0 not in state.silent_workers:
                self.failed_round = peers.await_restart()
        elif peers:
            if state.met and not (state.stopping or self._absent_workers()) and self._ranks.can_restart:
                stepped = state.shared[0].figure("first_step_time") is not None
                self.failed_round = failed_round(config, origin, ending, stepped=stepped)
            peers.announce_end(origin, ending, self.failed_round)

    def _absent_workers(self) -> set[int]:
        return {*(self._peers.gone if self._peers else ()), *self.state.silent_workers}

    def _end_ranks(self, ending: Report, *, has_diverged: bool) -> None:
        if ending.reason not in (Reason.COMPLETED, Reason.INTERRUPTED):
            # A stop has had its time. And a handler of SIGTERM might save weights that have diverged.
            self._ranks.let_exit(terminate=not (self.state.stopping or has_diverged))
        elif ending.reason == Reason.INTERRUPTED and not self.state.stopping:
            self._ranks.let_exit(terminate=True)
        self._ranks.kill(strays=self.failed_round is not None)
        self._ranks.await_messages_of_the_dead(_HISTORY_SECONDS / 2)
        self.folder.logged.write(everything=True)
        self._publisher.check.finish(completed=False)
        self.state.resume = self._publisher.check.verdict

    def _store_for_a_resume(self, ending: Report) -> None:
        folder, saved = self.folder, self._publisher.state or self.state.checkpoint
        if folder.work:
            seconds = max(_LAST_STORE_SECONDS, self._seconds_to_store)
            folder.work.end(seconds, restarts=self.failed_round is not None)
        is_in_vain = saved and saved.error and not self.failed_round  # it would only hold up the new pods
        is_final = ending.reason in PERMANENT and ending.reason != Reason.NON_FINITE_LOSS
        deadline = time.monotonic() + (0 if is_in_vain else self._seconds_to_store)
        folder.end_saves(deadline - time.monotonic(), restarts=self.failed_round is not None)
        snapshots = folder.snapshots
        snapshots.checkpoint = self._publisher.state or self.state.checkpoint or snapshots.checkpoint
        if not (self.failed_round or is_final or is_in_vain):
            self.store_snapshot(deadline - time.monotonic())
        if folder.work:
            folder.work.await_end()
            if folder.work.has_lost_changes:  # which a snapshot may name
                snapshots.disown()

    def store_snapshot(self, seconds: float | None = None) -> None:
        """For the next attempt, as the snapshots end with their pods."""

        def store_rest() -> None:
            if store := self._publisher.store:
                store.flush_history()
            self.folder.store_work()

        seconds = self._cause.seconds_left(time.monotonic()) if seconds is None else seconds
        if stored := Rescue(self.folder.snapshots, seconds, self._absent_workers, store_rest).run():
            self.state.checkpoint = self._rescued = stored

    @property
    def _seconds_to_store(self) -> float:
        """No grace period runs before a restart in place."""
        least = self._config.spec.recovery.stall_seconds / 2 if self.failed_round else 0
        return max(least, self._cause.seconds_left(time.monotonic()))
