"""A buffer is the kernel's to take between two saves, and the rank's own just before one."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

import pytest

from mnist_runtime.saving.buffer import Buffer
from mnist_runtime.saving.buffer_hold import BufferHold
from tests.local.processes import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about the pages")
SIZE = 64 << 20
PAGE_OUT, COLLAPSE = 21, 25


def share(buffer, name):
    """By the kernel's account, which lags by a few pages."""
    maps = Path("/proc/self/smaps").read_text()
    own = maps[maps.index(f"\n{buffer.content.data_ptr():x}-") :]
    return (int(re.search(rf"{name}: +(\d+)", own)[1]) << 10) / SIZE


def share_held(buffer):
    return round(share(buffer, "Rss") - share(buffer, "LazyFree"), 1)


def advise(buffer, advice):
    return ctypes.CDLL(None).madvise(ctypes.c_void_p(buffer.content.data_ptr()), SIZE, advice) == 0


@pytest.fixture
def buffer():
    (made := Buffer()).reserve(SIZE, pinned=False)
    made.set_aside()
    yield made
    made.release()


def test_it_is_held_until_the_save_and_then_counts_as_memory_in_use(buffer):
    assert (share_held(buffer), buffer.held_bytes) == (0, 0)
    hold = BufferHold(buffer, lambda: True, 600)
    until(lambda: share_held(buffer) == 1, "the buffer to be held")
    hold.end()
    assert (share_held(buffer), buffer.held_bytes, hold.is_over) == (1, SIZE, True)


def test_it_is_left_to_the_kernel_where_memory_is_short(buffer):
    BufferHold(buffer, lambda: False, 600).end()
    assert (share_held(buffer), buffer.held_bytes) == (0, 0)


def test_it_goes_back_to_the_kernel_if_no_save_comes(buffer):
    hold = BufferHold(buffer, lambda: True, 0.01)
    until(lambda: hold.is_over, "the hold to end")
    hold.end()
    assert (share_held(buffer), buffer.held_bytes) == (0, 0)


def test_it_has_huge_pages_again_after_the_kernel_has_taken_them(buffer):
    if not (advise(buffer, COLLAPSE) and advise(buffer, mmap.MADV_FREE) and advise(buffer, PAGE_OUT)):
        pytest.skip("this kernel makes no huge pages on request")
    assert share(buffer, "Rss") < 0.1
    buffer.take_back()
    assert (share_held(buffer), share(buffer, "AnonHugePages") > 0.9) == (1, True)
