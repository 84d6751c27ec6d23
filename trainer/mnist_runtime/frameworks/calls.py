"""Knows a script's call of its framework again after a restart.

Counting the calls is not enough: a script may skip the folds or phases that it has finished.
"""

import contextlib
import dis
import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from mnist_runtime.divergence import is_in_search
from mnist_runtime.errors import RunError
from mnist_runtime.frameworks.first_answers import earlier_answers, first_answer
from mnist_runtime.loops.checkpoints import checkpoints_of
from mnist_runtime.loops.supervised import is_under_way
from mnist_runtime.saving.variables import Scope, own_frames
from mnist_runtime.session import Session
from mnist_runtime.trackers.keys import IDENTITY_VARIABLE

PACKAGE = "__main__"
_LOOP, _WITH = "the loop of ", " with "
_OF_A_RANK = re.compile(r"--local[-_]rank=\d+")
IN_SEARCH = "it is a trial of a search, which may try other hyperparameters after a restart"
_asked: Counter[str] = Counter()


class Call:
    """Of `train` or `fit`, from before the framework has set anything up."""

    def __init__(self, session: Session) -> None:
        self.session, self.obstacle, self.number = session, "", 0
        self.superseded: str | None = None
        """The script's checkpoint, if it is loaded although the run's own will replace it."""
        self._description = describe_call("training")
        try:
            checkpoints = checkpoints_of(session)
        except RunError:
            self.obstacle = "the run keeps the checkpoints of an earlier script of its command"
            return
        if is_under_way():
            self.obstacle = "it trains within another loop"
        elif is_in_search():
            self.obstacle = IN_SEARCH
        else:
            following, newest = checkpoints.loops, checkpoints.newest_loop
            has_ended = bool(checkpoints.header and checkpoints.header.get("ended"))
            self.number = _number_of_loop(self._description, following, newest, has_ended=has_ended)

    def require_ranks(self, ranks: int) -> None:
        """Those that the framework trains on."""
        if (own := int(os.environ["WORLD_SIZE"])) != ranks:
            self.obstacle = self.obstacle or f"it trains on {ranks} of the run's {own} ranks: have it use all"

    def first_checkpoint(
        self, resolve: Callable[[], str | None], *, also_if_saved: bool = False
    ) -> str | None:
        """The one that the script named at its first start. By now it may name one that the run has written.

        Once the run has saved this call it is None, or with `also_if_saved` only if it is no file any more.
        """
        question = f"the checkpoint of {self._description}"
        if checkpoints_of(self.session).saved_loop(self.number):
            first = earlier_answers().get(question)
            self.superseded = first if also_if_saved and first and Path(first).is_file() else None
            return self.superseded
        first = first_answer(question, resolve)
        return first if first is None or "://" in first or Path(first).exists() else resolve()


def step_aside(title: str, why: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(
            f"{title} is not followed, so a restart goes on only from what it saves itself: {why}", flush=True
        )


def describe_call(subject: str) -> str:
    """The same at every start: the calls under way, how far their `for` loops are, and last the command."""
    calls = [(each.f_code.co_name, each.f_lineno, *_loop_values(each)) for each in own_frames(PACKAGE)]
    place = f"{subject} {_digest(repr((Path(sys.argv[0]).name, calls)).encode())}"
    _asked[place] += 1
    words = [word for word in sys.argv[1:] if not _OF_A_RANK.fullmatch(word)]
    return f"{place} ({_asked[place]}){_WITH}{_digest(repr(words).encode())}"  # they may hold a secret


def _number_of_loop(call: str, following: int, newest: int, *, has_ended: bool) -> int:
    """`following` comes after this process's last loop, and `newest` is the last that the run has saved."""
    earlier = {asked: answer for asked, answer in earlier_answers().items() if asked.startswith(_LOOP)}
    sources, place = _sources(), _LOOP + call.partition(_WITH)[0]

    def choose() -> int:
        last = [*earlier.values()][-1]["sources"] if earlier else {}
        if not earlier or any(last.get(name, digest) != digest for name, digest in sources.items()):
            return following  # of an edited script or another run, only the order of the calls is known
        if not has_ended and newest in (
            each["number"] for asked, each in earlier.items() if asked.startswith(place)
        ):
            return newest  # its command holds a time, or a secret that was renewed
        return max(following, newest + 1, *(each["number"] + 1 for each in earlier.values()))

    first: dict[str, Any] = first_answer(_LOOP + call, lambda: {"number": choose(), "sources": sources})
    return max(following, int(first["number"]))


def _sources() -> dict[str, str]:
    sources = {"the run": os.environ[IDENTITY_VARIABLE]}
    for file in {Path(each.f_code.co_filename) for each in own_frames(PACKAGE)}:
        with contextlib.suppress(OSError):
            sources[file.name] = _digest(file.read_bytes())
    return sources


def _loop_values(frame: FrameType) -> Iterator[Any]:
    """The numbers and words that the `for` statements around the frame's call have taken."""
    values = Scope(frame, local=frame.f_locals is not frame.f_globals).values()
    is_target = False
    for each in dis.get_instructions(frame.f_code):
        if each.opname == "FOR_ITER":
            is_target = each.offset < frame.f_lasti < each.argval
        elif is_target and each.opname.startswith("STORE_"):
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            yield from (value for name in names if type(value := values.get(name)) in (int, float, str))
        elif not each.opname.startswith(("UNPACK_", "EXTENDED_ARG")):
            is_target = False


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
