"""Looking at a rank's threads must not change what they do."""

import gc
import subprocess
import sys
import threading

import pytest

from mnist_runtime.frames import current_frames

LOOKS_WHILE_GARBAGE_IS_DUE = """
import faulthandler, gc, threading
from mnist_runtime.frames import current_frames

faulthandler.dump_traceback_later(60, exit=True)
for allocations in range(40):
    gc.collect()
    gc.disable()
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    assert current_frames()[threading.get_ident()]
"""


def test_garbage_that_needs_the_list_of_threads_does_not_freeze_the_process():
    subprocess.run([sys.executable, "-c", LOOKS_WHILE_GARBAGE_IS_DUE], check=True)


@pytest.fixture
def watched():
    """By a thread that looks all the time, and takes its turns as often as Python allows."""
    done, interval, was_collecting = threading.Event(), sys.getswitchinterval(), gc.isenabled()
    looks = []

    def look():
        while not done.is_set():
            looks.append(len(current_frames()))

    sys.setswitchinterval(1e-6)
    (thread := threading.Thread(target=look)).start()
    yield looks
    done.set()
    thread.join()
    sys.setswitchinterval(interval)
    (gc.enable if was_collecting else gc.disable)()


def test_script_keeps_its_own_setting_of_the_collector(watched):
    for collecting in [True, False] * 100:
        (gc.enable if collecting else gc.disable)()
        before = len(watched)
        while len(watched) < before + 2:
            assert gc.isenabled() == collecting
