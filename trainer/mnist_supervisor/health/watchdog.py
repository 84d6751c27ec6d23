"""Decides whether a run has stalled, and who stopped. It only compares samples, so it has no I/O."""

from collections.abc import Hashable, Mapping

from mnist_api.spec import START_SECONDS
from mnist_api.worker import Stage
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.health import evidence
from mnist_supervisor.health.evidence import HoldUp, RankSample, Stall

_LONGEST_GAP = 2.0
_SILENT_SECONDS = 5.0  # workers speak five times a second
_CERTAIN_SECONDS = 15
_CONFIRMED_SECONDS = 5.0  # a sample is not taken in one instant, so what it shows must last
_PAUSES = 5
_HELD_UP_SECONDS = 2.0
_DOING: dict[Stage, str] = {
    "Starting": "loading its code and data",
    "Preparing": "preparing the model",
    "Evaluating": "evaluating",
    "Saving": "saving",
}


class Watchdog:
    def __init__(self, config: WorkerConfig) -> None:
        self._config, recovery = config, config.spec.recovery
        self._timeout = recovery.stall_seconds
        self._start_timeout = max(self._timeout, recovery.start_timeout_seconds)
        self._clock = self._still = self._longest_pause = self._held_up_at = 0.0
        self._step, self._pause_in_step = 0, 0.0
        self._last_look: float | None = None
        self._seen: dict[Hashable, tuple[Hashable, float]] = {}
        self.silent: list[int] = []
        """The workers that had stopped answering at the last check. They may yet return."""
        self.hold_up: HoldUp | None = None
        """What ranks were waiting for at the last check, or a moment before."""

    def check(self, now: float, ranks: list[RankSample], messages: Mapping[int, int]) -> Stall | None:
        """`messages` counts what has arrived from each other worker that we hear from directly."""
        # A gap means that we were paused ourselves, as by Ctrl-Z, which is nobody else's fault.
        self._clock += min(now - (now if self._last_look is None else self._last_look), _LONGEST_GAP)
        self._last_look = now
        unheard = {worker: self._age(("worker", worker), count) for worker, count in messages.items()}
        self.silent = sorted(worker for worker, seconds in unheard.items() if seconds >= _SILENT_SECONDS)
        frozen = {sample: self._age(("rank", sample.rank), sample.heartbeat) for sample in ranks}
        still = self._measure_pause(ranks)

        training = bool(ranks) and all(sample.stage == "Training" for sample in ranks)
        # In other stages a rank may idle while one that is out of sight works.
        watched = len(ranks) == self._config.world_size and all(each.stage != "Stopping" for each in ranks)
        is_opaque = watched and any(sample.opaque for sample in ranks)
        are_meeting = all(sample.stage in ("Starting", "Preparing") and sample.waiting for sample in ranks)
        starting = is_opaque or (watched and are_meeting)
        self._note_hold_up(ranks if watched else [])
        unexcused = self._age("excuse", None if training or (watched and not starting) else now)
        longest = max([min(still, unexcused), *unheard.values(), *frozen.values()])
        if longest >= self._timeout:
            return self._blame(unheard, frozen)
        # A start may be slow, but not endless, as it is when NCCL has picked a dead network.
        if min(still, self._age("starting", None if starting else now)) >= self._start_timeout:
            return self._blame_the_start(ranks, is_opaque=is_opaque)
        if self._config.spec.recovery.stall_timeout_seconds is not None:
            return None
        return self._stopped(ranks) or self._certain(ranks if watched else [], starting=starting)

    def _age(self, key: Hashable, value: Hashable) -> float:
        """For how long `key` has had this value."""
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = (value, self._clock)
        return self._clock - self._seen[key][1]

    def _lasted(self, key: Hashable, holds: object) -> float:
        return self._age(key, None if holds else self._clock)

    def _measure_pause(self, ranks: list[RankSample]) -> float:
        """For how long nothing has moved. Only a pause between two steps says what a healthy one may last."""
        still = self._age("steps", tuple((sample.stage, sample.step, sample.activity) for sample in ranks))
        if (step := min((each.step for each in ranks), default=0)) != self._step:
            if self._step:
                self._longest_pause = max(self._longest_pause, self._pause_in_step)
            self._step, self._pause_in_step = step, 0.0
        self._pause_in_step = max(self._pause_in_step, still)
        self._still = still
        return still

    def _note_hold_up(self, ranks: list[RankSample]) -> None:
        waiting, calls = evidence.waiting_ranks(ranks), evidence.different_calls(ranks)
        waiting |= {each.rank for each in ranks if each.awaits_gpu and len(ranks) > 1}
        paused = self._age("step", tuple(each.step for each in ranks))
        if min(self._lasted("waiting", waiting), paused) < _HELD_UP_SECONDS:
            if (
                self._clock - self._held_up_at > _CONFIRMED_SECONDS
            ):  # a rank that gives up takes a while to die
                self.hold_up = None
            return
        cause, culprit = "for its peers", None
        if calls:
            cause = f"in different collectives ({calls})"
        elif missing := evidence.awaited_rank(ranks):
            name = evidence.missed_collective(missing, ranks)
            cause = f"for {self._config.describe(missing.rank)}" + (f" in {name}" if name else "")
            culprit = self._config.worker_of(missing.rank)
            waiting.discard(missing.rank)
        self.hold_up, self._held_up_at = HoldUp(waiting, cause, culprit), self._clock

    # Before the timeout

    def _stopped(self, ranks: list[RankSample]) -> Stall | None:
        for sample in ranks:
            if self._lasted(("stopped", sample.rank), sample.stopped and not self.silent) >= _CERTAIN_SECONDS:
                return self._blame_frozen(sample, _CERTAIN_SECONDS)
        return None

    def _certain(self, ranks: list[RankSample], *, starting: bool) -> Stall | None:
        """A stall that waiting for the timeout would only confirm."""
        recovery = self._config.spec.recovery
        must_wait = starting and recovery.start_timeout_seconds != START_SECONDS
        limit = self._start_timeout if starting else self._timeout
        stall, seconds = None, 0
        if ranks and not (self.silent or must_wait) and self._still >= _CONFIRMED_SECONDS:
            stall, seconds = self._dead_end(ranks, limit - self._still)
        is_confirmed = self._lasted("dead end", stall) >= _CONFIRMED_SECONDS
        return stall if is_confirmed and self._still >= seconds else None

    def _dead_end(self, ranks: list[RankSample], seconds_left: float) -> tuple[Stall | None, int]:
        """Why nothing can move in the time that is left, and for how long nothing must have moved."""
        config, seconds = self._config, _CERTAIN_SECONDS
        if evidence.cannot_match(ranks):
            return self._blame_a_live_rank(ranks, seconds), seconds
        if sample := next((each for each in ranks if each.stopped_child), None):
            what = f"has shown no work for {seconds} s, and its process {sample.stopped_child} is stopped"
            fix = "see what sent it SIGSTOP, and its stack in its log"
            return Stall(
                f"{config.describe(sample.rank)} {what}: {fix}", config.worker_of(sample.rank)
            ), seconds
        waiting = evidence.waiting_ranks(ranks)
        others = [each for each in ranks if each.rank not in waiting]
        if waiting and others and all(each.stuck_for > seconds_left for each in others):
            seconds = max(seconds, round(_PAUSES * self._longest_pause))
            return self._blame_a_live_rank(ranks, seconds), seconds
        return None, 0

    # Whose fault

    def _blame(self, unheard: dict[int, float], frozen: dict[RankSample, float]) -> Stall:
        config, seconds = self._config, self._timeout
        if unheard and unheard[worker := max(unheard, key=lambda each: unheard[each])] > seconds / 2:
            return Stall(
                f"{config.describe(worker * config.spec.processes)} has not answered worker {config.worker} "
                f"for {seconds} s, so it is frozen or cut off: check its node and the network between them",
                worker,
            )
        sample = max(frozen, key=lambda each: frozen[each])
        if frozen[sample] > seconds / 2:
            return self._blame_frozen(sample, seconds)
        return self._blame_a_live_rank(list(frozen), seconds)

    def _blame_frozen(self, sample: RankSample, seconds: int) -> Stall:
        return Stall(
            f"{self._config.describe(sample.rank)} has been frozen for {seconds} s at step {sample.step}: "
            "check its node, and see its stack in its log",
            self._config.worker_of(sample.rank),
        )

    def _blame_the_start(self, ranks: list[RankSample], *, is_opaque: bool) -> Stall:
        seconds = self._start_timeout
        if is_opaque and not all(each.waiting for each in ranks):
            fix = "see the log, or raise recovery.startTimeoutSeconds if they must wait"
            who, culprit = (
                (f", and ranks wait {held.cause}", held.culprit) if (held := self.hold_up) else ("", None)
            )
            return Stall(
                f"no process has shown work for {seconds} s outside the training loop{who}: {fix}", culprit
            )
        if evidence.cannot_match(ranks):
            return self._blame_a_live_rank(ranks, seconds)
        fix = "check the network between the workers; NCCL_DEBUG=INFO shows which one NCCL uses"
        return Stall(f"all ranks have waited for each other for {seconds} s: {fix}", None)

    def _blame_a_live_rank(self, ranks: list[RankSample], seconds: int) -> Stall:
        config = self._config
        if calls := evidence.different_calls(ranks):
            return Stall(
                f"the ranks have waited in different collectives for {seconds} s ({calls}): "
                "make every rank call the same ones in the same order",
                None,
            )
        if sample := evidence.awaited_rank(ranks):
            what = f"has finished no step for {seconds} s after step {sample.step}"
            excuse = "a step takes that long"
            if doing := _DOING.get(sample.stage):
                what, excuse = f"has shown no work for {seconds} s while {doing}", "it must wait"
            if sample.awaits_gpu:
                what += ", as its GPU has not finished its work"
            if name := evidence.missed_collective(sample, ranks):
                what += f", and its peers wait for it in {name}"
            fix = f"see its stack in its log, or raise recovery.stallTimeoutSeconds if {excuse}"
            return Stall(f"{config.describe(sample.rank)} {what}: {fix}", config.worker_of(sample.rank))
        return Stall(
            f"no step has ended for {seconds} s after step {ranks[0].step}, and every rank in sight waits "
            "for its peers: check the network between the workers, and see the stacks in their logs",
            None,
        )
