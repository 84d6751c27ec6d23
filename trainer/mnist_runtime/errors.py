"""Reduces an exception to what the supervisor needs for its one line."""

import errno
import re
import sysconfig
import traceback
from pathlib import Path

from mnist_runtime.link import Json

# gloo raises plain RuntimeErrors, so only the text tells a lost peer from a bug.
_PEER_LOST = re.compile(
    r"gloo/transport|Gloo connectFullMesh|ncclRemoteError|remote process exited|NCCL communicator was aborted"
)
_PEER_ERRORS = ("DistNetworkError", "DistStoreError")
_GPU_MEMORY = re.compile(r"CUDA out of memory|CUDA error: out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_HOST_MEMORY = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")
_FRAMEWORK = re.compile(r"-packages/(torch|deepspeed|numpy)/|/mnist_runtime/")
_INSTALLED = re.compile(r"-packages/|/mnist_(trainer|supervisor|store)/")
_FRAME_IN_TEXT = re.compile(r'File "([^"\n]+)", line (\d+)')


class RunError(Exception):
    """A failure that is understood. `reason` is a value of status.reason, and `message` names the fix."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message

    def __str__(self) -> str:
        return self.message


def refused(what: str) -> RunError:
    """`what` goes on from "the checkpoint"."""
    return RunError(
        "CheckpointRefused",
        f"the checkpoint {what}: use the script that saved it, or start a new run in another folder",
    )


def cannot_save(path: str, problem: str) -> RunError:
    message = f"steps() cannot save {path} ({problem}): leave out what torch.save refuses"
    return RunError("InvalidConfig", message)


def describe(error: BaseException) -> Json:
    if isinstance(error, RunError):
        return {"reason": error.reason, "message": error.message}
    name, text = type(error).__name__, str(error)
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    reason = _reason(error, name, text)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 1))
        text = error.msg
    elif "Original Traceback" in text:  # how a DataLoader passes on its worker's exception
        frames += [(file, int(line)) for file, line in _FRAME_IN_TEXT.findall(text)]
        text = text.rstrip().rpartition("\n")[2].removeprefix(f"{name}: ")
    return {"reason": reason, "type": name, "text": text[:2000], "origin": _origin(frames)}


def describe_and_print(error: BaseException) -> Json:
    """Also prints the traceback, unless the cause is understood or is another process's failure."""
    described = describe(error)
    if "message" not in described and described["reason"] != "PeerLost":
        traceback.print_exception(error)
    return described


def _reason(error: BaseException, name: str, text: str) -> str:
    if isinstance(error, RuntimeError) and (name in _PEER_ERRORS or _PEER_LOST.search(text)):
        return "PeerLost"
    if name == "OutOfMemoryError" or _GPU_MEMORY.search(text):
        return "GpuOutOfMemory"
    no_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return "OutOfMemory" if no_memory or _HOST_MEMORY.search(text) else "Exception"


def _origin(frames: list[tuple[str, int]]) -> str:
    """The innermost frame of the user's own code, which is where a fix would go, else of a library."""
    standard = sysconfig.get_path("stdlib")

    def is_standard(file: str) -> bool:
        return file.startswith((standard, "<")) and "-packages/" not in file

    outer = [each for each in frames if not is_standard(each[0]) and not _FRAMEWORK.search(each[0])]
    own = [each for each in outer if each[0].endswith(".py") and not _INSTALLED.search(each[0])]
    for file, line in reversed(own or outer or frames):
        return f"{Path(file).name}:{line}"
    return "an unknown place"
