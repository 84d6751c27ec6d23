"""What users' own scripts do with GPUs, and the runtime must not disturb."""

import gzip
import io
import itertools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mnist_runtime.channel import STATE_FILE
from mnist_runtime.divergence import not_finite
from mnist_runtime.logged import as_value, resolve
from mnist_runtime.saving.buffer import Buffer
from mnist_runtime.saving.tensors import Blob, Tensors, divide
from mnist_runtime.state import SharedRankState
from mnist_store import open_folder, read_history
from mnist_store.diagnosis import read_diagnosis
from mnist_supervisor import scratch
from mnist_supervisor.ranks.ask_profile import profile
from tests.gpu.workers import EXAMPLE, SCRIPTS, pair
from tests.local.processes import TRAIN, script, toy


def test_script_captures_a_cuda_graph_while_it_logs(trainers, gpu, device):
    [trainer] = trainers.pods(script(SCRIPTS / "captures.py", device, gpusPerWorker=gpu))
    trainer.completes()
    rows = read_history(open_folder(str(trainers.pod_folder)))
    logged = {name: number for row in rows for name, number in row.metrics.items()}
    assert logged == {"before": 1, "pending": 1, "after": 5}
    assert ("log() drops 'captured'" in trainer.log) == bool(gpu)


def test_script_on_a_second_gpu_without_set_device_resumes_exactly(trainers, gpu, device):
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")

    def train(root, *fatal_step):
        words = (SCRIPTS / "other_device.py", device, *fatal_step)
        spec = script(*words, gpusPerWorker=2 * gpu, processesPerWorker=2, checkpoint={"everySteps": 5})
        result = trainers.pods(spec, root=root, restarts=1)[0].completes()
        work = trainers.folder / root / "team/run-1234/work"
        return result, [torch.load(work / f"weights-{rank}.pt") for rank in range(2)]

    (_, undisturbed), (result, resumed) = train("undisturbed"), train("killed", 23)
    assert 0 < result.resumed_from_step <= 23
    torch.testing.assert_close(resumed, undisturbed, rtol=0, atol=0)


def test_scripts_time_is_divided_by_events_and_its_loss_is_watched(trainers, gpu, device):
    words = (SCRIPTS / "waits_for_data.py", device)
    [trainer] = trainers.pods(script(*words, gpusPerWorker=gpu))
    assert "the loss is nan at step 41" in trainer.ends("NonFiniteLoss", 1).message
    [rank] = read_diagnosis(open_folder(str(trainers.pod_folder))).ranks
    assert rank.data_seconds > 0.04 * rank.steps > 0


@pytest.mark.parametrize(
    ("fault", "reason", "words"),
    [
        ("memory", "GpuOutOfMemory", "ran out of GPU memory"),
        ("index", "Exception", "device-side assert triggered at fails.py:20: look for an index"),
        ("endless kernel", "Stalled", "as its GPU has not finished its work"),
    ],
)
def test_fault_on_the_gpu_is_named(trainers, gpu, only_on_gpu, fault, reason, words):
    spec = script(SCRIPTS / "fails.py", fault, gpusPerWorker=gpu, recovery={"stallTimeoutSeconds": 10})
    assert words in trainers.pods(spec)[0].ends(reason, 1).message


@pytest.mark.parametrize("call", ["new kernel", "interpreter's lock"])
def test_hang_is_found_while_the_waiting_rank_cannot_say_so(trainers, gpu, only_on_gpu, call):
    spec = script(SCRIPTS / "held_by_gpu.py", call, recovery={"stallTimeoutSeconds": 10})
    assert pair(trainers, spec, gpu)[0].ends("Stalled", 1).culprit == 1


def holds_gpu(process):
    return any(
        str(each.readlink()).startswith("/dev/nvidia") for each in Path(f"/proc/{process.pid}/fd").iterdir()
    )


@pytest.mark.parametrize("library_uses_gpu", [False, True])
def test_spare_holds_no_gpu_and_then_trains_on_one(trainers, gpu, device, library_uses_gpu):
    (installed := trainers.folder / "site-packages").mkdir()
    if library_uses_gpu:
        (installed / "asks_gpu.py").write_text(f"import torch\ntorch.ones(1, device={device!r})")
    spec = script(SCRIPTS / "goes_on.py", device, gpusPerWorker=gpu)
    [trainer] = trainers.pods(spec, restarts=1, MNIST_WARM_RESTARTS=1, PYTHONPATH=installed)
    trainer.has_spares_ready(1)
    assert [*map(holds_gpu, [*trainer.ranks(), *trainer.spares()])] == [bool(gpu), False]
    trainer.ranks()[0].kill()
    trainer.steps_in_round(1)
    assert ("starting warm" in trainer.log, holds_gpu(trainer.ranks()[0])) == (True, bool(gpu)), trainer.log


