"""`log()` with tensors on a GPU. The GPU here is a stand-in on the CPU; tests/gpu has a real one."""

import contextlib
import math
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mnist_runtime import logged
from mnist_runtime.logged import LogBuffer, as_value, resolve


class StandInGpu:
    """A stream that runs its copies only when told, and notes each thread that calls CUDA."""

    def __init__(self):
        self.queued, self.callers = deque(), set()
        self.is_capturing = self.is_broken = False
        self.blocks_pinned = 0

    def tensor(self, number, dtype=None):
        gpu = self

        class OnGpu(torch.Tensor):
            is_cpu, device = False, torch.device("cuda", 1)

            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                gpu.callers.add(threading.get_ident())
                if function is torch.Tensor.copy_:
                    assert kwargs == {"non_blocking": True}
                    return gpu.queued.append((args[0], args[1].as_subclass(torch.Tensor).clone()))
                assert function.__name__ not in ("item", "cpu", "to", "tolist", "__float__"), "it waited"
                return super().__torch_function__(function, types, args, kwargs)

        return torch.tensor([number], dtype=dtype).as_subclass(OnGpu)

    def run(self, copies=math.inf):
        for _ in range(min(copies, len(self.queued))):
            target, source = self.queued.popleft()
            target.copy_(source)

    def query(self):
        """One copy ends each time that it is asked."""
        self.callers.add(threading.get_ident())
        if self.is_broken:
            raise RuntimeError("CUDA error")
        self.run(1)
        return not self.queued


@pytest.fixture
def gpu(monkeypatch):
    gpu, empty = StandInGpu(), torch.empty

    def pinned(*size, pin_memory, **options):
        gpu.blocks_pinned += pin_memory
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", pinned)
    monkeypatch.setattr(logged, "current_stream", {1: gpu}.get)
    monkeypatch.setattr(torch.cuda, "current_device", int)
    monkeypatch.setattr(torch.cuda, "device_of", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing)
    monkeypatch.setattr(logged, "_SLOTS_IN_A_BLOCK", 4)
    monkeypatch.setattr(logged._CudaCopy, "_unused", [])
    monkeypatch.setattr(logged._CudaCopy, "_started", deque())
    return gpu


def log(buffer, **values):
    buffer.waiting.append((0, 0, 0.0, None, {name: as_value(name, value) for name, value in values.items()}))


def taken(buffer, *, wait=False):
    return [entry[-1] for entry in buffer.take(wait=wait)]


def test_runtimes_thread_gets_numbers_in_order_without_calling_cuda(gpu):
    buffer = LogBuffer()
    log(buffer, loss=gpu.tensor(0.5, torch.bfloat16), count=gpu.tensor(-1))
    log(buffer, loss=gpu.tensor(math.nan))
    log(buffer, accuracy=1)
    with ThreadPoolExecutor(1) as thread:
        gpu.run(1)
        assert thread.submit(taken, buffer).result() == []
        gpu.run(1)
        assert thread.submit(taken, buffer).result() == [{"loss": 0.5, "count": -1}]
        gpu.run()
        diverged, plain = thread.submit(taken, buffer).result()
    assert (math.isnan(diverged["loss"]), plain) == (True, {"accuracy": 1})
    assert gpu.callers == {threading.get_ident()}


@pytest.mark.parametrize(("lag", "blocks"), [(0, 1), (3, 1), (6, 2)])
def test_long_run_pins_no_more_memory_and_mixes_no_numbers_up(gpu, lag, blocks):
    buffer = LogBuffer()
    for step in range(100):
        with torch.inference_mode(step == 0):  # as in an evaluation before the training
            log(buffer, loss=gpu.tensor(step))
        gpu.run(step >= lag)
    assert taken(buffer, wait=True) == [{"loss": step} for step in range(100)]
    assert gpu.blocks_pinned == blocks


def test_tensor_logged_during_a_capture_is_dropped_and_the_log_says_so_once(gpu, capsys):
    buffer, gpu.is_capturing = LogBuffer(), True
    for _ in range(2):
        log(buffer, loss=gpu.tensor(1.0), rate=2)
    assert math.isnan(resolve(as_value("loss", gpu.tensor(1.0))))
    assert (taken(buffer), len(gpu.queued), gpu.blocks_pinned) == ([{"rate": 2}] * 2, 0, 0)
    assert capsys.readouterr().out.count("log it after each replay") == 1


def test_wait_for_one_number_leaves_later_work_alone_and_ends_with_a_broken_gpu(gpu):
    _, second, third = (as_value("loss", gpu.tensor(number)) for number in range(3))
    assert (resolve(second), len(gpu.queued), resolve(as_value("rate", 7))) == (1, 1, 7)
    gpu.is_broken = True
    with pytest.raises(RuntimeError, match="CUDA error"):
        resolve(third)
