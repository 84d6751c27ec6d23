"""A folder on a local disk or a mounted claim."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from mnist_api.failure import invalid_config
from mnist_store.folder import Guard, Space, StorageError

_ASIDE = re.compile(r"\..+\.[0-9a-f]{16}\.partial")
_WRITEBACK_BYTES = 4 << 20
_NO_ROOM = "free some space, or enlarge the volume"
_NO_RIGHT = "use a folder that this user may read and write (on a claim, set the pod's fsGroup)"
_NO_FOLDER = "choose a path that is a folder"
_LASTING = {
    errno.EACCES: _NO_RIGHT,
    errno.EPERM: _NO_RIGHT,
    errno.EROFS: _NO_RIGHT,
    errno.ENOTDIR: _NO_FOLDER,
    errno.EEXIST: _NO_FOLDER,
    errno.ENAMETOOLONG: "choose a shorter path",
}
_FIXES = {errno.ENOSPC: _NO_ROOM, errno.EDQUOT: _NO_ROOM, **_LASTING}


class VolumeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = str(path)

    def read(self, name: str) -> bytes | None:
        with self._explained("read", name), contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    @contextlib.contextmanager
    def stream(self, name: str) -> Iterator[tuple[int, IO[bytes]] | None]:
        with self._explained("read", name), contextlib.ExitStack() as stack:
            file = None
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((self.path / name).stat().st_mode):  # a script may have left a pipe
                    file = stack.enter_context((self.path / name).open("rb"))
            yield (os.fstat(file.fileno()).st_size, file) if file else None

    def names(self, subfolder: str) -> list[str]:
        def refuse(error: OSError) -> None:
            # os.walk would pass over an unreadable folder, which must not look like an empty one.
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._explained("list", subfolder):
            return sorted(
                Path(parent, file).relative_to(self.path).as_posix()
                for parent, _, files in os.walk(self.path / subfolder, onerror=refuse)
                for file in files
                if not _ASIDE.fullmatch(file)
            )

    def files(self, beginning: str) -> Iterator[tuple[str, int, datetime]]:
        """Each file whose name begins so, with its size and time."""
        parent, _, start = beginning.rpartition("/")
        names = []
        with self._explained("list", parent), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for path in (self.path / parent).iterdir():
                if path.name.startswith(start) and path.name != "lost+found":  # which only root may read
                    name = path.relative_to(self.path).as_posix()
                    names += self.names(name) if path.is_dir() else [name]
        for name in sorted(names):
            with self._explained("list", name), contextlib.suppress(FileNotFoundError):
                found = (self.path / name).stat()
                if not _ASIDE.fullmatch(name.rpartition("/")[2]):
                    yield name, found.st_size, datetime.fromtimestamp(found.st_mtime, UTC)

    def space(self) -> Space:
        with self._explained("examine", ""):
            usage = shutil.disk_usage(self.path)
        return Space(usage.used + usage.free, usage.free)

    def write(self, name: str, content: bytes, *, guard: Guard = None) -> None:
        self.write_pieces(name, [content], guard=guard)

    def write_pieces(self, name: str, pieces: Iterable[bytes], *, guard: Guard = None) -> None:
        path = self.path / name
        aside = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
        with self._explained("write", name):
            _make_folder(path.parent)
            try:
                with aside.open("xb") as stream:
                    _write_through(stream, pieces)
                    stream.flush()
                    os.fsync(stream.fileno())
                # Only now: a successor that comes after the guard finds `aside`, and deletes it.
                if guard:
                    guard()
                aside.replace(path)
            except BaseException:
                with contextlib.suppress(OSError):
                    aside.unlink()
                raise
            _sync_folder(path.parent)

    def copy(self, name: str, new_name: str) -> bool:
        """As a hard link, which takes no room."""
        path = self.path / new_name
        try:
            _make_folder(path.parent)
            with contextlib.suppress(FileExistsError):
                path.hardlink_to(self.path / name)
            _sync_folder(path.parent)
        except OSError:
            return False
        return True

    def cancel_writes(self, subfolder: str = "", *, below: bool = False) -> None:
        with self._explained("clean", subfolder), contextlib.suppress(FileNotFoundError):
            folder = self.path / subfolder
            for path in folder.rglob(".*.partial") if below else folder.iterdir():
                if _ASIDE.fullmatch(path.name):
                    path.unlink(missing_ok=True)

    def extend(self, name: str, content: bytes, stored: int) -> None:
        """In place, so that `tail -f` and a running TensorBoard follow it."""
        path = self.path / name
        with self._explained("write", name):
            _make_folder(path.parent)
            with path.open("ab") as stream:
                stream.write(content[stream.tell() :])
                stream.flush()
                os.fsync(stream.fileno())
            if not stored:
                _sync_folder(path.parent)

    def delete(self, name: str) -> None:
        with self._explained("delete", name):
            (self.path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # as in S3, a subfolder ends with its last file
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()

    def lock(self) -> contextlib.AbstractContextManager[object]:
        from filelock import FileLock, Timeout  # imports asyncio, which a pod does without

        with self._explained("lock", ""):
            _make_folder(self.path)
            try:
                return FileLock(self.path / ".lock", blocking=False, thread_local=False).acquire()
            except Timeout:
                raise invalid_config(
                    f"another run is using {self.path}: wait for it to end, or choose another --output"
                ) from None

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = _FIXES.get(error.errno or 0, "check the volume")
            message = f"cannot {verb} {self.path / name} ({error.strerror or error}): {fix}"
            raise StorageError(message, lasting=error.errno in _LASTING) from None


def _write_through(stream: IO[bytes], pieces: Iterable[bytes]) -> None:
    """Has the disk begin while more pieces come in, which leaves little for the sync."""
    begun = 0
    for piece in pieces:
        if stream.tell() >= begun + _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(stream.fileno(), begun, 0, os.POSIX_FADV_DONTNEED)
            begun = stream.tell()
        stream.write(piece)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    """A new name survives a power cut only once its folder is synced."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # some network mounts cannot
            raise
