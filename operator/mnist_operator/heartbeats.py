"""Live progress, asked of each run's worker 0 off the reconcile path, so a silent pod delays nothing.

Other workers are asked only when there is doubt that they, or worker 0, are still there.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from mnist_api.names import METRICS_PORT, PROGRESS_ROUTE
from mnist_api.worker import Heartbeat
from mnist_operator.observed import WorkerPod, read_untrusted

_INTERVAL = 2.0
_ANSWERS_PER_SECOND = 10  # over all runs; each answer may cost a status write
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MOST_BYTES = 16_384
_MOST_MISSES = 3


@dataclass
class Listener:
    pod: str
    task: asyncio.Task[None] | None = None
    latest: Heartbeat | None = None
    unreachable: bool = False
    doubtful: tuple[WorkerPod, ...] = ()
    """Asked in every round."""
    witnesses: tuple[WorkerPod, ...] = ()
    """Asked until worker 0 answers."""
    answers: dict[int, Heartbeat | None] = field(default_factory=dict)
    """Of those two, by index. None from one that has missed several rounds."""
    ever_answered: bool = False


class Heartbeats:
    def __init__(self, session: aiohttp.ClientSession, on_change: Callable[[str], None]) -> None:
        self._session, self._on_change = session, on_change
        self._listeners: dict[str, Listener] = {}

    @property
    def interval(self) -> float:
        return max(_INTERVAL, len(self._listeners) / _ANSWERS_PER_SECOND)

    def follow(self, run: str, worker: WorkerPod | None) -> Listener | None:
        """Listens to `worker` from now on, or to nobody."""
        if worker and (worker.done or not worker.started_at):
            worker = None
        listener = self._listeners.get(run)
        if listener and listener.task and (worker is None or worker.uid != listener.pod):
            listener.task.cancel()
            del self._listeners[run]
        if worker and worker.address and run not in self._listeners:
            listener = self._listeners[run] = Listener(worker.uid)
            listener.task = asyncio.create_task(self._listen(run, listener, worker))
        return self._listeners.get(run)

    def close(self) -> None:
        for run in list(self._listeners):
            self.follow(run, None)

    async def _listen(self, run: str, listener: Listener, first: WorkerPod) -> None:
        misses: Counter[int] = Counter()
        known: dict[int, Heartbeat | None] = {}
        clock = asyncio.get_running_loop().time
        while True:
            began, before = clock(), known
            doubtful, is_heard = listener.doubtful, listener.latest is not None and not misses[0]
            asked = [first, *doubtful, *(() if is_heard else listener.witnesses)]
            replies = await asyncio.gather(*map(self._ask, asked))
            heard = dict(zip((worker.index for worker in asked), replies, strict=True))
            if heard[0]:  # it speaks for the witnesses
                heard = {worker.index: heard[worker.index] for worker in asked[: 1 + len(doubtful)]}
            misses = Counter({index: 0 if reply else misses[index] + 1 for index, reply in heard.items()})
            if misses[0] and any(reply and 0 in (reply.silent_workers or ()) for reply in replies):
                misses[0] = max(misses[0], _MOST_MISSES)  # its peers have waited for it already
            known = {index: reply for index, reply in before.items() if index in heard} | {
                index: reply for index, reply in heard.items() if reply or misses[index] >= _MOST_MISSES
            }
            listener.latest, listener.unreachable = known.get(0), misses[0] >= _MOST_MISSES
            listener.answers = {index: reply for index, reply in known.items() if index}
            listener.ever_answered |= any(replies)
            if known != before:
                self._on_change(run)

            # However many runs there are, a doubt is settled at the quickest pace.
            unsettled = any(0 < count < _MOST_MISSES for count in misses.values())
            while (pause := began + self.interval - clock()) > 0:
                await asyncio.sleep(min(pause, _INTERVAL))
                if unsettled or listener.doubtful:
                    break

    async def _ask(self, worker: WorkerPod) -> Heartbeat | None:
        url = URL.build(scheme="http", host=worker.address or "", port=METRICS_PORT, path=PROGRESS_ROUTE)
        # The pod runs the user's code: it gets no say in where we go or how much we read.
        try:
            async with self._session.get(
                url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False
            ) as response:
                body = b""
                while len(body) <= _MOST_BYTES and (chunk := await response.content.read(_MOST_BYTES)):
                    body += chunk
        except (aiohttp.ClientError, OSError):
            return None
        return read_untrusted(Heartbeat, body) if len(body) <= _MOST_BYTES else None