@pytest.mark.parametrize(
    "spec", [script(SCRIPTS / "goes_on.py", "cuda"), toy(10**6)], ids=["script", "recipe"]
)
def test_metrics_and_profile_show_the_gpu(trainers, gpu, only_on_gpu, spec):
    [trainer] = trainers.pods(spec | {"gpusPerWorker": gpu}, PACE=0.01)
    trainer.passes_step(20)
    [rank], states = trainer.ranks(), scratch.find(f"*/0/{STATE_FILE}")  # of other tests too
    [channel] = [each.parent for each in states if SharedRankState.open(each).pid == rank.pid]
    profile(channel, 3, packed := io.BytesIO())
    assert "kernel" in {
        each.get("cat") for each in json.loads(gzip.decompress(packed.getvalue()))["traceEvents"]
    }
    shown = dict(re.findall(r"^mnist_gpu_(\w+)\{.*\} (\S+)", trainer.get("/metrics")[1], re.MULTILINE))
    assert 0 < float(shown["memory_used_bytes"]) < float(shown["memory_capacity_bytes"])
    assert 0 <= float(shown["utilization_ratio"]) <= 1


def test_stopped_script_goes_on_without_a_gpu(trainers, gpu, device):
    spec = script(SCRIPTS / "goes_on.py", device)
    [first] = trainers.pods(spec | {"gpusPerWorker": gpu})
    reached = first.passes_step(20)
    first.process.terminate()
    first.ends("Interrupted", 143)
    [second] = trainers.pods(spec, attempt=1, CUDA_VISIBLE_DEVICES="")
    assert int(second.says(r"resumed from step (\d+)\n")[1]) >= reached
    assert second.reaches(lambda beat: beat.resume, "a verdict").resume.verdict == (
        "Rounding" if gpu else "Exact"
    )


def test_verify_passes_the_example(trainers, gpu):
    words = ["verify", f"--gpus-per-worker={gpu}", "--", sys.executable, "train.py"]
    done = subprocess.run([*TRAIN, *words], cwd=EXAMPLE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_that_are_not_finite_are_found_among_many_tensors(device, dtype):
    tensors = [torch.full((size, 3), 6e4, dtype=dtype, device=device) for size in [0, 1, 70_000, 5] * 100]
    tensors[398][-1, -1], tensors[3][0, 0], tensors[7][0] = (
        math.nan,
        -math.inf,
        torch.tensor([math.inf, math.nan, 0]),
    )
    found = {id(each): str(worst) for each, worst in not_finite(tensors)}
    assert found == {id(tensors[398]): "nan", id(tensors[3]): "inf", id(tensors[7]): "nan"}


def test_tensors_have_the_same_bytes_and_digests_on_a_gpu(device):
    kinds = itertools.product([0, 1, 7, 33_000, 600_000], [torch.float32, torch.bfloat16, torch.bool])
    tensors = [torch.randn(size, 2).to(dtype).T for size, dtype in kinds] + [*torch.randn(600)]

    def saved(devices):
        part = Tensors(
            [Blob(each.to(place), True, False) for each, place in zip(tensors, devices, strict=False)], 0
        )
        part.take(divide([offer := part.offer(alone=False)])[0])
        part.write(file := io.BytesIO())
        part.copy(buffer := Buffer())
        assert buffer.content.numpy().tobytes().startswith(file.getvalue())
        assert buffer.is_pinned == part.is_on_gpu
        buffer.release()
        return offer, file.getvalue()

    assert saved(itertools.cycle([device, device, device, "cpu"])) == saved(itertools.repeat("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_logged_numbers_arrive_in_order_from_any_stream(only_on_gpu, dtype):
    numbers = (50 * torch.randn(5000, 1, dtype=torch.float64)).to("cuda", dtype)
    torch.cuda.synchronize()
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            values = [as_value("x", each) for each in (*numbers, *numbers[:, 0])]
        assert [*map(resolve, values)] == 2 * numbers[:, 0].tolist()
