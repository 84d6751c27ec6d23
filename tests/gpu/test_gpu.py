"""The CUDA path on one GPU, the most telling tests first. Run it with `make test-gpu`."""

import functools
import json
import signal
import subprocess
import sys

import pytest
import torch

from mnist_api.check import PROBE_MODULE, Message
from mnist_api.recipe import Augmentation
from mnist_trainer.data import batches
from mnist_trainer.data.order import SampleOrder
from tests.gpu.workers import EXAMPLE, pair
from tests.local import plain, processes
from tests.local.processes import TRAIN, script, toy
from tests.own_data import data_set

ENGINES = {"ddp": {}} | {f"zero{n}": {"engine": "deepspeed", "zeroStage": n} for n in (3, 2)}
WARPS = {"rotationDegrees": 10, "shiftPixels": 2, "elasticPixels": 1}


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_default_recipe_reaches_99_percent(trainers, gpu, precision, request):
    if precision == "fp16":
        request.getfixturevalue("only_on_gpu")
    result = trainers.local({"recipe": {"precision": precision}, "gpusPerWorker": gpu}).completes()
    assert (result.device, result.accuracy >= 0.99) == ("cuda" if gpu else "cpu", True)
    assert ("replaying the steps" in trainers.started[0].log) == bool(gpu)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_do_the_arithmetic_of_a_plain_loop(trainers, gpu, real_mnist, engine):
    spec = {"recipe": {"model": "lenet", "maxSteps": 20, "globalBatchSize": 65}} | ENGINES[engine]
    # TF32 rounds far more than the plain loop on the CPU does.
    assert pair(trainers, spec, gpu, NVIDIA_TF32_OVERRIDE=0)[0].completes().world_size == 2
    weights, _ = plain.train_lenet(real_mnist.train_images, real_mnist.train_labels, batch_size=65, steps=20)
    assert plain.differences(torch.load(trainers.pod_folder / "model.pt"), weights).max() <= 1e-4


def test_restart_in_place_ends_with_identical_weights(trainers, gpu):
    spec = toy(200, checkpoint={"everySteps": 5})
    undisturbed = pair(trainers, spec, gpu, root="other")[0].completes()
    first, second = pair(trainers, spec, gpu, restarts=1, PACE=0.1)
    first.reaches(lambda beat: beat.checkpoint and beat.checkpoint.step, "a checkpoint")
    second.ranks()[0].send_signal(signal.SIGKILL)
    first.steps_in_round(1)
    (trainers.folder / "hurry").touch()
    resumed = first.completes()
    assert (resumed.resumed_from_step > 0, resumed.weights_sha256) == (True, undisturbed.weights_sha256)


@pytest.mark.parametrize("fault", ["FAULT", "EVALUATION_FAULT"])
def test_rank_that_hangs_is_blamed_and_not_the_one_that_waits(trainers, gpu, fault):
    first, _ = pair(
        trainers, toy(30, recovery={"stallTimeoutSeconds": 10}), gpu, ONLY_RANK=1, **{fault: "hang"}
    )
    assert "worker 1 (rank 1)" in first.ends("Stalled", 1).message


def test_rank_that_nccl_aborts_for_waiting_is_not_blamed(trainers, gpu):
    spec = script("late.py", "cuda" if gpu else "cpu", "timeout", recovery={"stallTimeoutSeconds": 300})
    report = pair(trainers, spec, gpu)[0].ends("Stalled", 1)
    assert "(rank 0) gave up waiting for worker 1 (rank 1) in all_reduce" in report.message
    assert report.culprit == 1


def test_script_has_no_timeout_of_torch_and_the_missing_rank_is_named_early(trainers, gpu):
    first, _ = pair(trainers, script("late.py", "cuda" if gpu else "cpu", "default"), gpu)
    message = first.ends("Stalled", 1).message
    assert (
        "(rank 1) has finished no step for 15 s after step 3, and its peers wait for it in all_reduce"
        in message
    )
    assert "the timeout is 20 days" in first.log


def test_script_trains_on_two_ranks(trainers, gpu):
    assert pair(trainers, script(EXAMPLE, "--epochs=3"), gpu)[0].completes().accuracy > 0.9


def test_check_measures_both_devices_and_their_link(trainers, gpu, monkeypatch):
    monkeypatch.setattr(
        processes, "TRAIN", (sys.executable, "-m", PROBE_MODULE, "--seconds=1", "--batch-size=64")
    )
    first, _ = pair(trainers, {}, gpu)
    first.completes()
    one, other = (message.reading for message in Message.all_in(first.log) if message.reading)
    assert (one.weights, one.gradients) == (other.weights, other.gradients)
    assert [link.transport for link in one.links] == ["NET/Socket" if gpu else "gloo/TCP"]


