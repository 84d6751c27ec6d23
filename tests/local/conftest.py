import contextlib
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from mnist_store import open_folder
from mnist_trainer.data.mnist import load_mnist
from tests.local import disturbed
from tests.local.preloaded import Parents
from tests.local.processes import Trainers, toy
from tests.s3_server import S3Server
from tests.soak.forked import preload

os.environ.setdefault("MNIST_WARM_RESTARTS", "0")  # most scripts here end before a spare could pay off


@pytest.fixture(scope="session")
def real_mnist():
    directory = os.environ.get("MNIST_DATA_DIR")
    data = load_mnist(Path(directory) if directory else None)
    return SimpleNamespace(  # as in its four files
        train_images=data.train.images[:, 0],
        train_labels=data.train.labels.astype("uint8"),
        test_images=data.test.images[:, 0],
        test_labels=data.test.labels.astype("uint8"),
    )


@pytest.fixture(scope="module")
def preloaded():
    """Calls a function in a process that has done the imports, so that it can fork runs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=preload) as pool:
        yield lambda *arguments, **options: pool.submit(*arguments, **options).result()


@pytest.fixture
def run_function(preloaded):
    return functools.partial(preloaded, disturbed.run)


@pytest.fixture(scope="session")
def parents():
    with contextlib.closing(Parents()) as started:
        yield started


@pytest.fixture
def trainers(request, tmp_path, real_mnist, parents):
    marks = {mark.name for mark in request.node.iter_markers()}
    started = Trainers(tmp_path, parents if "preloaded" in marks and "real_start" not in marks else None)
    yield started
    started.kill_all()


@pytest.fixture(scope="session")
def undisturbed_toy(tmp_path_factory, real_mnist):
    """The result of `toy()` on two processes."""
    started = Trainers(tmp_path_factory.mktemp("undisturbed"))
    try:
        return started.local(toy(workers=2)).completes()
    finally:
        started.kill_all()


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    server = S3Server("127.0.0.1", tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture(params=["volume", "s3"])
def storage(request, trainers, monkeypatch):
    """The root, and the run's folder."""
    if request.param == "volume":
        return "storage", open_folder(str(trainers.pod_folder))
    server = request.getfixturevalue("s3_server")
    server.start()
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    root = f"s3://{server.bucket}/{trainers.folder.name}"
    return root, open_folder(f"{root}/team/run-1234")
