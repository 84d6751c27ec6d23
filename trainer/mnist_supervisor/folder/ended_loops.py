"""The last state of each loop that has ended. It is sent once, and copied beside each later checkpoint."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from mnist_api.model import Json
from mnist_store import Folder
from mnist_store.parts import FILES, copy_files
from mnist_store.starts import Start
from mnist_supervisor.folder.part_reader import PartReader

LOOPS = "earlierLoops"


@dataclass
class _Loop:
    ranks: int
    files: Json
    place: tuple[Folder, str]
    """The folder and the stem beside which they were last stored."""


class EndedLoops:
    """Worker 0's."""

    def __init__(self, folder: Folder, start: Start, resumed: PartReader | None) -> None:
        """Under resumeFrom, `resumed` reads from another run's folder."""
        self._folder, self._start = folder, start
        self._loops: dict[str, _Loop] = {}
        self._copying = threading.Lock()
        if resumed and "loop" in (header := resumed.checkpoint.header):
            own = {str(header["loop"]): header} if header["ended"] else {}
            ended = header.get(LOOPS, {}) | own
            for name, (stem, listed) in resumed.stored.items():
                if (loop := name.partition(".")[0].removeprefix("loop-")) in ended:
                    first = _Loop(ended[loop]["ranks"], {}, (resumed.folder, stem))
                    self._loops.setdefault(loop, first).files[name] = listed

    def describe(self, header: Json) -> Json | None:
        """For a snapshot: its header, and the earlier loops' files by stem. None while one is elsewhere."""
        earlier, by_stem = self._before(header), dict[str, Json]()
        for loop in earlier.values():
            if loop.place[0].location != self._folder.location:
                return None
            by_stem.setdefault(loop.place[1], {}).update(loop.files)
        return {"header": _with_loops(header, earlier) if "loop" in header else header, "elsewhere": by_stem}

    def add_to(self, header: Json) -> tuple[Json, Callable[[], None]]:
        """For a checkpoint: its header, and a function that brings the earlier loops beside it."""
        earlier = self._before(header)  # its own may have ended before and gone on, as with more epochs
        place = self._folder, self._start.stem(header["step"])
        own = {str(header["loop"]): _Loop(header["ranks"], header[FILES], place)} if header["ended"] else {}
        self._loops = earlier | own
        shared = {name: listed for loop in earlier.values() for name, listed in loop.files.items()}
        whole = _with_loops(header, earlier) | {FILES: shared | header[FILES]}
        return whole, lambda: self._bring(list(earlier.values()), header["step"])

    def bring_borrowed(self, step: int) -> None:
        loops = self._loops.values()
        self._bring([each for each in loops if each.place[0].location != self._folder.location], step)

    def _before(self, header: Json) -> dict[str, _Loop]:
        return {number: each for number, each in self._loops.items() if number != str(header.get("loop"))}

    def _bring(self, loops: list[_Loop], step: int) -> None:
        place = self._folder, self._start.stem(step)
        with self._copying:
            for loop in loops:
                if loop.place != place:
                    copy_files(loop.files, loop.place, place)
                    loop.place = place


def _with_loops(header: Json, loops: dict[str, _Loop]) -> Json:
    return header | {LOOPS: {number: {"ranks": each.ranks} for number, each in loops.items()}}
