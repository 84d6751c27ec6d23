"""The last state of each loop that has ended. It is stored once, and later checkpoints list its files."""

from collections.abc import Callable

from mnist_api.model import Json
from mnist_store import Checkpoint, Folder
from mnist_store.parts import FILES
from mnist_store.starts import Start
from mnist_supervisor.folder.part_reader import PartReader

LOOPS = "earlierLoops"


class EndedLoops:
    """Worker 0's."""

    def __init__(self, folder: Folder, start: Start, resumed: PartReader | None) -> None:
        """Under resumeFrom, `resumed` reads from another run's folder."""
        self._folder, self._start, self._resumed = folder, start, resumed
        self._loops: dict[str, Json] = {}
        self._files: dict[str, Json] = {}
        """For each of those loops."""
        self._to_copy: set[str] = set()
        """Files of `resumed` that this run's folder does not have yet."""
        if resumed and "loop" in resumed.checkpoint.header:
            self._inherit(resumed.checkpoint, is_borrowed=resumed.folder.location != folder.location)

    def _inherit(self, resumed: Checkpoint, *, is_borrowed: bool) -> None:
        header = resumed.header
        self._loops = dict(header.get(LOOPS, {}))
        if header["ended"]:
            self._loops[str(header["loop"])] = {"ranks": header["ranks"]}
        for name, (size, digests, *elsewhere) in header[FILES].items():
            if (loop := name.partition(".")[0].removeprefix("loop-")) in self._loops:
                stem = self._start.stem(resumed.step) if is_borrowed else (*elsewhere, resumed.stem)[0]
                self._files.setdefault(loop, {})[name] = [size, digests, stem]
                self._to_copy.update([name] if is_borrowed else [])

    def add_to(self, header: Json) -> tuple[Json, Callable[[], bytes]]:
        """The header with the earlier loops, and a payload that first brings over what they lack here."""
        own = str(header["loop"])
        self._loops.pop(own, None)  # it has gone on, as with more epochs than before
        self._to_copy -= self._files.pop(own, {}).keys()
        shared = {name: file for files in self._files.values() for name, file in files.items()}
        whole = header | {LOOPS: dict(self._loops), FILES: shared | header[FILES]}
        if header["ended"]:
            stem = self._start.stem(header["step"])
            self._loops[own] = {"ranks": header["ranks"]}
            self._files[own] = {name: [*file, stem] for name, file in header[FILES].items()}
        return whole, self._copy_borrowed

    def _copy_borrowed(self) -> bytes:
        for name in sorted(self._to_copy):
            assert self._resumed
            saved = self._resumed.checkpoint
            for digest, piece in zip(saved.header[FILES][name][1], self._resumed.pieces(name), strict=True):
                self._folder.write(f"{self._start.stem(saved.step)}.part-{digest}", piece)
            self._to_copy.discard(name)
        return b""
