"""The supervisor of a command. Its ranks end by exiting, and worker 0 speaks once every worker is done."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import mnist_store as storage
from mnist_api.failure import TrainingError
from mnist_api.model import Json
from mnist_api.reasons import Reason
from mnist_api.result import Result
from mnist_api.worker import Report, one_line
from mnist_runtime.logged import COLUMNS, MOST_NAMES, Entry
from mnist_store.folder import retry
from mnist_store.parts import FILES
from mnist_store.segments import Flusher
from mnist_supervisor import events, host
from mnist_supervisor.causes import explain_described, report
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.console import Console
from mnist_supervisor.ranks import wait_until
from mnist_supervisor.resume import PATIENCE_SECONDS
from mnist_supervisor.scratch import Scratch
from mnist_supervisor.script.checkpoints import PartCollector, PartReader, PartWriter
from mnist_supervisor.script.ended_loops import EndedLoops
from mnist_supervisor.script.logged import LoggedValues, plain_name
from mnist_supervisor.script.open_files import OpenFiles
from mnist_supervisor.script.result import conclude, make_result
from mnist_supervisor.script.setup import Installed, Prepared, Setup
from mnist_supervisor.script.snapshots import Snapshots
from mnist_supervisor.supervisor import Supervisor
from mnist_supervisor.zygote import RankSlot, Zygote, send_signal

if TYPE_CHECKING:
    from mnist_supervisor.tracking.tracker import Tracker

log = logging.getLogger(__name__)
_EXIT_SECONDS = 2.0  # for a rank that has raised to print its traceback and run its exit handlers
_HANDLER_SECONDS = 3.0  # for a rank that handles SIGTERM to save, once another has failed
_LEAVING_SECONDS = 300.0  # for exit handlers and Python's own end, before the stall timeout runs
_LAST_STORE_SECONDS = 1.0  # of what a stop leaves after the ranks' share of the grace period


class ScriptSupervisor(Supervisor):
    def __init__(
        self,
        config: WorkerConfig,
        console: Console,
        scratch: Scratch,
        zygote: Zygote,
        tracker: "Tracker | None" = None,
    ) -> None:
        super().__init__(config, console, scratch, zygote, tracker)
        self._installed = Installed()
        self._snapshots: Snapshots | None = None
        self._work_flusher: Flusher | None = None
        self._work_is_stored = False
        self._parts_stored: set[int] = set()
        """The workers that have nothing more to add to the snapshot."""
        self._judge.overdue = "had not ended when its grace period did, so it was killed"
        self._logged = LoggedValues(self._publisher.append_history)
        self._collector = PartCollector(config.world_size)
        self._setup: Setup | None = None
        self._prepared: Prepared | None = None
        self._writer: PartWriter | None = None
        self._reader: PartReader | None = None
        self._ended_loops: EndedLoops | None = None
        self._earlier: Json = {}
        """What the checkpoint says of the starts before this one."""
        self._first_step = 0
        self._looping: dict[int, int] = {}
        """The process of each rank that the checkpoints belong to."""
        self._raised: dict[int, Report] = {}
        self._signalled: set[int] = set()
        self._exited: set[int] = set()
        self._leaving: dict[int, float] = {}
        """When each script's process began to exit of its own accord."""
        self._open_files: OpenFiles | None = None
        self._finishing = False
        self._hearing = threading.Condition()
        self._done: dict[int, Json] = {}

    # Starting

    def successor(self, config: WorkerConfig) -> Self:
        successor = super().successor(config)
        successor._installed = self._installed
        return successor

    def _begin_ranks(self) -> None:
        self.state.script_stage = "Preparing"
        self._in_background(self._start_ranks)

    def _in_background(self, work: Callable[[], Report | None]) -> None:
        def run() -> None:
            try:
                ending = work()
            except Exception as error:
                ending = self._explain(error)
            if ending:
                self._inbox.put(events.RankEnded(ending))

        threading.Thread(target=run, daemon=True).start()

    def _start_ranks(self) -> Report | None:
        config = self._config
        self._setup = setup = Setup(config, self._publisher, self._scratch.disk, self._installed)
        self._met.wait()
        assert self._meeting
        if isinstance(prepared := setup.prepare(self._meeting), Result):
            return conclude(config, prepared)
        if config.folder and prepared.start:
            self._console.ship_to(config.folder, attempt=config.attempt, worker=config.worker)
            self._writer = PartWriter(storage.open_folder(config.folder), prepared.start, self._post)
            self._snapshots = Snapshots(config, self._meeting, self._scratch, self._writer)
        if (saved := prepared.checkpoint) and prepared.checkpoint_folder:
            self._reader = PartReader(prepared.checkpoint_folder, saved, self._scratch, len(config.ranks))
            self._earlier = saved.header.get("totals", {})
            if self._earlier:
                self._logged.resume(self._earlier["logged"])
        if config.folder and prepared.start:
            folder, saved_in = storage.open_folder(config.folder), prepared.checkpoint_folder
            self._ended_loops = EndedLoops(folder, prepared.start, prepared.checkpoint, saved_in)
        self._open_files = OpenFiles(setup.work.path) if setup.work.is_copy else None
        self._prepared, self.state.script_stage = prepared, "Training"
        log.info(
            f"the run's folder is {config.folder}" if config.folder else "no storage, so nothing is saved"
        )
        self._ranks.start(**prepared.order)
        if setup.work.is_copy and (seconds := config.spec.checkpoint.every_seconds):
            self._work_flusher = Flusher("work folder", self._store_work_meanwhile, seconds)
        return None

    # What ranks and workers say

    def _answer(self, slot: RankSlot, message: Json) -> Json | None:
        match message["kind"]:
            case "loop":
                return self._orders_for_loop(slot)
            case "fetch" if self._reader:
                return {"path": str(self._reader.fetch(message["name"]))}
            case "restored" if self._reader and self._prepared and self._prepared.checkpoint:
                self._reader.rank_is_done()
                self._first_step = self._prepared.checkpoint.step
            case "staged":
                self._take_staged(slot, message | {"header": message["header"] | {"totals": self._totals()}})
            case "logged":
                self._take_logged(slot, message["entries"])
            case "raised":
                ending = explain_described(message["error"], self._config.describe(slot.rank), self._config)
                self._raised[slot.rank] = ending
                # A helper's exception counts only if the command then fails.
                if (
                    message["pid"] in (slot.shared.pid, self._ranks.pids.get(slot.rank))
                    and not self.state.stopping
                ):
                    self._inbox.put(events.RankEnded(ending))
            case "leaving":
                self._leaving[slot.shared.pid] = time.monotonic()
            case "staging" | "noted":
                return super()._answer(slot, message)
        return None

    def _take_staged(self, slot: RankSlot, staged: Json) -> None:
        def count() -> None:
            slot.shared.saves_ended += 1

        assert self._writer
        assert self._snapshots
        if staged.get("snapshot"):
            self._snapshots.hold(slot.rank, staged)
        else:
            self._writer.submit(slot.rank, staged)
        self._writer.then(count)

    def _orders_for_loop(self, slot: RankSlot) -> Json:
        assert self._prepared
        if self._writer and self._looping.setdefault(slot.rank, slot.shared.pid) != slot.shared.pid:
            raise TrainingError(
                Reason.INVALID_CONFIG,
                "a second script of the command calls steps() or epochs(), but a run keeps the checkpoints "
                "of one: give each script a run of its own",
            )
        keeps, policy, saved = bool(self._writer), self._config.spec.checkpoint, self._prepared.checkpoint
        return {
            "rank": slot.rank,
            "world_size": self._config.world_size,
            "keeps": keeps,
            "grace_seconds": self._config.grace_seconds,
            "every_steps": keeps * policy.every_steps,
            "every_seconds": keeps * policy.every_seconds,
            "checkpoint": saved and {key: value for key, value in saved.header.items() if key != FILES},
        }

    def _take_logged(self, slot: RankSlot, entries: list[Entry]) -> None:
        own, last = dict(self.state.logged_by_rank.get(slot.rank, {})), {}
        entries = [
            (*each[:4], {plain_name(name): value for name, value in each[4].items()}) for each in entries
        ]
        for entry in entries:
            for name, value in entry[4].items():
                if name in own or len(own) < MOST_NAMES + len(COLUMNS):
                    own[name], last[name] = value, (*entry[:4], {name: value})
        self.state.logged_by_rank[slot.rank] = own
        for name in own.keys() & COLUMNS:
            setattr(slot.shared, name, own[name])
        self._logged.add(slot.rank, entries)
        if self._config.worker and not self.state.silent_workers:  # only the last, as ranks may be many
            self._post({"kind": "logged", "rank": slot.rank, "entries": list(last.values())})

    def _hear(self, message: Json) -> None:
        """On worker 0, from every worker."""
        with self._hearing:
            if message["kind"] == "logged":
                self._logged.add(message["rank"], message["entries"])
            elif message["kind"] == "noted":
                super()._hear(message)
            elif message["kind"] == "parts stored":
                self._parts_stored.add(message["worker"])
            elif message["kind"] == "done":
                self._done[message["worker"]] = message
                self._hearing.notify_all()
            elif header := self._collector.add(message):
                self._logged.write(everything=True)
                if "error" in header:
                    self._publisher.fail_save(message["step"], header["error"])
                else:
                    assert self._ended_loops
                    self._publisher.save(message["step"], *self._ended_loops.add_to(header))

    def _totals(self) -> Json:
        shared = self.state.shared[0]
        return {
            "seconds": self._earlier.get("seconds", 0) + shared.compute_seconds,
            "samples": self._earlier.get("samples", 0) + shared.samples * self._config.world_size,
            "logged": self._logged.state(),
        }

    # Watching

    def _look(self) -> None:
        self.state.logged = self._logged.last
        self.state.measure_rates()
        self._logged.write()
        self._look_at_open_files()
        self._excuse_leaving_ranks()
        super()._look()
        self._follow_ranks()

    def _excuse_leaving_ranks(self) -> None:
        """They can no longer show their work. Not for ever, as a script may hang in its exit too."""
        for shared in self.state.shared:
            began = self._leaving.get(shared.pid)
            if began and time.monotonic() - began < _LEAVING_SECONDS and host.is_alive(shared.pid):
                shared.pulse += 1
                shared.activity += 1

    def _look_at_open_files(self, *, about_to_kill: bool = False) -> None:
        if self._open_files:
            pids = {*self._ranks.pids.values(), *(shared.pid for shared in self.state.shared)} - {0}
            self._open_files.look(pids, about_to_kill=about_to_kill)

    def _show_progress(self) -> None:
        """A script prints its own."""

    def _died(self, rank: int | None, code: int) -> None:
        if rank is not None and (not code or self.state.stopping or self._stopped_itself(rank)):
            self._exited.add(rank)
            self._follow_ranks()
        elif rank in self._raised:
            self._judge.own(self._raised[rank], time.monotonic())
        elif rank is not None and code > 0:
            self._judge.own(self._explain_exit(rank, code), time.monotonic())
        else:
            super()._died(rank, code)

    def _stopped_itself(self, rank: int) -> bool:
        """On the word of a peer, which may come before that of its supervisor."""
        if stopped := self._slot(rank).shared.stage == "Stopping":
            self._stop(self._config.worker)
        return stopped

    def _explain_exit(self, rank: int, code: int) -> Report:
        if code == 128 + signal.SIGKILL and host.oom_kills() > self._oom_kills:  # as a shell passes it on
            described = {"reason": Reason.OUT_OF_MEMORY, "text": ""}
            return explain_described(described, self._config.describe(rank), self._config)
        line = one_line(self._console.last_line(self._slot(rank).output), 300)
        after = f" after printing {line!r}" if line else ""
        return report(
            Reason.EXCEPTION, f"{self._config.describe(rank)} exited with code {code}{after}: see its log"
        )

    def _slot(self, rank: int) -> RankSlot:
        return self._ranks.slots[self._config.ranks.index(rank)]

    def _follow_ranks(self) -> None:
        if self.state.stopping:
            self._signal_ranks()
        if not self._finishing and not self._judge.verdict and all(map(self._has_ended, self._ranks.slots)):
            self._finishing, stopped = True, self.state.stopping
            self._in_background(lambda: self._finish(stopped=stopped))

    def _has_ended(self, slot: RankSlot) -> bool:
        if slot.rank not in self._exited:
            return False
        # A shell dies of SIGTERM at once, while the script that it started is still saving.
        return not (self.state.stopping and host.is_alive(slot.shared.pid or -self._ranks.pids[slot.rank]))

    # Stopping

    @property
    def _has_begun(self) -> bool:
        return self._prepared is not None

    @property
    def _only_has_to_write(self) -> bool:
        return len(self._done) == self._config.workers

    def _stop_ranks(self) -> None:
        saves = any(shared.handles_stop for shared in self.state.shared)
        log.info(
            "stopping: saving a checkpoint first" if saves else "stopping: sending SIGTERM to the script"
        )
        self._signal_ranks()

    def _signal_ranks(self) -> None:
        self._look_at_open_files()
        for rank, pid in self._ranks.pids.items():
            shared = self._slot(rank).shared
            if rank not in self._signalled and rank not in self._ranks.dead and not shared.handles_stop:
                self._signalled.add(rank)
                # Not the whole group where the script is known: it would die of its loader's death.
                known = shared.pid and host.is_alive(shared.pid)
                for target in {pid, shared.pid} if known else {-pid}:
                    send_signal(target, signal.SIGTERM)

    def _can_resume(self, ending: Report) -> bool:
        return self._prepared is not None

    # Ending

    def _finish(self, *, stopped: bool) -> Report | None:
        config, shared = self._config, self.state.shared
        self._ranks.hear_out(_EXIT_SECONDS)
        wait_until(lambda: all(each.saves_begun == each.saves_ended for each in shared), float("inf"))
        if config.worker:
            retry(self._store_work, PATIENCE_SECONDS)
        self._post({"kind": "done", "worker": config.worker, "stopped": stopped})
        if config.worker:
            return None
        with self._hearing:
            self._hearing.wait_for(lambda: self._only_has_to_write or self.state.ending)
        if self.state.ending:
            return None
        retry(self._store_work, PATIENCE_SECONDS)  # last, so that of two files of one name rank 0's stays
        self._logged.write(everything=True)
        self.state.logged = self._logged.last
        if any(each["stopped"] for each in self._done.values()):
            if shared[0].stage == "Stopping":
                return report(Reason.INTERRUPTED, self._publisher.outcome_of_stop(shared[0].step))
            return report(
                Reason.INTERRUPTED, f"did so at step {shared[0].step}" if shared[0].step else "did so"
            )
        totals = self._totals()
        result = make_result(
            config,
            self.state.script_progress(),
            first_step=self._first_step,
            seconds=totals["seconds"],
            samples=totals["samples"],
        )
        self._publisher.publish(result := self._with_totals(result))
        return conclude(config, result)

    def _store_work_meanwhile(self) -> None:
        if not self.state.ending:
            self._store_work()

    def _store_work(self) -> None:
        if self._setup and self._prepared and (start := self._prepared.start):
            self._setup.work.store(start, cut_off=self._cut_off_files())

    def _cut_off_files(self) -> set[str]:
        codes = self._ranks.exit_codes.copy()
        succeeded = not self.state.stopping and list(codes.values()) == [0] * len(self._ranks.slots)
        if succeeded or not self._open_files:
            return set()
        exited = {self._ranks.pids[rank] for rank, code in codes.items() if code >= 0}
        return self._open_files.cut_off(exited | set(self._leaving))

    def _signalled_are_gone(self) -> bool:
        self._look_at_open_files()  # a handler may close one, or open one
        pids = self._ranks.pids
        return None in self._ranks.dead or not any(
            host.is_alive(pids[rank]) or host.is_alive(self._slot(rank).shared.pid or -pids[rank])
            for rank in self._signalled
        )

    def _end_ranks(self, ending: Report) -> None:
        if ending.reason != Reason.INTERRUPTED:
            raised = {rank for rank, each in self._raised.copy().items() if each.reason != Reason.PEER_LOST}
            wait_until(lambda: raised <= self._ranks.dead, _EXIT_SECONDS)
        if ending.reason != Reason.COMPLETED and not self.state.stopping:  # a stop has had its time
            self._signal_ranks()
            wait_until(self._signalled_are_gone, _HANDLER_SECONDS)
        super()._end_ranks(ending)
        self._logged.write(everything=True)
        if ending.reason == Reason.COMPLETED:
            return

        if self._work_flusher:
            self._work_flusher.close(0)

        def store() -> None:
            try:
                retry(self._store_work, PATIENCE_SECONDS if self.failed_round else 0)
            except (storage.StorageError, OSError) as error:
                log.warning("The work folder could not be stored: %s", error)

        storing = threading.Thread(target=store, daemon=True)
        storing.start()
        storing.join(_LAST_STORE_SECONDS if self.state.stopping else self._seconds_to_store)
        self._work_is_stored = not storing.is_alive()
        if not self._work_is_stored:
            log.warning("The work folder could not be stored in time, so it stays as it last was")

    def _save_snapshot(self, seconds: float) -> None:
        config, peers, writer, saved = self._config, self._peers, self._writer, self.state.checkpoint
        if not (peers and writer and self._snapshots) or 0 in (*peers.gone, *self.state.silent_workers):
            return
        step, deadline, drained = self._snapshots.step, time.monotonic() + seconds, threading.Event()
        if is_news := step is not None and step > max(
            self._publisher.newest_step, (saved and saved.step) or 0
        ):
            self._snapshots.store()
        writer.then(lambda: self._post({"kind": "parts stored", "worker": config.worker}))
        writer.then(drained.set)
        drained.wait(seconds)

        def all_have_spoken() -> bool:
            spoken = {*self._parts_stored, *peers.gone, *self.state.silent_workers}
            return self._publisher.newest_step >= (step or 0) or len(spoken) == config.workers

        if is_news and not config.worker:
            wait_until(all_have_spoken, deadline - time.monotonic())
        wait_until(lambda: self._publisher.idle, deadline - time.monotonic())

    def close(self) -> bool:
        with self._hearing:
            self._hearing.notify_all()
        if not (super().close() and self._setup and self._work_is_stored):
            return False
        if self._writer:
            self._writer.close()
        self._setup.work.discard_copy()
        return True

    def _kill_ranks(self) -> None:
        self._look_at_open_files(about_to_kill=True)
        super()._kill_ranks()
