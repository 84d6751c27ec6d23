"""What a CPU can show of the CUDA path. CUDA's events, its errors and the driver are simulated."""

import itertools
import os
import threading
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mnist_api.failure import TrainingError
from mnist_api.manifest import parse_spec
from mnist_runtime.state import SharedRankState
from mnist_supervisor import gpus, host
from mnist_supervisor.gpus import GpuReading
from mnist_supervisor.health import signs_of_life
from mnist_supervisor.health.evidence import RankSample
from mnist_supervisor.health.watchdog import Watchdog
from mnist_trainer.config import read_config
from mnist_trainer.engines.stopwatch import Stopwatch
from mnist_trainer.flags import parse_flags
from mnist_trainer.probe import hardware
from mnist_trainer.recipe.resolve import resolve
from mnist_trainer.training import device, group
from tests.unit.trainer.configs import pod_config

GPU = torch.device("cuda", 0)


def stuck_rank(monkeypatch, events_passed):
    """Its host has queued three steps with an all-reduce each, and its device has stopped on the way."""
    recorded = []

    class Event:
        def __init__(self, enable_timing):
            recorded.append(self)

        def record(self, stream): ...

        def query(self):
            return recorded.index(self) < events_passed

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr("mnist_runtime.clocks.current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    stopwatch = Stopwatch(GPU, shared := SharedRankState.blank())
    for _ in range(3):
        with stopwatch.waiting():
            pass
    stopwatch.look_at_device()
    return shared


@pytest.mark.parametrize("stage", ["Training", "Evaluating", "Saving"])
@pytest.mark.parametrize(
    ("passed", "culprit", "words"),
    [((3, 3, 3, 3), None, "check the network"), ((3, 3, 2, 3), 1, "(rank 2)"), ((5, 5, 5, 4), 1, "(rank 3)")],
    ids=["all in a collective", "one before it", "one before the last"],
)
def test_watchdog_goes_by_where_the_devices_are(monkeypatch, stage, passed, culprit, words):
    states, watchdog = [stuck_rank(monkeypatch, each) for each in passed], Watchdog(pod_config())
    stalls = (
        watchdog.check(
            now,
            [RankSample(n, stage, 7, now, each.waiting, each.activity) for n, each in enumerate(states)],
            {},
        )
        for now in range(20)
    )
    stall = next(filter(None, stalls))
    assert (stall.culprit, words in stall.message) == (culprit, True)


@pytest.mark.parametrize(
    ("gpu", "utilization", "beats", "awaits_gpu"),
    [
        (b"GPU-1", 1, 0, True),
        (b"GPU-1", None, 0, False),
        (b"GPU-1", "no answer", 0, True),
        (b"GPU-1", 0, 0, False),
        (b"GPU-1", 1, 1, False),
        (b"", 1, 0, False),
    ],
)
def test_silent_rank_waits_for_its_gpu_if_that_is_busy(monkeypatch, gpu, utilization, beats, awaits_gpu):
    reading = Future()
    if utilization != "no answer":
        reading.set_result(GpuReading(utilization=utilization))
    monkeypatch.setattr(signs_of_life, "begin_reading", lambda _: reading)
    monkeypatch.setattr(signs_of_life, "_SILENT_SECONDS", 0)
    shared = SharedRankState.blank()
    shared.pid, shared.heartbeat, shared.gpu = os.getpid(), 1, gpu
    signs = signs_of_life.SignsOfLife(pod_config(), 0, shared)
    assert not any(signs.sample(shared.pid, started=True).awaits_gpu for _ in range(2))
    shared.heartbeat += beats
    shared.show_groups([("0", 3, 0, "")])
    sample = signs.sample(shared.pid, started=True)
    assert (sample.awaits_gpu, bool(sample.groups)) == (awaits_gpu, not awaits_gpu)


def test_gpu_that_never_answers_hides_no_other_and_is_asked_once(monkeypatch):
    asked, is_mended = [], threading.Event()

    def read(uuid):
        asked.append(uuid)
        if uuid == "broken":
            is_mended.wait()
        return GpuReading(utilization=0.5)

    monkeypatch.setattr(gpus, "_read", read)
    for _ in range(2):
        assert gpus.read_gpus(["broken", "sound"], 0.5) == [GpuReading(), GpuReading(utilization=0.5)]
    assert sorted(asked) == ["broken", "sound", "sound"]
    is_mended.set()
    assert gpus.read_gpus(["broken"], 60) == [GpuReading(utilization=0.5)]


def test_gpu_is_read_again_after_a_reading_has_failed(monkeypatch):
    raised = threading.Event()
    monkeypatch.setattr(threading, "excepthook", lambda _: raised.set())
    monkeypatch.setattr(gpus, "_read", lambda _: [].pop())
    assert (gpus.begin_reading("flaky").result(60), raised.wait(60)) == (GpuReading(), True)
    monkeypatch.setattr(gpus, "_read", lambda _: GpuReading(utilization=1))
    assert gpus.read_gpus(["flaky"], 60) == [GpuReading(utilization=1)]


@pytest.mark.parametrize(
    ("driver", "available", "error", "words"),
    [
        (
            "535.104.05",
            False,
            "",
            "driver 535.104.05, and this torch, built for CUDA 13.0, needs 580 or newer",
        ),
        ("535.104.05", True, "The NVIDIA driver on your system is too old", "needs 580 or newer"),
        (
            "580.65",
            True,
            "CUDA error: no kernel image is available\nmore",
            "use a torch that is built for this GPU",
        ),
        (
            "580.65",
            True,
            "CUDA error: uncorrectable ECC error",
            "cannot use GPU 0 (CUDA error: uncorrectable",
        ),
        (None, False, "", "needs 1 GPU and finds 0"),
    ],
)
def test_gpu_that_cannot_be_used_is_named_with_the_fix(monkeypatch, driver, available, error, words):
    def refuse(_):
        raise RuntimeError(error)

    monkeypatch.setattr(device, "driver_version", lambda: driver)
    monkeypatch.setattr(device, "_repeat_exactly", lambda _: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    fake = SimpleNamespace(is_available=lambda: available, device_count=lambda: 1, set_device=refuse)
    monkeypatch.setattr(torch, "cuda", fake)
    with pytest.raises(TrainingError) as refusal:
        device.open_device(read_config(parse_flags(["--gpus-per-worker=1"])), 0)
    assert (refusal.value.reason, words in refusal.value.message) == ("GpuUnavailable", True)


@pytest.mark.parametrize(
    "words", ["Duplicate GPU detected", "Multiple Ranks are using the same GPU/Partition."]
)
def test_two_ranks_on_one_gpu_are_told_so_with_any_nccl(words):
    with pytest.raises(TrainingError, match="two ranks were given the same GPU"):
        group._blame_launch(pod_config(), f"NCCL error: invalid usage. Last error: {words}")


def test_nccl_is_told_the_interface_that_gloo_is():
    name = host.interface_of("127.0.0.1")
    assert host.interface_variables("127.0.0.1") == {
        "GLOO_SOCKET_IFNAME": name,
        "NCCL_SOCKET_IFNAME": f"={name}",
    }


def test_check_gives_up_on_a_connect_that_blocks(monkeypatch):
    monkeypatch.setattr(hardware, "TIMEOUT", timedelta(seconds=0.05))
    overdue = threading.Event()
    with hardware.Hardware(torch.device("cpu"), overdue.set).limited():
        assert overdue.wait(60)


def test_evaluation_leaves_tf32_and_comes_back_to_it(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with device.full_precision(GPU):
        assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (False, "highest")
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("chosen", list(itertools.product(["ieee", "tf32"], repeat=3)))
def test_evaluation_leaves_tf32_where_the_model_has_set_fp32_precision(request, chosen):
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    for each, value in zip(switches, chosen, strict=True):
        request.addfinalizer(partial(setattr, each, "fp32_precision", each.fp32_precision))
        each.fp32_precision = value
    with device.full_precision(GPU):
        assert [each.fp32_precision for each in switches] == ["ieee"] * 3
    assert tuple(each.fp32_precision for each in switches) == chosen


@pytest.mark.parametrize(
    ("model", "gpus", "precision"), [("a:b", 1, "auto"), ("a:b", 0, "fp32"), ("lenet", 1, "fp32")]
)
def test_users_model_gets_mixed_precision_on_a_gpu(model, gpus, precision):
    spec = parse_spec({"recipe": {"model": model}, "gpusPerWorker": gpus})
    assert resolve(spec, world_size=1).settings.precision == precision
