"""What the rest of this package needs from a volume or a bucket."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from typing import IO, NamedTuple, Protocol, TypeVar, runtime_checkable

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason

_T = TypeVar("_T")
RETRY_SECONDS = 20
_MOVE_SECONDS = 900  # Kubernetes waits six minutes before it takes a volume from a lost node
Guard = Callable[[], None] | None


class StorageError(TrainingError):
    """`lasting` marks what waiting will not mend, such as wrong keys."""

    def __init__(self, message: str, lasting: bool = False) -> None:
        super().__init__(Reason.STORAGE_FAILED, message)
        self.args = (message, lasting)
        self.lasting = lasting


class ServerAwayError(StorageError):
    """The server of a claim is starting, or moving to another node."""


class Space(NamedTuple):
    """A volume's, in bytes."""

    total: int
    free: int


def refused(message: str) -> TrainingError:
    """For what a folder holds, and a run cannot go on from."""
    return TrainingError(Reason.CHECKPOINT_REFUSED, message)


class Folder(Protocol):
    """Files under one location. Names are relative, with `/`. Every failure is a StorageError."""

    @property
    def location(self) -> str:
        """The path or the s3:// URL."""

    def read(self, name: str) -> bytes | None:
        """None only if the storage answered that there is no such file."""

    def stream(self, name: str) -> AbstractContextManager[tuple[int, IO[bytes]] | None]:
        """As `read`, for a file of any size: its length and its content."""

    def names(self, subfolder: str) -> list[str]:
        """All files below `subfolder`, sorted, each with that prefix."""

    def write(self, name: str, content: bytes, *, guard: Guard = None) -> None:
        """Whole and durably, or not at all.

        `guard` may raise to refuse. However long this process pauses after `guard` has returned, the
        write does not replace one that another process makes after calling `cancel_writes`.
        """

    def write_pieces(self, name: str, pieces: Iterable[bytes], *, guard: Guard = None) -> None:
        """As `write`, for what is too large for the memory. Nothing appears if `pieces` raises."""

    def copy(self, name: str, new_name: str) -> bool:
        """For a file that never changes: without moving its bytes. False if it is gone, or that cannot be."""

    def cancel_writes(self, subfolder: str = "") -> None:
        """Discards the unfinished writes directly in `subfolder`, of dead processes and of live ones."""

    def extend(self, name: str, content: bytes, stored: int) -> None:
        """Makes the file hold `content`, whose first `stored` bytes it has. A failure may tear its end."""

    def delete(self, name: str) -> None:
        """A file that is already gone is no error."""

    def lock(self) -> AbstractContextManager[object]:
        """Keeps other local runs out, where the storage can. A folder in use is InvalidConfig."""


@runtime_checkable
class RemoteFolder(Folder, Protocol):
    """One that no process can open as files: in a bucket, or on a served claim."""

    def read_range(self, name: str, start: int, stop: int) -> bytes: ...

    def sizes(self, beginning: str = "") -> Iterator[tuple[str, int]]:
        """Each file whose name begins so."""

    def files(self, beginning: str) -> Iterator[tuple[str, int, datetime]]:
        """As `sizes`, with the time of each."""

    def join(self, name: str, sources: list[str], *, guard: Guard, before_each: Callable[[], None]) -> None:
        """Makes one file of stored ones."""


def read(reader: Callable[[Folder], _T], folder: Folder) -> _T:
    """Calls `reader` on `folder`, and again while the storage fails in a way that may pass."""
    return retry(lambda: reader(folder))


def retry(action: Callable[[], _T], seconds: float = RETRY_SECONDS) -> _T:
    """Repeats `action` while it fails in a way that may pass, beginning no try after `seconds`.

    Unless the caller has less time than usual, it also waits for a claim to move.
    """
    began, pause = time.monotonic(), 0.1
    while True:
        try:
            return action()
        except StorageError as error:
            is_moving = isinstance(error, ServerAwayError) and seconds >= RETRY_SECONDS
            if error.lasting or time.monotonic() + pause > began + (_MOVE_SECONDS if is_moving else seconds):
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.5 if is_moving else 4)
