"""What costs a run time or puts it at risk, and where each rank's time goes."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from pydantic import AwareDatetime, Field

from mnist_api.goodput import SAVING, TimeAccount
from mnist_api.model import Record
from mnist_api.reasons import PLANNED, Reason
from mnist_api.resume import Resume, remedy

MOST_FINDINGS = 8
MOST_RANKS = 8
"""Of those whose time a status shows. The run's folder has all."""
LEAST_SHARE = 0.05
"""Of a run's time. What costs less is no finding."""


class Kind(StrEnum):
    # Measured by the workers while they train.
    STRAGGLER = "Straggler"
    SLOW_INPUT = "SlowInput"
    CPU_THROTTLED = "CpuThrottled"
    SLOW_SAVING = "SlowSaving"
    LOW_SHARED_MEMORY = "LowSharedMemory"
    MEMORY_GROWTH = "MemoryGrowth"
    # These follow from what has happened to the run, and so outlast its pods.
    RESTARTS = "Restarts"
    NON_FINITE = "NonFinite"
    RESUME_DIFFERS = "ResumeDiffers"


_OF_THE_PAST = (Kind.RESTARTS, Kind.NON_FINITE, Kind.RESUME_DIFFERS)


class Finding(Record):
    kind: str = Field(max_length=64)
    """Straggler, SlowInput, CpuThrottled, SlowSaving, LowSharedMemory, MemoryGrowth, Restarts, NonFinite
    or ResumeDiffers."""
    rank: int | None = None
    """The rank that is the cause, if one is."""
    node: str | None = None
    """That rank's node."""
    share: float = Field(default=0, ge=0, le=1)
    """Of the run's time, that mending it would win (0 to 1). 0 for what is only a risk."""
    message: str
    """The cause, in one line."""
    remedy: str = ""
    """What to do about it."""
    since: AwareDatetime | None = None
    """From when it has held without a break."""


class RankTime(Record):
    """From the first step of the run's last start."""

    rank: int
    """Its number."""
    node: str | None = None
    """Its node."""
    steps: int
    """The steps in these times."""
    data_seconds: float = Field(ge=0)
    """Waiting for a batch."""
    compute_seconds: float = Field(ge=0)
    """All else that a usual step does."""
    peers_seconds: float = Field(ge=0)
    """In collectives, which is mostly waiting for other ranks."""
    evaluating_seconds: float = Field(ge=0)
    """In evaluations."""
    saving_seconds: float = Field(ge=0)
    """Waiting for checkpoints and snapshots."""
    other_seconds: float = Field(ge=0)
    """In long pauses, as for compiling, a download or a sleep."""

    @property
    def parts(self) -> dict[str, float]:
        """The seconds by what they went into, in the order in which they are shown."""
        names = ("data", "compute", "peers", "evaluating", "saving", "other")
        return {name: getattr(self, f"{name}_seconds") for name in names}


class NonFinite(Record):
    step: int
    """The first step with numbers that were not finite, the last time that there were any."""
    rank: int | None = None
    """The rank that had them before the others, if one did."""
    node: str | None = None
    """That rank's node."""
    count: int = 1
    """How often the run has gone back for such numbers."""
    passed: bool = False
    """Whether it has since got past that step without them."""
    repeated: bool = True
    """False if the steps were not the same when they were taken again. No rank is blamed then."""
    seed: int = 0
    """Stands for the seed of the start that had them."""


def newer_non_finite(known: NonFinite | None, heard: NonFinite | None) -> NonFinite | None:
    return max(filter(None, (known, heard)), key=lambda each: (each.count, each.passed), default=None)


def who(rank: int, node: str | None) -> str:
    return f"rank {rank} on {node}" if node else f"rank {rank}"


def all_findings(
    measured: Iterable[Finding],
    *,
    account: TimeAccount | None,
    resume: Resume | None,
    non_finite: NonFinite | None,
) -> list[Finding]:
    """The most costly first. Of `measured`, those are left out that the other arguments give anew."""
    of_the_past = (_of_restarts(account), _of_non_finite(non_finite, account), _of_resume(resume))
    found = [*filter(None, of_the_past), *(each for each in measured if each.kind not in _OF_THE_PAST)]
    return sorted(found, key=lambda each: -each.share)[:MOST_FINDINGS]


def telling_ranks(times: Sequence[RankTime], findings: Iterable[Finding]) -> list[RankTime]:
    """As many as a status shows: those that findings name, rank 0, and those that wait least and most."""
    named = {each.rank for each in findings}
    by_wait = sorted(times, key=lambda each: each.peers_seconds)
    chosen = sorted(
        by_wait, key=lambda each: (each.rank not in named, each.rank != 0, each is not by_wait[-1])
    )
    return sorted(chosen[:MOST_RANKS], key=lambda each: each.rank)


def _share(seconds: float, account: TimeAccount) -> float:
    return round(min(1, max(0, seconds) / max(account.total_seconds, 1e-3)), 2)


def _of_restarts(account: TimeAccount | None) -> Finding | None:
    if account is None:
        return None
    no_failures = (SAVING, Reason.NON_FINITE, *PLANNED)
    lost = {cause: seconds for cause, seconds in account.lost_seconds.items() if cause not in no_failures}
    if (share := _share(total := sum(lost.values()), account)) < LEAST_SHARE:
        return None
    worst = max(lost, key=lambda cause: lost[cause])
    is_taken_away = worst in (Reason.EVICTED, Reason.NODE_LOST, Reason.INTERRUPTED)
    part = "all" if len(lost) == 1 else "most"
    return Finding(
        kind=Kind.RESTARTS,
        share=share,
        message=f"restarts have cost {total:.0f} s, {part} of it after {worst}",
        remedy="use nodes that are taken away less often, or a higher priority"
        if is_taken_away
        else "mend the cause of the last failure, which the log has in full",
    )


def _of_non_finite(fault: NonFinite | None, account: TimeAccount | None) -> Finding | None:
    if fault is None or not fault.passed:
        return None
    first = "" if fault.rank is None else f", first on {who(fault.rank, fault.node)}"
    times = f" ({fault.count} such faults so far)" if fault.count > 1 else ""
    machine = f"node {fault.node}" if fault.node else "the machine" if first else "the machines"
    again, fix = "when it was taken again", f"check the hardware of {machine}"
    if not fault.repeated:
        again = "with the other random numbers or data of the second time"
        fix = "seed the script, so that a fault of its own can be told from one of the machine"
    return Finding(
        kind=Kind.NON_FINITE,
        rank=fault.rank,
        node=fault.node,
        share=_share(account.lost_seconds.get(Reason.NON_FINITE, 0), account) if account else 0,
        message=f"step {fault.step} gave numbers that were not finite{first}, and did not {again}{times}",
        remedy=fix,
    )


def _of_resume(resume: Resume | None) -> Finding | None:
    if resume is None or resume.verdict != "Differs":
        return None
    return Finding(kind=Kind.RESUME_DIFFERS, message=resume.difference, remedy=remedy(resume.message))
