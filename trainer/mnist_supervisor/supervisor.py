"""One round of a worker: it meets its peers, serves its ranks, watches them, and decides how it ends."""

import contextlib
import logging
import queue
import shlex
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mnist_api.model import Json
from mnist_api.reasons import PERMANENT, Reason
from mnist_api.result import Result
from mnist_api.rounds import FailedRound
from mnist_api.worker import Report
from mnist_store import HistoryRow, SaverState
from mnist_supervisor import compile_cache, events, host
from mnist_supervisor.causes import explain, explain_death, report
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.console import Console
from mnist_supervisor.goodput import GoodputMeter
from mnist_supervisor.publisher import Publisher
from mnist_supervisor.ranks import Ranks, wait_until
from mnist_supervisor.rendezvous_client import RendezvousClient
from mnist_supervisor.rendezvous_server import RendezvousServer
from mnist_supervisor.rounds import failed_round
from mnist_supervisor.scratch import Scratch
from mnist_supervisor.state import WorkerState
from mnist_supervisor.verdict import Judge, Verdict
from mnist_supervisor.watchdog import Watchdog
from mnist_supervisor.zygote import RankSlot, Zygote

if TYPE_CHECKING:
    from mnist_supervisor.tracking.tracker import Tracker

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.2
_SAVE_SECONDS = 2.0
_HISTORY_SECONDS = 1.0
_RETURN_SECONDS = 30  # for the other workers to end the last round, beyond what they may take to store


