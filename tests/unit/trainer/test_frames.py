"""Looking at a rank's threads must not change what they do."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from mnist_runtime import frames

LOOKS_WHILE_GARBAGE_IS_DUE = """
import faulthandler, gc, sys, threading
from mnist_runtime import frames

def look(depth):
    return look(depth - 1) if depth else getattr(frames, sys.argv[1])()

class Garbage:
    def __init__(self):
        self.cycle, self.local = self, threading.local()  # whose end needs the list of threads

    def __del__(self):
        if sys._getframe(1).f_code.co_name == "_stack":
            print("collected between two frames")

faulthandler.dump_traceback_later(60, exit=True)
for allocations in range(60):
    gc.collect()
    gc.disable()
    Garbage()
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    assert look(20)
"""


@pytest.fixture(params=["main_stack", "all_stacks"])
def read(request):
    return getattr(frames, request.param)


@pytest.fixture
def collector():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    gc.enable()


def beside(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_stack_begins_with_the_innermost_call():
    def waits():
        return beside(frames.all_stacks)[threading.get_ident()]

    own = [call for call in waits() if call.file == __file__]
    assert [call.function for call in own[:2]] == ["beside", "waits"]
    assert own[1].line == waits.__code__.co_firstlineno + 1


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only Python 3.11 collects as it makes a frame")
def test_no_garbage_is_collected_while_frames_are_read(read):
    command = [sys.executable, "-c", LOOKS_WHILE_GARBAGE_IS_DUE, read.__name__]
    assert subprocess.check_output(command, text=True) == ""


def test_local_variables_end_with_their_function(read, collector):
    def step():
        batch = set()
        return weakref.ref(batch), beside(read)

    gc.disable()
    batch, stacks = step()
    assert stacks
    assert batch() is None


@pytest.mark.parametrize("threshold", [0, 700, 2**31 - 1])
def test_script_keeps_its_threshold(read, collector, threshold):
    gc.set_threshold(threshold, 11, 12)
    read()
    assert gc.get_threshold() == (threshold, 11, 12)


def test_script_keeps_what_it_sets_during_a_look(read, collector, monkeypatch):
    def script_runs(frame):
        gc.disable()
        gc.set_threshold(5000)

    monkeypatch.setattr(frames, "_stack", script_runs)
    read()
    assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 5000)


def test_collector_that_a_threshold_of_zero_turned_off_stays_off_during_a_look(read, collector, monkeypatch):
    seen = set()
    monkeypatch.setattr(frames, "_stack", lambda frame: seen.add(gc.get_threshold()[0]))
    gc.set_threshold(0)
    read()
    assert seen == {0}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only Python 3.11 collects as it makes a frame")
def test_collection_is_put_off_however_many_allocations_wait_for_it(read, collector, monkeypatch):
    room = []
    monkeypatch.setattr(frames, "_stack", lambda _: room.append(gc.get_threshold()[0] - gc.get_count()[0]))
    gc.disable()
    waiting = [[] for _ in range(200_000)]
    read()
    del waiting
    assert min(room) > 50_000
