"""Decides whether a run has stalled, and who stopped. It only compares samples, so it has no I/O."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from mnist_api.worker import Stage
from mnist_supervisor.config import WorkerConfig

_LONGEST_GAP = 2.0
_SILENT_SECONDS = 5.0  # workers speak five times a second
_NAMED_CALLS = 3
_DOING: dict[Stage, str] = {
    "Starting": "loading its code and data",
    "Preparing": "preparing the model",
    "Evaluating": "evaluating",
    "Saving": "saving",
}


class RankSample(NamedTuple):
    rank: int
    stage: Stage
    step: int
    heartbeat: int
    """Changes as long as the process is not frozen."""
    waiting: bool
    activity: int = 0
    """Changes with work that is no step."""
    collectives: int = 0
    awaited: str = ""
    """The call in which it waits for its peers, if its stack shows one."""
    opaque: bool = False
    """Its command has taken no step, or has gone on to something else, and does not say what it does."""


class Stall(NamedTuple):
    message: str
    culprit: int | None


class Watchdog:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._timeout = config.spec.recovery.stall_timeout_seconds
        self._clock = 0.0
        self._last_look: float | None = None
        self._seen: dict[Hashable, tuple[Hashable, float]] = {}
        self.silent: list[int] = []
        """The workers that had stopped answering at the last check. They may yet return."""

    def check(self, now: float, ranks: list[RankSample], messages: Mapping[int, int]) -> Stall | None:
        """`messages` counts what has arrived from each other worker that we hear from directly."""
        # A gap means that we were paused ourselves, as by Ctrl-Z, which is nobody else's fault.
        self._clock += min(now - (now if self._last_look is None else self._last_look), _LONGEST_GAP)
        self._last_look = now
        unheard = {worker: self._age(("worker", worker), count) for worker, count in messages.items()}
        self.silent = sorted(worker for worker, seconds in unheard.items() if seconds >= _SILENT_SECONDS)
        frozen = {sample: self._age(("rank", sample.rank), sample.heartbeat) for sample in ranks}
        still = self._age("steps", tuple((sample.stage, sample.step, sample.activity) for sample in ranks))

        training = bool(ranks) and all(sample.stage == "Training" for sample in ranks)
        # In other stages a rank may idle while one that is out of sight works.
        watched = len(ranks) == self._config.world_size and all(each.stage != "Stopping" for each in ranks)
        is_opaque = watched and any(sample.opaque for sample in ranks)
        are_meeting = all(sample.stage in ("Starting", "Preparing") and sample.waiting for sample in ranks)
        starting = is_opaque or (watched and are_meeting)
        unexcused = self._age("excuse", None if training or (watched and not starting) else now)
        longest = max([min(still, unexcused), *unheard.values(), *frozen.values()])
        if longest >= self._timeout:
            return self._blame(unheard, frozen)

        # A start may be slow, but not endless, as it is when NCCL has picked a dead network.
        seconds = max(self._timeout, self._config.spec.recovery.start_timeout_seconds)
        if min(still, self._age("starting", None if starting else now)) < seconds:
            return None
        if is_opaque:
            fix = "see the log, or raise recovery.startTimeoutSeconds if they must wait"
            return Stall(f"no process has shown work for {seconds} s outside the training loop: {fix}", None)
        fix = "check the network between the workers; NCCL_DEBUG=INFO shows which one NCCL uses"
        return Stall(f"all ranks have waited for each other for {seconds} s: {fix}", None)

    def _age(self, key: Hashable, value: Hashable) -> float:
        """For how long `key` has had this value."""
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = (value, self._clock)
        return self._clock - self._seen[key][1]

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
            return Stall(
                f"{config.describe(sample.rank)} has been frozen for {seconds} s at step {sample.step}: "
                "check its node, and see its stack in its log",
                config.worker_of(sample.rank),
            )
        return self._blame_a_live_rank(list(frozen))

    def _blame_a_live_rank(self, ranks: list[RankSample]) -> Stall:
        config, seconds = self._config, self._timeout
        if calls := _different_calls(ranks):
            return Stall(
                f"the ranks have waited in different collectives for {seconds} s ({calls}): "
                "make every rank call the same ones in the same order",
                None,
            )
        # In synchronous training all ranks stop together. The one at fault is the one that does not wait.
        most = max(each.collectives for each in ranks)
        behind = [each for each in ranks if each.collectives < most]
        if suspects := [each for each in ranks if not each.waiting] or behind:
            sample = min(suspects, key=lambda each: (bool(each.awaited), each.collectives, each.step))
            what = f"has finished no step for {seconds} s after step {sample.step}"
            excuse = "a step takes that long"
            if doing := _DOING.get(sample.stage):
                what, excuse = f"has shown no work for {seconds} s while {doing}", "it must wait"
            fix = f"see its stack in its log, or raise recovery.stallTimeoutSeconds if {excuse}"
            return Stall(f"{config.describe(sample.rank)} {what}: {fix}", config.worker_of(sample.rank))
        return Stall(
            f"no step has ended for {seconds} s after step {ranks[0].step}, and every rank in sight waits "
            "for its peers: check the network between the workers, and see the stacks in their logs",
            None,
        )


def _different_calls(ranks: list[RankSample]) -> str:
    """The first rank in each, if all wait and not in the same."""
    calls: dict[str, int] = {}
    for sample in sorted(ranks):
        calls.setdefault(sample.awaited, sample.rank)
    if "" in calls or len(calls) < 2:
        return ""
    return ", ".join(f"rank {rank} in {call}" for call, rank in list(calls.items())[:_NAMED_CALLS])
