"""A crash in every minute, for one script under mnist-train, ft_launcher, Ray Train and torchft."""

import os
import random
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.peers import contenders
from benchmarks.peers.contenders import Contender
from benchmarks.peers.step_log import (
    RANKS,
    Step,
    goodput,
    mean_seconds,
    same_weights,
    seconds_to_next_step,
    usual_seconds,
)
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
_SETTLING_SECONDS, _CALM_SECONDS = 10, 180
_LAST_KILL_SECOND = 45  # of a minute, so that even the slowest is back at work within it


def rows() -> Iterator[Row]:
    minutes = _minutes()
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not contenders.PEERS_PROGRAMS.exists():
        raise SystemExit(
            "the peers need their environment, and no network but loopback: run hack/bench peers"
        )
    folder = Path(tempfile.mkdtemp(prefix="peers-", dir="/tmp"))  # short, for sockets; a failure leaves it
    chosen = {_OURS: contenders.ours} if os.environ.get("PEERS") == "0" else _CONTENDERS
    goodputs = {}
    with closing(Contender("The undisturbed script", folder / "control")) as control:
        _begin(control, contenders.undisturbed)
        for number, (name, start) in enumerate(chosen.items()):
            with closing(Contender(name, folder / str(number))) as contender:
                _begin(contender, start)
                time.sleep(_SETTLING_SECONDS)
                if name == _OURS:
                    yield _cost_without_crashes(contender, control)
                began = time.time()
                _crash_each_minute(contender, minutes)
                steps, calm = contender.steps_since(began), control.steps_since(began)
            goodputs[name] = goodput(steps, usual_seconds(calm))
            yield from _rows_of(contender, steps, calm, control.steps())
    shutil.rmtree(folder)
    ours = goodputs.pop(_OURS)
    for name, its in goodputs.items():
        yield Row(what=f"Our goodput against that of {name}", value=ours / its, at_least=1)


def _minutes() -> int:
    if not (text := os.environ.get("MINUTES", "3")).isdecimal() or not int(text):
        raise SystemExit(f"MINUTES is {text!r}: give a whole number from 1")
    return int(text)


def _begin(contender: Contender, start: Callable[[Contender], None]) -> None:
    start(contender)
    contender.wait_for_all_ranks()


def _cost_without_crashes(ours: Contender, control: Contender) -> Row:
    began = time.time()
    time.sleep(_CALM_SECONDS)
    own, plain = (mean_seconds(each.steps_since(began)) for each in (ours, control))
    return Row(
        what=f"{_OURS}: the cost of snapshots and all else, without crashes",
        value=100 * (own / plain - 1),
        unit="%",
        at_most=2,
        detail=f"a step takes {1000 * own:.1f} against {1000 * plain:.1f} ms",
    )


def _crash_each_minute(contender: Contender, minutes: int) -> None:
    """The moment varies, so that it is not tied to the saves. All contenders get the same moments."""
    chance, began = random.Random(0), time.time()
    for minute in range(minutes):
        time.sleep(max(0, began + 60 * minute + chance.uniform(0.5, _LAST_KILL_SECOND) - time.time()))
        contender.kill_a_rank()
        contender.wait_for_all_ranks()
    time.sleep(max(2, began + 60 * minutes - time.time()))  # for a checksum after the last recovery


def _rows_of(
    contender: Contender, steps: list[Step], calm: list[Step], undisturbed: list[Step]
) -> Iterator[Row]:
    """`calm` are those of the `undisturbed` steps that were taken meanwhile."""
    name, is_ours, usual = contender.name, contender.name == _OURS, usual_seconds(calm)
    detail = f"the undisturbed script beside it had {goodput(calm, usual):.1f}%"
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
