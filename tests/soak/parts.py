"""Draws from a seed what a script is made of, and what befalls it."""

import random
from types import SimpleNamespace

from tests.soak.project import Fault

EPOCHS, BATCHES, MAX_STEPS = 3, 7, 19
"""No accumulation divides an epoch, and `MAX_STEPS` ends in the middle of one."""

SAMPLERS = ("distributed", "shuffle", "own generator", "weighted", "in place", "lazy")
STREAMS = ("shuffle buffer", "own epoch", "whole state", "state without buffer")
SHAPES = ("steps", "max_steps", "epochs", "two loops", "loop per epoch", "break")


def draw_parts(seed):
    """A part that does not apply is None. Only what torch itself cannot do is left out."""
    pick, parts = random.Random(f"parts {seed}").choice, SimpleNamespace()
    parts.ranks = pick([1, 2, 3])
    parts.wrapper = pick(["plain", "ddp", "ddp", "fsdp"])
    ddp, fsdp = parts.wrapper == "ddp", parts.wrapper == "fsdp"

    parts.loader = pick(["map"] * 5 + ["list", *STREAMS])
    parts.sampler = pick(SAMPLERS) if parts.loader == "map" else None
    parts.workers = None if parts.loader == "list" else pick([0, 0, 1, 2])
    parts.persistent = pick([False, True]) if parts.workers else None
    parts.worker_init_fn = pick([False, True]) if parts.workers else None
    parts.transform = pick(["none", "torch", "random", "numpy", "own generator"])

    parts.optimizer = pick(["sgd", "adamw", "fused", "group added"] + ["zero", "zero"] * ddp)
    parts.schedule = pick(["none", "per step", "per epoch", "plateau", "by hand"])
    parts.ema = pick(["none", "deepcopy", "dict"] + ["averaged"] * (not fsdp))
    parts.amp = pick(["none", "bf16", "scaler"])

    parts.shape = pick(SHAPES)
    parts.scope = pick(["module", "function", "method"])
    parts.state_given = pick([False, True])
    has_epoch_loop = parts.shape in ("epochs", "loop per epoch")
    parts.sum_reset = pick(["before the epoch", "after the epoch"]) if has_epoch_loop else None

    parts.accumulation = pick([1, 2, 3])
    accumulates = parts.accumulation > 1
    parts.no_sync = pick([False, True]) if accumulates and (ddp or fsdp) else None
    parts.last_gradients = pick(["applied", "carried"]) if accumulates else None
    if fsdp and parts.no_sync and parts.shape in ("two loops", "loop per epoch"):
        parts.last_gradients = "applied"  # FSDP2 would hold them out of reach when a loop ends and saves
    parts.fault_comes = pick(["before the step", "after the step"])
    return parts


def draw_faults(seed, parts):
    """The value of `checkpoint.everySteps`, and one or two faults that come before the script's end."""
    chance = random.Random(f"faults {seed}")
    kinds = [chance.choice(["kill", "kill", "stop"]) for _ in range(chance.choice([1, 1, 1, 2]))]
    last = MAX_STEPS - 5 * (len(kinds) - 1)
    if kinds[0] == "kill":
        every = chance.randint(1, last - parts.accumulation - 1)
        earliest = every + parts.accumulation  # a save waits for the optimizer's step
        nth = chance.randint(earliest, min(earliest + 4, last))
    else:
        nth = chance.randint(1, last - 5)
        every = nth + chance.randint(0, 2)  # ranks that step quickly may not agree on a stop until a save
    nths = [nth, chance.randint(1, 3)]
    return every, [Fault(kind, chance.randrange(parts.ranks), nths[at]) for at, kind in enumerate(kinds)]
