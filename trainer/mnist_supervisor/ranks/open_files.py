"""Tells which files a script was writing when it was killed. The dead have none open, so it looks before."""

from collections.abc import Iterable
from pathlib import Path

from mnist_supervisor import host


class OpenFiles:
    def __init__(self, folder: Path) -> None:
        self._prefix = f"{folder.resolve()}/"
        self._last_seen: dict[int, set[str]] = {}
        self._killed: set[int] = set()

    def look(self, pids: Iterable[int], *, about_to_kill: bool = False) -> None:
        for pid in pids:
            if (names := self._being_written(pid)) is not None:
                self._last_seen[pid] = names
                if about_to_kill:
                    self._killed.add(pid)

    def cut_off(self, exited: set[int]) -> set[str]:
        """Their names in the folder. `exited` are the processes that ended of their own accord."""
        return {
            name
            for pid, names in self._last_seen.copy().items()
            if pid in self._killed or not (pid in exited or host.is_alive(pid))
            for name in names
        }

    def _being_written(self, pid: int) -> set[str] | None:
        """None if the process has ended. A log is of use even in part, so it does not count."""
        import psutil

        try:
            files = (process := psutil.Process(pid)).open_files()
            if not process.num_fds():  # it is a zombie, or on its way there
                return None
        except (psutil.Error, OSError):
            return None
        return {
            file.path.removeprefix(self._prefix)
            for file in files
            if file.path.startswith(self._prefix) and file.fd > 2 and getattr(file, "mode", "") in ("w", "r+")
        }
