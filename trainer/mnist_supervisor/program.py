"""All that differs between one kind of run and another, as a value. programs/ makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mnist_api.model import Json
from mnist_supervisor.folder.format import FolderFormat
from mnist_supervisor.ranks.fork_server import Preload

if TYPE_CHECKING:
    from mnist_supervisor.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Program:
    prepare: "Callable[[Setup], Json]"
    """Runs in a thread of the supervisor before each round's ranks, and gives the fork server's order."""
    preload: Preload
    folder_format: FolderFormat
    is_clean_exit: Callable[[int, bool], bool]
    """Gets a rank's exit code, and whether the run is being stopped."""
    omitted_figures: tuple[str, ...] = ()
    """Fields of `Progress` that the worker does not report."""
