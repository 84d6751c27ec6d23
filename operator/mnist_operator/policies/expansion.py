"""Is the run's claim too small for its checkpoints, and can it grow?"""

import math

from mnist_api.quantity import quantity
from mnist_api.status import Status
from mnist_operator.actions import Action, GrowClaim
from mnist_operator.observed import Observed

_GIB = 2**30
_MOST_GIB = 1024  # bounds what a script costs that never stops writing
_OVERHEAD = 1.1  # a file system is smaller than its volume
_MARGIN = 1.5  # clouds limit how often a disk may grow


def shortage(status: Status) -> int | None:
    """The bytes that the claim has to hold, and does not."""
    return status.checkpoint.needed_bytes if status.checkpoint and status.storage else None


def _wanted(needed: int) -> int:
    return math.ceil(needed * _MARGIN / _GIB)


def _is_requested(needed: int, observed: Observed) -> bool:
    return observed.claim is not None and quantity(observed.claim.size) >= needed * _OVERHEAD


def _why_not(needed: int, observed: Observed) -> str | None:
    if observed.claim and not observed.claim.is_ours:
        return "the operator has not made it"
    if _wanted(needed) > _MOST_GIB:
        return f"claims grow to at most {_MOST_GIB}Gi"
    return observed.growth_refusal


def grow(status: Status, observed: Observed) -> list[Action]:
    needed = shortage(status)
    if not needed or observed.claim is None or _is_requested(needed, observed) or _why_not(needed, observed):
        return []
    return [GrowClaim(f"{_wanted(needed)}Gi", observed.claim.version)]


def note(status: Status, observed: Observed) -> str | None:
    if not (needed := shortage(status)) or status.storage is None or observed.claim is None:
        return None
    name = status.storage.claim_name
    fact = f"claim {name} is too small for the checkpoints"
    if _is_requested(needed, observed):
        fix = f"if that lasts, see `kubectl describe pvc {name}`"
        return f"{fact}, and has asked for {observed.claim.size}: {fix}"
    if why := _why_not(needed, observed):
        fix = f"lower checkpoint.keep, free space on it, or give the run {_wanted(needed)}Gi"
        return f"{fact}, and cannot grow ({why}): {fix}"
    return f"{fact}, and grows to {_wanted(needed)}Gi"
