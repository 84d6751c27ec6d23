"""mnist-train on a laptop: what it learns, what it leaves, and how it refuses bad input."""

import contextlib
import fcntl
import gzip
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import termios

import pytest
import torch

from mnist_api.manifest import read_manifest
from mnist_store import open_folder, read_history, read_log
from mnist_trainer.results.explanation import explain_folder
from tests.local import plain
from tests.local.processes import CODE, TRAIN, files_in, toy

pytestmark = pytest.mark.patient


@pytest.mark.parametrize(
    "shape",
    [
        "--workers 1",
        "--workers 3",
        "--processes-per-worker 2 --engine deepspeed --zero-stage 1",
    ],
)
def test_lenet_ends_with_the_weights_of_a_plain_loop(trainers, real_mnist, shape):
    flags = f"--model lenet --precision fp32 --max-steps 20 --global-batch-size 65 --output out {shape}"
    result = trainers.start([*TRAIN, *flags.split()]).completes()
    weights, losses = plain.train_lenet(
        real_mnist.train_images, real_mnist.train_labels, batch_size=65, steps=20
    )
    out = trainers.folder / "out"
    assert plain.differences(torch.load(out / "model.pt", weights_only=True), weights).max() <= 1e-4
    history = read_history(open_folder(str(out)))
    assert [row.loss for row in history] == pytest.approx(losses, abs=1e-4)
    assert [row.samples_seen for row in history] == list(range(65, 1301, 65))
    assert (history[-1].accuracy, result.samples_seen) == (result.accuracy, 1300)
    assert result.train_loss == pytest.approx(sum(losses) / 20, abs=1e-4)


@pytest.mark.parametrize(("model", "workers"), [("lenet", 1), ("convnet", 3), ("cnn", 1)])
@pytest.mark.preloaded
def test_saved_model_scores_in_a_plain_class_what_the_result_says(trainers, real_mnist, model, workers):
    recipe = {"model": model, "maxSteps": 25, "precision": "auto", "optimizer": {"learningRate": 0.05}}
    trainers.local({"recipe": recipe, "workers": workers}, "--output", "out").completes()
    result = json.loads((trainers.folder / "out/result.json").read_text())
    network = getattr(plain, model)().eval()
    network.load_state_dict(torch.load(trainers.folder / "out/model.pt", weights_only=True), strict=True)
    with torch.no_grad():
        logits = torch.cat([network(part) for part in plain.inputs(real_mnist.test_images, model).split(200)])
    labels = torch.tensor(real_mnist.test_labels).long()
    assert result["accuracy"] == (logits.argmax(1) == labels).sum().item() / 10_000
    assert result["accuracy"] > 0.3
    assert result["testLoss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-5
    )


@pytest.mark.preloaded
def test_finished_run_is_kept_replaced_or_trained_on_as_told(trainers):
    spec = toy(model_args={"width": 24}, nodeSelector={"pool": "a"}, storage={"none": {}})
    first = trainers.local(spec)
    result = first.completes()
    [folder] = (trainers.folder / "runs").iterdir()
    assert f"runs/{folder.name}" in first.log
    assert "ignoring what only a cluster uses: nodeSelector, storage\n" in first.log
    assert "accuracy" in read_log(open_folder(str(folder)), 0)
    assert torch.load(folder / "model.pt")["1.weight"].shape == (24, 784)
    assert read_manifest(folder / "manifest.yaml").spec.recipe.optimizer.name == "adamw"

    files = files_in(folder)
    assert "--overwrite" in trainers.local(spec, "--output", folder).ends("InvalidConfig", 2).message
    assert files_in(folder) == files

    broken = trainers.local(spec, "--output", folder, "--overwrite", "--model", "typo:net")
    assert "typo" in broken.ends("InvalidConfig", 2).message
    assert files_in(folder) == files

    source = shutil.copytree(folder, trainers.folder / "source")
    onward = ("--init-from", source, "--max-steps", 1, "--lr", 1e-9, "--min-accuracy", 0.999)
    report = trainers.local(spec, "--output", folder, "--overwrite", *onward).ends("AccuracyTooLow", 1)
    assert report.result.accuracy == pytest.approx(result.accuracy, abs=0.02)
    assert result.accuracy > 0.7
    assert json.loads((folder / "result.json").read_text())["steps"] == 1
    why = explain_folder(open_folder(str(folder)))
    assert (why.phase, why.reason) == ("Failed", "AccuracyTooLow")


def test_terminal_shows_a_bar_and_a_model_beside_the_manifest_is_found(trainers):
    (trainers.folder / "beside.py").write_text((CODE / "toys.py").read_text())
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    trainer = trainers.local(toy(10**6), "--model", "beside:Toy", terminal=theirs, PYTHONSAFEPATH=1)
    os.close(theirs)
    screen = b""
    while not re.search(rb"\repoch 1/\d+ +\d+%\|[^\r\n]*\| \d+/1000000, [^\r\n]*loss \d\.\d+", screen):
        screen += os.read(ours, 4096)
    trainer.process.terminate()
    with contextlib.suppress(OSError):  # Linux ends a terminal with EIO
        while more := os.read(ours, 4096):
            screen += more
    os.close(ours)
    trainer.ends("Interrupted", 143)
    assert re.search(rb"\r +\rthe run was asked to stop and saved step \d+\r\n", screen)


def refusal(trainer, reason, code):
    message = trainer.ends(reason, code).message
    assert [line for line in trainer.log.splitlines() if line.startswith("error: ")] == [f"error: {message}"]
    assert "Traceback" not in trainer.log
    return message


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"recipe": {"epoch": 1}}, "spec.recipe.epoch: unknown field; did you mean spec.recipe.epochs?"),
        ({"workers": 0}, "spec.workers is 0"),
        ({"recipe": {"model": "vgg"}}, "unknown model"),
        ({"recipe": {"globalBatchSize": 2}, "workers": 3}, "smaller than the number of processes"),
        ({"zeroStage": 2}, "zeroStage needs DeepSpeed"),
        ({"recipe": {"globalBatchSize": 8, "deepspeedConfig": {"train_batch_size": 16}}}, "says 16"),
    ],
)
def test_bad_manifest_gets_one_line(trainers, spec, words):
    trainer = trainers.local(spec)
    assert words in refusal(trainer, "InvalidConfig", 2)
    assert trainer.log.count("\n") == 1


def test_bad_flag_gets_one_line(tmp_path):
    done = subprocess.run([*TRAIN, "--epochs", "two"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "--epochs" in done.stderr


@pytest.mark.parametrize(("damage", "words"), [("cut", "truncated"), ("flip", "checksum")])
def test_bad_data_gets_one_line(trainers, real_mnist, damage, words):
    content = bytearray(struct.pack(">2I", 2049, 10_000) + real_mnist.test_labels.tobytes())
    content[-1] ^= damage == "flip"
    packed = gzip.compress(content)
    (trainers.folder / "t10k-labels-idx1-ubyte.gz").write_bytes(packed[:-100] if damage == "cut" else packed)
    message = refusal(trainers.local({"workers": 2}, "--data", trainers.folder), "InvalidData", 2)
    assert "t10k-labels-idx1-ubyte.gz" in message
    assert words in message
    assert not (trainers.folder / "runs").exists()


def test_missing_gpu_is_an_error_and_never_a_cpu_run(trainers):
    trainer = trainers.local({"gpusPerWorker": 1}, CUDA_VISIBLE_DEVICES="")
    assert "needs 1 GPU and finds 0" in refusal(trainer, "GpuUnavailable", 1)
