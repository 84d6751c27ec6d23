"""What the client asks of a cluster, whether through kubectl or with a pod's service account."""

import json
import shlex
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Self, TypeVar

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.names import KIND, PLURAL
from mnist_api.worker import one_line

_NO_CRD = f"this cluster does not know {KIND}: install the mnist-operator chart, or check --context"
_UNKNOWN_KIND = (
    f'resource type "{PLURAL}"',
    f'no matches for kind "{KIND}"',
    f"could not find the requested resource (post {PLURAL}.",  # while kubectl's cache lists a deleted CRD
)
# The API server's words when it cannot reach a node. It quotes the address of a log only then.
_NO_KUBELET = ("/containerLogs/", "error dialing backend")
_CHECK_SECONDS = 1
_BUSY_SECONDS = (1, 2, 4, 8, 15, 30)  # before each new try
_LONGEST_RETRY_AFTER = 60
_BUSY = "the API server is too busy to answer (429): try again later"

_Answer = TypeVar("_Answer")
Write = Callable[[IO[bytes]], object]


class ClusterTimeoutError(MnistError):
    pass


class ClusterError(MnistError):
    def __init__(self, text: str, *, retry_after: int = 0) -> None:
        """`text` is in kubectl's words."""
        self.busy, self.retry_after = "Error from server (TooManyRequests)" in text, retry_after
        self.already_exists = "(AlreadyExists)" in text
        self.forbidden = "(Forbidden)" in text
        self.not_found = "(NotFound)" in text
        self.no_kubelet = any(words in text for words in _NO_KUBELET)
        self.unknown_kind = any(words in text for words in _UNKNOWN_KIND)
        super().__init__(_NO_CRD if self.unknown_kind else _BUSY if self.busy else _without_noise(text))

    @classmethod
    def unreachable(cls, cause: Exception) -> Self:
        return cls(f"cannot reach the API server: {cause}")

    @classmethod
    def refused(cls, status: int, body: bytes, retry_after: str = "") -> Self:
        """Puts the API server's answer into kubectl's words."""
        if status == 429:
            seconds = min(int(retry_after), _LONGEST_RETRY_AFTER) if retry_after.isdecimal() else 0
            return cls("Error from server (TooManyRequests)", retry_after=seconds)
        with suppress(ValueError, KeyError):
            found = json.loads(body)
            return cls(f"Error from server ({found.get('reason') or status}): {found['message']}")
        return cls(_UNKNOWN_KIND[0] if status == 404 else f"the API server answered {status}: try again")


@dataclass(frozen=True)
class LogStream:
    lines: Iterable[bytes]
    """They end when the pod or the connection does, with no error."""
    close: Callable[[], None]
    """May be called from another thread."""


@dataclass
class Connection(ABC):
    flags: dict[str, str] = field(default_factory=dict)
    """kubectl's own, such as namespace and context."""
    check: Callable[[], None] | None = None
    """Called every second while a request waits. A MnistError from it ends the request."""

    @abstractmethod
    def namespace(self) -> str: ...

    @abstractmethod
    def get(self, kind: str, name: str) -> Json | None: ...

    @abstractmethod
    def items(
        self, kind: str, *, selector: str = "", fields: str = "", everywhere: bool = False
    ) -> list[Json]:
        """`selector` is of labels. `everywhere` is in all namespaces."""

    @abstractmethod
    def create(self, resource: Json, *, dry_run: bool = False) -> Json: ...

    @abstractmethod
    def patch(self, kind: str, name: str, changes: Json) -> Json: ...

    @abstractmethod
    def delete(self, kind: str, *names: str, force: bool = False) -> None:
        """Without waiting. What is gone already is no error."""

    @abstractmethod
    def read(self, path: str) -> Json:
        """Any path of the API."""

    @abstractmethod
    def watch(self, path: str) -> AbstractContextManager[Iterable[bytes]]:
        """The lines of its answer, as they come."""

    @abstractmethod
    def log(self, pod: str, **options: str | int | bool) -> str:
        """The options are those of `kubectl logs`, with _ for -."""

    @abstractmethod
    def follow_log(self, pod: str, **options: str | int | bool) -> LogStream: ...

    @abstractmethod
    def execute(
        self, pod: str, *command: str, write: Write | None = None
    ) -> AbstractContextManager[IO[bytes]]:
        """Runs a command in the pod's trainer container, and yields its output, to be read to its end.

        `write` gets its standard input. The command's failure wins over the reader's, as it explains it.
        """

    def checking(self, check: Callable[[], None]) -> Self:
        return replace(self, check=check)

    def within(self, seconds: float) -> Self:
        """Not by --request-timeout, with which kubectl in a pod no longer finds its cluster."""
        deadline = time.monotonic() + seconds

        def check() -> None:
            if time.monotonic() >= deadline:
                raise ClusterTimeoutError(f"the cluster did not answer in {seconds:.0f} s: try again")

        return self.checking(check)

    def hint(self, *arguments: str) -> str:
        """A command of the plugin for the user to paste, aimed at the same cluster."""
        return shlex.join(["kubectl", "mnist", *arguments, *as_options(self.flags)])

    def _retrying(self, request: Callable[[], _Answer]) -> _Answer:
        """A server that answers 429 has done nothing, so any request may be sent again."""
        for seconds in _BUSY_SECONDS:
            try:
                return request()
            except ClusterError as error:
                if not error.busy:
                    raise
                with self._checked((ended := threading.Event()).set):
                    ended.wait(max(seconds, error.retry_after))
        return request()

    @contextmanager
    def _checked(self, end_request: Callable[[], object]) -> Iterator[None]:
        """Ends the request with the block, or as soon as `check` raises. Then that error is the request's."""
        done, failures = threading.Event(), list[MnistError]()

        def watch(check: Callable[[], None]) -> None:
            try:
                while not done.wait(_CHECK_SECONDS):
                    check()
            except MnistError as error:
                failures.append(error)
                end_request()

        if self.check:
            threading.Thread(target=watch, args=(self.check,), daemon=True).start()
        try:
            yield
        except MnistError as error:
            raise failures[0] if failures else error from None
        finally:
            done.set()
            end_request()
        if failures:  # an answer that was cut off may look whole
            raise failures[0]


def as_options(options: Json) -> list[str]:
    spelled = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [name if value is True else f"{name}={value}" for name, value in spelled.items() if value != ""]


def is_noise(line: str) -> bool:
    """Before its error, kubectl may log every failed try."""
    return line.startswith(("Warning:", "command terminated with exit code")) or ".go:" in line


def _without_noise(text: str) -> str:
    """kubectl's error as one line."""
    lines = [line for line in text.splitlines() if not is_noise(line)]
    return one_line(" ".join(lines).removeprefix("error: ")) or "kubectl failed, and did not say why"
