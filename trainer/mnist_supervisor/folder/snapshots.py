"""A worker's snapshots, over all its rounds. Every save is one, whether or not it is also stored.

A save is *whole* once every rank's part is held. A restart in place goes on from the newest such save.
It is *safe* once it would outlive any one worker: it is stored, or each part has a copy on the next worker.
"""

import contextlib
import threading
from collections.abc import Callable

import mnist_store as storage
from mnist_api.model import Json
from mnist_runtime.channel import PAYLOAD_FILE
from mnist_runtime.errors import RunError
from mnist_store import Folder, SaverState
from mnist_store.parts import Listed, PartWriter
from mnist_store.starts import Start
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import Met
from mnist_supervisor.folder.held import NO_KEY, HeldParts, Key, Part
from mnist_supervisor.folder.offers import Offers
from mnist_supervisor.folder.transfer import Transfer
from mnist_supervisor.scratch import Scratch


class Snapshots:
    def __init__(self, config: WorkerConfig, scratch: Scratch) -> None:
        self.config = config
        self.held = HeldParts(scratch, has_copies=config.workers > 1)
        self.offers = Offers()
        self.transfer = Transfer(config, self.held, self.offers.serve)
        self.whole = self.safe = self.stored = self.unheld = NO_KEY
        """The newest save of each kind. The last is a checkpoint of which some part found no room."""
        self.checkpoint: SaverState | None = None
        """What was stored when the last round ended."""
        self.start: Start | None = None
        """The newest."""
        self._folder: Folder | None = None
        self._writer: PartWriter | None = None
        self._is_meeting = False

    @property
    def next_worker(self) -> int:
        """The one that holds the copies of this one's parts."""
        return (self.config.worker + 1) % self.config.workers

    @property
    def folder(self) -> Folder:
        """The run's own, opened once, as each S3 client is slow to make."""
        assert self.config.folder
        self._folder = self._folder or storage.open_folder(self.config.folder)
        return self._folder

    @property
    def writer(self) -> PartWriter:
        self._writer = self._writer or PartWriter(self.folder)
        return self._writer

    def meet(self, own_address: str, meeting: Met) -> None:
        def meet() -> None:
            with contextlib.suppress(RunError):  # worker 0 is gone, which the round hears too
                self.transfer.meet(own_address, meeting.server, meeting.token)

        if self.config.workers > 1 and self.config.folder and not self._is_meeting:
            self._is_meeting = True
            threading.Thread(target=meet, daemon=True).start()

    def hear(self, message: Json) -> None:
        """Worker 0's word on the newest start and saves."""
        if start := message.get("start"):
            self.start = Start(*start)
        for name in ("whole", "safe", "stored", "unheld"):
            setattr(self, name, max(getattr(self, name), tuple(message.get(name, NO_KEY))))
        self.held.keep_only(self.whole, self.safe)

    def to_go_on_from(self) -> Part | None:
        """On worker 0, rank 0's part of the newest whole save, unless a newer one is stored."""
        part = self.held.of(self.whole).get(0)
        is_newest = part and self.whole >= self.stored and part.step >= self.stored_step
        return part if part and part.about and is_newest else None

    def disown(self) -> None:
        """On worker 0. None that it holds is resumed or stored."""
        for part in self.held.all():
            part.about = {}

    @property
    def stored_step(self) -> int:
        return (self.checkpoint and self.checkpoint.step) or 0

    def is_news(self, part: Part) -> bool:
        is_later = part.step > self.stored_step or (part.is_loops_end and part.step == self.stored_step)
        return is_later and part.key > self.stored

    def store(self, part: Part, start: Start, is_wanted: Callable[[], bool]) -> dict[str, Listed]:
        """Its files, but for a payload, which goes inside the checkpoint's own."""
        listing = {}
        for name, sizes in part.files.items():
            if name != PAYLOAD_FILE and not (path := part.folder / name).is_fifo():
                with path.open("rb") as content:
                    listing[name] = self.writer.write(start.stem(part.step), name, content, sizes, is_wanted)
        return listing


def payload_of(part: Part) -> bytes:
    return (part.folder / PAYLOAD_FILE).read_bytes() if PAYLOAD_FILE in part.files else b""


def key_of(message: Json) -> Key:
    number, serial = message["key"]
    return number, serial