class Supervisor:
    """Of ranks that say themselves how they end. ScriptSupervisor adds what an exec'd command needs."""

    def __init__(
        self,
        config: WorkerConfig,
        console: Console,
        scratch: Scratch,
        zygote: Zygote,
        tracker: "Tracker | None" = None,
    ) -> None:
        self._config, self._console, self._scratch, self._zygote = config, console, scratch, zygote
        self._folder, self._tracker = config.folder, tracker
        self._inbox: events.Inbox = queue.SimpleQueue()
        self._oom_kills = host.oom_kills()
        self._ranks = Ranks(config, self._inbox, scratch.channels, zygote)
        meter = GoodputMeter(config.account, self._ranks.shared[0])
        self.state = WorkerState(config=config, shared=self._ranks.shared, meter=meter, resume=config.resume)
        self.failed_round: FailedRound | None = None
        """Set at the end, if all workers are to begin another round."""
        storing = max(config.grace_seconds, config.spec.recovery.stall_timeout_seconds)
        self._meeting_deadline = time.monotonic() + storing + _RETURN_SECONDS
        self._judge, self._watchdog, self._publisher = (
            Judge(config),
            Watchdog(config),
            Publisher(config, tracker),
        )
        self._peers: RendezvousServer | RendezvousClient | None = None
        self._meeting: events.Met | None = None
        self._met = threading.Event()
        self._interrupts = 0

    def run(self, first: Callable[[], None] = lambda: None) -> Report:
        """`first` comes before the ranks are started."""
        try:
            self._listen()
            first()
            self._begin_ranks()
            next_look = 0.0
            while not self._judge.verdict:
                with contextlib.suppress(queue.Empty):
                    self._handle(self._inbox.get(timeout=max(0, next_look - time.monotonic())))
                if time.monotonic() >= next_look and not self._judge.verdict:
                    self._look()
                    next_look = time.monotonic() + _LOOK_SECONDS
                self._judge.look_at_clock(time.monotonic())
        except Exception as error:
            self._judge.own(self._explain(error), time.monotonic())
        assert self._judge.verdict
        return self._end(self._judge.verdict)

    def hear_signal(self, number: int) -> None:
        self._inbox.put(events.Signalled(number))

    def close(self) -> bool:
        """Frees what the next round needs, and says whether that worked."""
        if self._peers:
            self._peers.close()
        return self._ranks.close()

    def successor(self, config: WorkerConfig) -> Self:
        return type(self)(config, self._console, self._scratch, self._zygote, self._tracker)

    @property
    def owns_folder(self) -> bool:
        return self._publisher.store is not None

    def resume_hint(self, ending: Report) -> str | None:
        if ending.reason == Reason.COMPLETED or ending.reason in PERMANENT:
            return None
        if self._config.mode == "pod":  # an earlier attempt may have saved, even if this one knows of nothing
            return self._config.resume_hint
        if not self._can_resume(ending):
            return None
        without = " and without --overwrite" if self._config.overwrite else ""
        return f"to resume, run the same command with --output {shlex.quote(str(self._folder))}{without}"

    def _can_resume(self, ending: Report) -> bool:
        return ending.checkpoint is not None and ending.checkpoint.step is not None

    def _explain(self, error: Exception) -> Report:
        return explain(error, f"worker {self._config.worker}", self._config)

    def _listen(self) -> None:
        config = self._config
        is_client = config.mode == "pod" and config.worker
        self._peers = (RendezvousClient if is_client else RendezvousServer)(config, self._inbox)
        if isinstance(self._peers, RendezvousServer):
            self._peers.on_post = self._hear
        self._ranks.serve(self._answer)

    def _post(self, message: Json) -> None:
        assert self._peers
        if not self.state.silent_workers or message["kind"] != "noted":  # a full link would hold up the rank
            self._peers.post(message)

    def _hear(self, message: Json) -> None:
        """On worker 0, from every worker."""
        self._publisher.check.add(message["rank"], message)

    def _begin_ranks(self) -> None:
        config = self._config
        self._ranks.start(
            rounds=config.rounds.to_json(), overwrite=config.overwrite, saved_step=config.saved_step
        )

    def _answer(self, slot: RankSlot, message: Json) -> Json | None:
        """Not in the main loop, as the storage may be slow."""
        publisher = self._publisher
        match message["kind"]:
            case "meeting":
                self._met.wait()
                assert self._meeting
                return vars(self._meeting)
            case "begin":
                publisher.begin()
            case "resume":
                publisher.resume(
                    manifest=message["manifest"],
                    saved=message["saved"],
                    borrowed_from=message["borrowed_from"],
                    lock=message["lock"],
                )
            case "noted":
                self._post(message | {"rank": slot.rank})
            case "ready":
                self._inbox.put(events.RankReady(slot.rank, message["folder"], message["gpu"]))
            case "compiled" if publisher.store and self._config.mode == "pod" and not self._config.round:
                threading.Thread(
                    target=compile_cache.store, args=(publisher.store.folder,), daemon=True
                ).start()
            case "history":
                publisher.append_history(HistoryRow(**row) for row in message["rows"])
            case "staging":
                size = message["size"] * (len(self._ranks.slots) if self._config.spec.script else 1)
                make = (
                    self._scratch.snapshot_folder if message.get("snapshot") else self._scratch.staging_folder
                )
                return {"path": (folder := make(size)) and str(folder)}
            case "staged":
                self._save(message)
                slot.shared.saves_ended += 1
            case "stopped":
                return {"outcome": publisher.outcome_of_stop(message["step"])}
            case "result":
                result = self._with_totals(Result.model_validate(message["result"]))
                publisher.publish(result, message["folder"] and Path(message["folder"]))
                return {"result": result.to_json()}
            case "ended":
                self._inbox.put(events.RankEnded(Report.model_validate(message["report"])))
        return None

    def _save(self, message: Json) -> None:
        publisher, is_snapshot = self._publisher, message.get("snapshot")
        if not (error := message.get("error")):
            take = publisher.hold_snapshot if is_snapshot else publisher.save_staged
            take(message["step"], message["header"], Path(message["path"]))
        elif not is_snapshot:
            publisher.fail_save(message["step"], error)

    def _with_totals(self, result: Result) -> Result:
        account = self.state.meter.finish()
        self._publisher.check.finish(completed=True)
        return result.replace(
            resume=self._publisher.check.verdict,
            restarts=self._config.restarts,
            goodput=account.goodput if account else None,
            lost_seconds=account.lost_seconds if account else None,
        )

    def _handle(self, event: events.Event) -> None:
        config, judge, now = self._config, self._judge, time.monotonic()
        match event:
            case events.Signalled(number):
                self._interrupts += number == signal.SIGINT
                self._stop(config.worker)
                if self._interrupts > 1:
                    judge.interrupt("was then forced to, without saving")
            case events.Met():
                self.state.met, self._meeting = True, event
                self._met.set()
            case events.PeerStopping(worker):
                self._stop(worker)
            case events.PeerEnded() | events.PeerGone() if self._only_has_to_write:
                pass
            case events.PeerEnded(worker, ending):
                if worker == 0 and ending.checkpoint:
                    self.state.checkpoint = SaverState.model_validate(ending.checkpoint.to_json())
                judge.peer_ended(worker, ending)
            case events.PeerGone(worker):
                lost = f"worker {config.worker} lost worker {worker}, which left without a word: see its pod"
                judge.own(report(Reason.PEER_LOST, lost, culprit=worker), now)
            case events.RankReady(rank, folder, gpu_uuid):
                self._folder = folder
                if gpu_uuid:
                    self.state.gpu_uuids[rank] = gpu_uuid
                if folder:
                    self._console.ship_to(folder, attempt=config.attempt, worker=config.worker)
            case events.Saved(state):
                self.state.checkpoint = state
            case events.RankEnded(ending):
                judge.own(ending, now)
            case events.ProcessDied(rank, code):
                self._died(rank, code)

    def _died(self, rank: int | None, code: int) -> None:
        config = self._config
        who = f"worker {config.worker}" if rank is None else config.describe(rank)
        oom_killed = host.oom_kills() > self._oom_kills
        self._judge.own(explain_death(code, who, config, oom_killed=oom_killed), time.monotonic())

    @property
    def _only_has_to_write(self) -> bool:
        """Rank 0 has handed over the step that all stopped at, so this worker no longer needs its peers."""
        return 0 in self._config.ranks and self.state.shared[0].stage == "Stopping"

    def _stop(self, worker: int) -> None:
        if not self._judge.stop_asked(worker, time.monotonic()):
            return
        self.state.stopping = True
        for shared in self.state.shared:
            shared.stop_requested = True
        if not self._has_begun:
            self._judge.interrupt("did so before its first step")
        elif self._peers:
            self._peers.announce_stop(worker)
            self._stop_ranks()

    @property
    def _has_begun(self) -> bool:
        return any(shared.stage not in ("Starting", "Preparing") for shared in self.state.shared)

    def _stop_ranks(self) -> None:
        log.info("stopping: saving a checkpoint first")

    def _look(self) -> None:
        assert self._peers
        config, state, now = self._config, self.state, time.monotonic()
        if any(shared.stop_requested for shared in state.shared):  # a signal sent to a rank itself
            self._stop(config.worker)
        if config.round and not state.met and now >= self._meeting_deadline:
            self._judge.own(report(Reason.RENDEZVOUS_TIMEOUT, "the workers did not meet again"), now)
        state.resume = self._publisher.check.verdict
        state.missing_workers = self._peers.missing
        state.checkpoint = saved = self._publisher.state or state.checkpoint
        state.refresh()
        if saved and saved.superseded and 0 in config.ranks:  # training on would only hold the GPUs
            self._judge.own(report(Reason.STORAGE_FAILED, str(saved.error)), now)
        if saved and (state.shared[0].stage, state.shared[0].step) == ("Stopping", saved.step):
            self._judge.overdue = f"saved step {saved.step}"  # the ranks only take a step that is not kept
        samples, messages = self._peers.exchange(self._ranks.samples(), state.checkpoint)
        if stall := self._watchdog.check(now, samples, messages):
            self._judge.own(report(Reason.STALLED, stall.message, culprit=stall.culprit), now)
        state.silent_workers = self._peers.share_silent(self._watchdog.silent)
        if state.stopping and state.silent_workers and not self._only_has_to_write:
            # A save needs every rank, and the next attempt waits for this one's end.
            self._judge.interrupt(f"could not save, as worker {state.silent_workers[0]} does not answer")
        self._show_progress()

    def _show_progress(self) -> None:
        config, state = self._config, self.state
        if state.shared[0].stage == "Training" and (config.mode == "pod" or 0 in config.ranks):
            self._console.show(state.progress())

    def _end(self, verdict: Verdict) -> Report:
        state, (origin, words) = self.state, verdict.origin
        state.ending, state.checkpoint = True, self._publisher.state or state.checkpoint
        ending = state.complete(verdict.report)
        self._announce_end(origin, ending if origin == self._config.worker else words)
        if ending.reason == Reason.STALLED:
            self._ranks.log_stacks()
        self._end_ranks(ending)
        self._publisher.close(_HISTORY_SECONDS)
        state.checkpoint = self._publisher.state or state.checkpoint
        return ending.replace(checkpoint=state.checkpoint, resume=state.resume)

    def _announce_end(self, origin: int, words: Report) -> None:
        config, state, peers = self._config, self.state, self._peers
        if peers is None:
            return
        all_are_here = state.met and not (state.stopping or state.silent_workers or peers.gone)
        if isinstance(peers, RendezvousClient):
            peers.announce_end(origin, words)
            if state.met and config.restarts_left and not state.stopping and 0 not in state.silent_workers:
                self.failed_round = peers.await_restart()
            return
        if all_are_here and self._ranks.can_restart:
            stepped = state.shared[0].figure("first_step_time") is not None
            self.failed_round = failed_round(config, origin, words, stepped=stepped)
        peers.announce_end(origin, words, self.failed_round)

    def _end_ranks(self, ending: Report) -> None:
        if ending.reason not in (Reason.COMPLETED, Reason.INTERRUPTED):
            wait_until(self._saves_are_over, _SAVE_SECONDS)
        self._kill_ranks()
        self._ranks.hear_out(_HISTORY_SECONDS / 2)
        self._publisher.check.finish(completed=False)
        self.state.resume = self._publisher.check.verdict
        saved = self._publisher.state or self.state.checkpoint
        is_in_vain = saved and saved.error and not self.failed_round  # it would only hold up the new pods
        if ending.reason != Reason.COMPLETED and ending.reason not in PERMANENT and not is_in_vain:
            self._save_snapshot(self._seconds_to_store)

    @property
    def _seconds_to_store(self) -> float:
        """No grace period runs before a restart in place."""
        seconds = self._judge.seconds_left(time.monotonic())
        return (
            max(seconds, self._config.spec.recovery.stall_timeout_seconds / 2)
            if self.failed_round
            else seconds
        )

    def _save_snapshot(self, seconds: float) -> None:
        self._publisher.save_snapshot()
        wait_until(lambda: self._publisher.idle, seconds)

    def _kill_ranks(self) -> None:
        self._ranks.kill(strays=self.failed_round is not None)

    def _saves_are_over(self) -> bool:
        live = [slot.shared for slot in self._ranks.slots if slot.rank not in self._ranks.dead]
        return all(each.saves_begun == each.saves_ended for each in live) and self._publisher.idle