@pytest.mark.parametrize(("model", "ranks"), [("fast", 1), ("cnn", 2)])
def test_captured_steps_give_the_weights_of_eager_ones(trainers, gpu, only_on_gpu, model, ranks):
    spec = {"recipe": {"model": model, "maxSteps": 60, "augmentation": WARPS}, "gpusPerWorker": gpu}

    def train(graph):
        options = {"root": f"graph-{graph}", "MNIST_CUDA_GRAPH": graph}
        trainer, *_ = pair(trainers, spec, gpu, **options) if ranks == 2 else trainers.pods(spec, **options)
        return (
            trainer.completes().weights_sha256,
            "replaying" in trainer.log,
            "without a CUDA graph" in trainer.log,
        )

    assert train(1) == (train(0)[0], True, False)


def test_large_model_trains_under_distributed_data_parallel(trainers, gpu):
    recipe = {"model": "torchvision.models:resnet18", "maxSteps": 3, "globalBatchSize": 16}
    assert pair(trainers, {"recipe": recipe}, gpu)[0].completes().steps == 3


def test_batches_from_the_host_equal_those_from_the_device(real_mnist, monkeypatch, only_on_gpu):
    data = data_set(*[real_mnist.train_images[:64], real_mnist.train_labels[:64]] * 2)
    order = SampleOrder(images=64, batch_size=16, epochs=2, max_steps=None, seed=0)
    shape = {"device": torch.device("cuda", 0), "rank": 0, "world_size": 1, "accumulation": 1}
    resident = batches.Batches(data, order, augmentation=Augmentation(**WARPS), **shape)
    monkeypatch.setattr(batches, "fits", lambda *_: False)
    streamed = batches.Batches(data, order, augmentation=Augmentation(**WARPS), **shape)
    for step in range(order.total_steps):
        for ours, theirs in zip(streamed.train(step), resident.train(step), strict=True):
            torch.testing.assert_close(ours[:3], theirs[:3], rtol=0, atol=0)


def test_compiled_model_learns(trainers, gpu):
    spec = toy(200, gpusPerWorker=gpu)
    spec["recipe"]["compile"] = True
    assert trainers.local(spec).completes().accuracy > 0.8


@pytest.mark.parametrize(
    ("recipe", "engine"),
    [
        ({"model": "fast", "augmentation": WARPS}, "ddp"),
        ({"model": "cnn", "precision": "fp16"}, "zero2"),
        ({"model": "torchvision.models:resnet18"}, "ddp"),
        ({"model": "cnn"}, "zero3"),
    ],
    ids=["graph", "fp16 zero2", "resnet", "zero3"],
)
def test_stopped_recipe_ends_with_identical_weights(trainers, gpu, only_on_gpu, recipe, engine):
    steps = 40 if engine == "zero3" else 150
    spec = {"recipe": recipe | {"maxSteps": steps, "globalBatchSize": 32}} | ENGINES[engine]
    start = functools.partial(pair, trainers, spec, gpu, MNIST_CUDA_GRAPH=int(recipe["model"] == "fast"))
    calm, stopped = start(root="calm"), start()
    stopped[0].passes_step(2)
    for each in stopped:
        each.process.terminate()
    for each in stopped:
        each.ends("Interrupted", 143)
    resumed = start(attempt=1)[0].completes()
    assert (resumed.resumed_from_step > 0, resumed.weights_sha256) == (
        True,
        calm[0].completes().weights_sha256,
    )


def test_run_is_evaluated_and_exported_with_a_gpu_and_without(trainers, gpu):
    result = trainers.local({"recipe": {"maxSteps": 100}, "gpusPerWorker": gpu}, "--output=out").completes()
    for hidden in ([], ["CUDA_VISIBLE_DEVICES="]):
        command = ["env", *hidden, *TRAIN, "evaluate", "out", "--json"]
        scores = json.loads(subprocess.check_output(command, cwd=trainers.folder))
        assert scores["accuracy"] == pytest.approx(result.accuracy, abs=0.001)
    subprocess.run([*TRAIN, "export", "out", "--to=model.onnx"], cwd=trainers.folder, check=True)
    assert (trainers.folder / "model.onnx").stat().st_size
