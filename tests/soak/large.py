"""Faults in a script with a large state and warm restarts, each aimed at one part of a save."""

import contextlib
import random
import time
from collections import Counter
from pathlib import Path

import psutil

from mnist_runtime.channel import STATE_FILE
from mnist_runtime.state import SharedRankState
from mnist_supervisor.ranks.spares import WARM_LINE
from tests.soak.campaign import Counts
from tests.soak.local import LocalRun

_WIDTH = 2000  # about 100 MB, with Adam's state
_STEPS_FOR_A_FAULT = 25
_FAULTS = {"rank killed": 6, "worker killed": 2, "worker evicted": 1}


def _state_of(worker):
    with contextlib.suppress(psutil.Error, OSError, IndexError, StopIteration):
        paths = (Path(each.path) for each in worker.ranks()[0].memory_maps())
        return SharedRankState.open(next(each for each in paths if each.name == STATE_FILE))


def _comes(condition):
    deadline = time.monotonic() + 15
    while not (has_come := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return has_come


def _copy(worker, _):
    return (state := _state_of(worker)) and _comes(lambda: state.stage == "Saving")


def _writing(worker, _):
    """The rank has counted the save, and its thread has yet to hand it over."""
    state = _state_of(worker)
    before = state and state.saves_begun
    return state and _comes(lambda: state.saves_begun > before)


def _upload(_, folder):
    def is_under_way():
        with contextlib.suppress(OSError):
            return set(folder.glob("*/*/*/checkpoints/*/.*.part-*.partial")) - before

    before = set()
    before = is_under_way() or set()  # what killed workers have left
    return _comes(is_under_way)


_MOMENTS = {"during a copy": _copy, "while a copy is written": _writing, "during an upload": _upload}


def soak(folder, faults, *, seed=0):
    counts, steps = Counts(), _STEPS_FOR_A_FAULT * faults

    def run(kind, name, wanted):
        chance, place = random.Random(f"{seed} {kind}"), folder / f"{kind}-{name}"
        variables = {"WIDTH": _WIDTH, "SHARDED": "yes" if kind == "fsdp" else "", "MNIST_WARM_RESTARTS": 1}
        disturbed = LocalRun(
            "script", steps, place, chance, save_seconds=[2], stall_seconds=60, PACE=0.3, **variables
        )
        try:
            while wanted:
                disturbed.recover()
                disturbed.wait(chance.choice([0, 2, 7, 7]))  # the last is past the start of the spares
                assert not disturbed.done, f"{steps} steps were too few"
                [fault] = chance.choices(list(_FAULTS), list(_FAULTS.values()))
                moment = list(_MOMENTS)[wanted % len(_MOMENTS)]
                if disturbed.disturb(fault, lambda worker, moment=moment: _MOMENTS[moment](worker, place)):
                    counts.fault(fault, kind)
                    counts.add({moment: 1})
                    wanted -= 1
            return disturbed.finish()
        finally:
            disturbed.close()
            warm = sum(each.read_text().count(WARM_LINE) for each in place.glob("*.log"))
            counts.add(disturbed.outcomes + Counter({"warm starts of a worker": warm}))

    for kind in ("ddp", "fsdp"):
        assert run(kind, "disturbed", faults // 2) == run(kind, "calm", 0), f"{kind} ended with other weights"
    assert counts.outcomes["warm starts of a worker"], "no restart was warm"
    return counts
