"""Turns an exception or a death into a reason and one line with the cause and the fix."""

import logging
import re
import signal
from datetime import UTC, datetime
from typing import Any

from mnist_api.failure import TrainingError
from mnist_api.model import Json
from mnist_api.reasons import Reason
from mnist_api.worker import Report, one_line
from mnist_runtime.errors import describe
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig

log = logging.getLogger(__name__)
SHARED_MEMORY_FIX = "make /dev/shm larger, or lower the loader's num_workers or prefetch_factor"
_NO_SHARED_MEMORY = re.compile(
    r"out of shared memory|allocate shared memory|unable to write to file </torch_"
)


def report(reason: Reason, message: str, **fields: Any) -> Report:
    return Report(reason=reason, message=one_line(message), time=datetime.now(UTC), **fields)


def explain(error: BaseException, who: str, config: WorkerConfig) -> Report:
    """Logs the traceback too, unless the cause is understood or is another process's failure."""
    if isinstance(error, TrainingError):
        return report(error.reason, error.message)
    described = describe(error)
    if "message" not in described and described["reason"] != Reason.PEER_LOST:
        log.error("%s has failed:", who, exc_info=error)
    return explain_described(described, who, config)


def explain_described(error: Json, who: str, config: WorkerConfig) -> Report:
    reason = Reason(error["reason"])
    if "message" in error:
        return report(reason, error["message"])
    text = error["text"]
    match reason:
        case Reason.PEER_LOST:
            detail = one_line(re.sub(r"\[\S+:\d+\] ", "", text).partition(". ")[0], 200)
            return report(reason, f"{who} lost a peer ({detail}): see why that worker ended")
        case Reason.GPU_OUT_OF_MEMORY:
            fix = "use more GPUs, a higher ZeRO stage or a smaller batch"
            return report(reason, f"{who} ran out of GPU memory: {fix}")
        case Reason.OUT_OF_MEMORY:
            return _out_of_memory(who, config)
    if "CUDA_LAUNCH_BLOCKING" in text:
        return report(reason, f"{who} {_explain_kernel(error)}")
    what = f"{error['type']}: {one_line(text, 400)}" if text else error["type"]
    if _NO_SHARED_MEMORY.search(text):
        cause = f"{who} ran out of shared memory, and raised {what} at {error['origin']}"
        return report(reason, f"{cause}: {SHARED_MEMORY_FIX}")
    return report(reason, f"{who} raised {what} at {error['origin']}: see the traceback in its log")


def _explain_kernel(error: Json) -> str:
    """A kernel's error shows at a later call, and all but the first line of torch's text says so."""
    what = one_line(error["text"].partition("\n")[0], 200)
    fix = "see its log, and set CUDA_LAUNCH_BLOCKING=1 to find the line that caused it"
    usual = "look for an index or a label that is out of range, " * ("device-side assert" in what)
    return f"raised {error['type']}: {what} at {error['origin']}: {usual}{fix}"


def is_timeout(ending: Report) -> bool:
    """Whether the peer that a rank has lost is only late for a collective, in gloo's words."""
    return ending.reason == Reason.PEER_LOST and "Timed out waiting" in ending.message


def explain_death(
    code: int, who: str, config: WorkerConfig, *, oom_killed: bool, last_line: str = ""
) -> Report:
    if oom_killed and code in (-signal.SIGKILL, 128 + signal.SIGKILL):  # a shell passes it on as the second
        return _out_of_memory(who, config)
    if code == 0:
        return report(Reason.EXCEPTION, f"{who} exited with code 0 before the run's end: see its log")
    if code > 0:
        after = f" after printing {one_line(last_line, 300)!r}" if last_line else ""
        return report(Reason.EXCEPTION, f"{who} exited with code {code}{after}: see its log")
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return report(Reason.KILLED, f"{who} was killed by {name}: see its log, and what else ran on its node")


def _out_of_memory(who: str, config: WorkerConfig) -> Report:
    limit = host.memory_limit()
    detail = f" (limit {limit >> 20}Mi)" if limit else ""
    in_pod = config.mode == "pod"
    fix = "raise spec.resources.limits.memory" if in_pod else "use fewer processes or a smaller batch"
    return report(Reason.OUT_OF_MEMORY, f"{who} ran out of memory{detail}: {fix}")
