"""The memory that a rank copies its tensors to, so that its loop need not wait for a file."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_PORTABLE = 1  # pinned for every device
_HUGE_PAGE = 2 << 20
_ADVICE = vars(mmap) | ({"MADV_COLLAPSE": 25} if sys.platform == "linux" else {})


class Buffer:
    """It is kept from save to save, as new memory costs several times what the copy does.

    Between two saves the kernel may take it back, so it is never what a pod is killed for. For a GPU it is
    pinned, and stays.
    """

    def __init__(self) -> None:
        self.is_pinned = self._is_taken_back = False
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.content = torch.empty(0, dtype=torch.uint8, device="cpu")

    @property
    def held_bytes(self) -> int:
        """Between two saves: what the kernel cannot take."""
        return len(self.content) if self.is_pinned or self._is_taken_back else 0

    def reserve(self, size: int, *, pinned: bool) -> None:
        if size <= len(self.content) <= 2 * size + mmap.PAGESIZE:
            return
        self.release()
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with torch.inference_mode(False):
            self.content = torch.frombuffer(memory, dtype=torch.uint8)
        self._advise("MADV_HUGEPAGE")
        self._advise("MADV_DONTFORK")  # or each new worker of a loader would make the next copy slow
        self.content.zero_()
        if pinned:  # CUDA keeps a refusal for the thread's next call, so that must be another thread
            with ThreadPoolExecutor(1) as thread:
                self.is_pinned = thread.submit(_pin, self.content, torch.cuda.current_device()).result()

    @contextlib.contextmanager
    def copying(self, gpus: Collection[torch.device]) -> Iterator[None]:
        """Within it these GPUs, which must be idle, work on streams of its own. At its end they are done."""
        with contextlib.ExitStack() as stack:
            for device in gpus:
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                stack.callback(self._streams[device].synchronize)
                stack.enter_context(torch.cuda.stream(self._streams[device]))
            yield

    def set_aside(self) -> None:
        """Its content is no longer needed."""
        self._is_taken_back = False
        if not self.is_pinned:
            self._advise("MADV_FREE")

    def take_back(self) -> None:
        """Undoes `set_aside`, and pays for the pages that the kernel has taken.

        By itself it would give small ones in place of huge ones, which are slower to get and to fill.
        """
        self._is_taken_back = True
        self.content[::_HUGE_PAGE].zero_()  # it collapses only where there is a page
        self._advise("MADV_COLLAPSE")
        self.content[:: mmap.PAGESIZE].zero_()

    def release(self) -> None:
        if self.is_pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self.content.data_ptr()))
        self.is_pinned = False
        self.content = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _advise(self, name: str) -> None:
        """The kernel may refuse. mmap's own method would hold up the loop, as it keeps Python's lock."""
        content = self.content
        if name in _ADVICE:
            place = ctypes.c_void_p(content.data_ptr()), ctypes.c_size_t(len(content))
            ctypes.CDLL(None).madvise(*place, _ADVICE[name])


def _pin(content: Tensor, device: int) -> bool:
    """A copy works without, but takes longer."""
    torch.cuda.set_device(device)
    return int(torch.cuda.cudart().cudaHostRegister(content.data_ptr(), len(content), _PORTABLE)) == 0
