"""Which checkpoint is the newest, and which may go."""

import logging
import re
from dataclasses import replace

from mnist_api.names import CHECKPOINTS_FOLDER
from mnist_store.container import Checkpoint, DamagedError, NewerFormatError, pack, unpack
from mnist_store.folder import Folder, refused
from mnist_store.parts import PART_NAME, check_parts
from mnist_store.starts import START_PATTERN, Start, require_newest, starts_in

log = logging.getLogger(__name__)
CHECKPOINT_NAME = re.compile(rf"{CHECKPOINTS_FOLDER}/{START_PATTERN}/step-(\d+)\.ckpt")


def newest_checkpoint(folder: Folder) -> Checkpoint | None:
    """The last good one of the last start that has any. Changes nothing in the folder."""
    tried: set[str] = set()
    # Listed anew after every miss: a live start may have pruned the file for a newer one.
    while untried := [name for name in _newest_first(folder.names(CHECKPOINTS_FOLDER)) if name not in tried]:
        tried.add(name := untried[0])
        if (content := folder.read(name)) is None:
            continue
        try:
            return _whole(folder, name, content)
        except DamagedError as error:
            log.warning("Skipping the damaged checkpoint %s/%s: %s", folder.location, name, error)
        except NewerFormatError as error:
            where = f"{folder.location}/{name}"
            raise refused(f"the checkpoint {where} {error}: use the newer trainer that wrote it") from None
    return None


class CheckpointWriter:
    def __init__(self, folder: Folder, start: Start) -> None:
        self._folder = folder
        self._start = start
        self._unusable: dict[str, type[Exception]] = {}
        self._last_step = 0
        self._good: set[str] = set()

    def write(self, checkpoint: Checkpoint) -> None:
        name = f"{self._start.stem(checkpoint.step)}.ckpt"
        self._folder.write(name, pack(checkpoint), guard=lambda: require_newest(self._folder, self._start))
        self._last_step = checkpoint.step
        self._good.add(name)

    def prune(self, keep: int) -> None:
        # One listing serves the fence and the choice, so no successor's file can be among the chosen.
        names = self._folder.names(CHECKPOINTS_FOLDER)
        require_newest(self._folder, self._start, names)
        checkpoints = _newest_first(names)
        left, good = [], 0
        for name in checkpoints:
            if len(checkpoints) > keep:
                self._examine(name)
            if good < keep or self._unusable.get(name) is NewerFormatError:
                left.append(name)
                good += name in self._good
            else:
                self._folder.delete(name)
                self._good.discard(name)
        needed = {name.removesuffix(".ckpt") for name in left}
        for part in filter(None, map(PART_NAME.fullmatch, names)):
            on_its_way = Start.of(part) == self._start and int(part[4]) >= self._last_step
            if not on_its_way and part[0].rpartition(".")[0] not in needed:
                self._folder.delete(part[0])
        for start in set(starts_in(names)) - {self._start, *starts_in(left)}:
            self._folder.cancel_writes(start.subfolder)
            self._folder.delete(start.marker)

    def _examine(self, name: str) -> None:
        """Reads an earlier start's file once, so that a damaged one never takes a good one's place."""
        if name in self._good or name in self._unusable:
            return
        try:
            _whole(self._folder, name, self._folder.read(name) or b"")
            self._good.add(name)
        except (DamagedError, NewerFormatError) as error:
            self._unusable[name] = type(error)


def _whole(folder: Folder, name: str, content: bytes) -> Checkpoint:
    check_parts(folder, checkpoint := replace(unpack(content), name=name))
    return checkpoint


def _newest_first(names: list[str]) -> list[str]:
    matches = filter(None, map(CHECKPOINT_NAME.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda m: (Start.of(m), int(m[4])), reverse=True)]
