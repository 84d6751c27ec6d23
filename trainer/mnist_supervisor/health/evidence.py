"""What one sample of every rank says about who waits for whom. Pure functions, with no clock."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from mnist_api.worker import Stage

_NAMED_CALLS = 3


class Group(NamedTuple):
    """One rank's place in a process group."""

    key: str
    begun: int
    """How many collectives."""
    number: int = 0
    name: str = ""
    """With `number`, of the oldest that is not over, where that is known."""


class RankSample(NamedTuple):
    rank: int
    stage: Stage
    step: int
    heartbeat: int
    """Changes as long as the process is not frozen."""
    waiting: bool
    activity: int = 0
    """Changes with work that is no step."""
    groups: tuple[Group, ...] = ()
    awaited: str = ""
    """The call in which it waits for its peers, if its stack shows one."""
    opaque: bool = False
    """Its command has taken no step, or has gone on to something else, and does not say what it does."""
    awaits_gpu: bool = False
    stopped: bool = False
    """By a signal, and not by a debugger."""
    stopped_child: str = ""
    stuck_for: float = 0
    """For so many seconds at least, no thread of its processes can go on by itself."""
    non_finite_step: int = 0
    """At which its own loss was not finite, while that matters."""
    is_cleared: bool = False
    """It has finite weights beyond the step at which the run last diverged."""

    @classmethod
    def parse(cls, fields: list[Any]) -> "RankSample":
        sample = cls(*fields)
        return sample._replace(groups=tuple(Group(*each) for each in sample.groups))


class Stall(NamedTuple):
    message: str
    culprit: int | None


class HoldUp(NamedTuple):
    """Ranks that wait for their peers. It may be harmless."""

    waiting: Collection[int]
    cause: str
    """Goes on from "waiting"."""
    culprit: int | None

    def among(self, ranks: list[RankSample]) -> "HoldUp":
        return self._replace(waiting=[each.rank for each in ranks if each.rank in self.waiting])

    def given_up_by(self, who: str) -> Stall:
        fix = "see the stacks in the log, or raise the timeout that the script gives its process group"
        return Stall(f"{who} gave up waiting {self.cause}: {fix}", self.culprit)


def _fewest_begun(ranks: list[RankSample]) -> dict[str, int]:
    fewest: dict[str, int] = {}
    for group in (group for sample in ranks for group in sample.groups):
        fewest[group.key] = min(group.begun, fewest.get(group.key, group.begun))
    return fewest


def ranks_ahead(ranks: list[RankSample]) -> set[int]:
    """Those that have begun a collective which another member of its group has not."""
    fewest = _fewest_begun(ranks)
    return {each.rank for each in ranks if any(group.begun > fewest[group.key] for group in each.groups)}


def waiting_ranks(ranks: list[RankSample]) -> set[int]:
    """NCCL's calls do not block the host, so there a rank that is ahead waits wherever it needs its GPU."""
    ahead = ranks_ahead(ranks)
    return {each.rank for each in ranks if each.waiting or (each.awaits_gpu and each.rank in ahead)}


def awaited_rank(ranks: list[RankSample]) -> RankSample | None:
    """In synchronous training all ranks stop together. The one at fault is the one that does not wait."""
    waiting, ahead = waiting_ranks(ranks), ranks_ahead(ranks)
    if not waiting and len(ranks) > 1 and all(each.awaits_gpu for each in ranks):
        return None  # one GPU hangs, or the network does
    if len(ranks) > 1:  # one that its GPU keeps from showing its collectives may well be in one
        ranks = [each for each in ranks if each.groups or not each.awaits_gpu]
    behind = [each for each in ranks if ahead and each.rank not in ahead]
    suspects = [each for each in ranks if each.rank not in waiting] or behind

    def innocence(sample: RankSample) -> tuple[int, ...]:
        return bool(sample.awaited), sample.rank in ahead, sample.awaits_gpu, sample.step

    return min(suspects, key=innocence, default=None)


def missed_collective(missing: RankSample, ranks: list[RankSample]) -> str:
    """Such as `all_reduce`: one that others are in and `missing` has not begun. Empty if none is known."""
    begun = {group.key: group.begun for group in missing.groups}
    groups = (group for sample in ranks for group in sample.groups if group.key in begun)
    return next((group.name for group in groups if group.name and group.number > begun[group.key]), "")


def cannot_match(ranks: list[RankSample]) -> bool:
    """Whether all ranks are held in collectives that can never end.

    Either each waits for another, which makes a circle, or two have begun different ones as the same.
    Calls in different lines prove nothing, as they may well be one collective.
    """
    if not ranks or not all(each.waiting or each.awaits_gpu for each in ranks):
        return False
    names = defaultdict(set)
    for group in (group for sample in ranks for group in sample.groups if group.name):
        names[group.key, group.number].add(group.name)
    return len(ranks_ahead(ranks)) == len(ranks) or any(len(each) > 1 for each in names.values())


def different_calls(ranks: list[RankSample]) -> str:
    """The first rank in each, if all wait and not in the same."""
    is_certain = cannot_match(ranks)
    calls: dict[str, int] = {}
    for sample in sorted(ranks):
        recorded = (
            f"{each.name} of group {each.key.partition('@')[0]}" for each in sample.groups if each.name
        )
        calls.setdefault(
            sample.awaited or (next(recorded, "a collective") if is_certain else ""), sample.rank
        )
    if not is_certain and ("" in calls or len(calls) < 2):
        return ""
    return ", ".join(f"rank {rank} in {call}" for call, rank in list(calls.items())[:_NAMED_CALLS])
