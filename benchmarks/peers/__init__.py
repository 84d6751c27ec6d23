"""A crash in every minute, for one script under mnist-train, ft_launcher, Ray Train and torchft."""

import os
import random
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from benchmarks.peers import contenders
from benchmarks.peers.contenders import Contender
from benchmarks.peers.step_log import RANKS, Step, goodput, same_weights, seconds_to_next_step, usual_seconds
from benchmarks.table import Row

TITLE = "Against the peers"
_OURS = "`mnist-train` with `steps()`"
_CONTENDERS: dict[str, Callable[[Contender], None]] = {
    _OURS: contenders.ours,
    "`ft_launcher`": contenders.ft_launcher,
    "torchft": contenders.torchft,
    "torchft with a heartbeat timeout of 0.5 s": lambda each: contenders.torchft(
        each, "--heartbeat_timeout_ms=500"
    ),
    "Ray Train": contenders.ray_train,
}
_APART_SECONDS = 11
_SETTLING_SECONDS, _IDLE_SECONDS = 10, 3


def rows() -> Iterator[Row]:
    minutes = _minutes()
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not contenders.PEERS_PROGRAMS.exists():
        raise SystemExit(
            "the peers need their environment, and no network but loopback: run hack/bench peers"
        )
    folder = Path(tempfile.mkdtemp(prefix="peers-", dir="/tmp"))  # short, for sockets; a failure leaves it
    control = Contender("The undisturbed script", folder / "control")
    crashing = [Contender(name, folder / str(number)) for number, name in enumerate(_CONTENDERS)]
    everyone = [control, *reversed(crashing)]  # Ray's start is the heaviest, so it comes before the others
    with ExitStack() as running:
        for contender in everyone:
            start = _CONTENDERS.get(contender.name, contenders.undisturbed)
            start(running.enter_context(closing(contender)))
            contender.wait_for_all_ranks()
        time.sleep(_SETTLING_SECONDS)
        idle_cores = _cores_in_use()
        began = time.time()
        _crash_each_minute(crashing, minutes)
        ended = time.time()
        logs = {each: [step for step in each.steps() if began <= step.ended <= ended] for each in everyone}
        furthest = max(step.number for steps in logs.values() for step in steps)
        control.wait_for(lambda: control.steps()[-1].number >= furthest, f"step {furthest}")
        undisturbed = control.steps()
    shutil.rmtree(folder)
    usual = usual_seconds(logs[control])
    yield Row(
        what="Goodput of the undisturbed script beside them",
        value=goodput(logs[control], usual),
        unit="%",
        detail=f"a step takes {1000 * usual:.1f} ms; between crashes all take {idle_cores:.2f} cores",
    )
    for each in crashing:
        yield from _rows_of(each, logs[each], usual, undisturbed)
    ours, *theirs = (goodput(logs[each], usual) for each in crashing)
    for peer, its in zip(crashing[1:], theirs, strict=True):
        yield Row(what=f"Our goodput against that of {peer.name}", value=ours / its, at_least=1)


def _minutes() -> int:
    if not (text := os.environ.get("MINUTES", "5")).isdecimal() or not int(text):
        raise SystemExit(f"MINUTES is {text!r}: give a whole number from 1")
    return int(text)


def _cores_in_use() -> float:
    """By all contenders, whose processes are the only ones in this namespace."""

    def seconds() -> float:
        return sum(sum(each.info["cpu_times"][:4]) for each in psutil.process_iter(["cpu_times"]))

    before = seconds()
    time.sleep(_IDLE_SECONDS)
    return (seconds() - before) / _IDLE_SECONDS


def _crash_each_minute(crashing: Sequence[Contender], minutes: int) -> None:
    """In turn, and never while another recovers. The moment varies, so that it is not tied to the saves."""
    chance, began = random.Random(0), time.time()
    for minute in range(minutes):
        first = began + 60 * minute + chance.uniform(0.5, 60 - _APART_SECONDS * len(crashing))
        for turn, contender in enumerate(crashing):
            time.sleep(max(0, first + turn * _APART_SECONDS - time.time()))
            contender.kill_a_rank()
            contender.wait_for_all_ranks()
    time.sleep(max(2, began + 60 * minutes - time.time()))  # for a checksum after the last recovery


def _rows_of(contender: Contender, steps: list[Step], usual: float, undisturbed: list[Step]) -> Iterator[Row]:
    name, is_ours = contender.name, contender.name == _OURS
    detail = f"over {steps[-1].ended - steps[0].ended:.0f} s"
    if any(step.ranks < RANKS for step in steps):
        as_whole = goodput([step._replace(ranks=RANKS) for step in steps], usual)
        detail += f"; {as_whole:.1f}% if a step with half the batch counts as whole"
    yield Row(
        what=f"{name}: goodput",
        value=goodput(steps, usual),
        unit="%",
        at_least=97 if is_ours else None,
        detail=detail,
    )
    waits = (seconds_to_next_step(steps, kill) for kill in contender.kills)
    yield Row.of_repeats(waits, what=f"{name}: kill to next step", unit="s")
    same = same_weights(steps, undisturbed)
    yield Row(
        what=f"{name}: checksums that are the undisturbed weights'",
        value=100 * sum(same.values()) / len(same),
        unit="%",
        at_least=100 if is_ours else None,
        detail=f"it ends with {'the same' if same[max(same)] else 'other'} weights, at step {max(same)}",
    )
