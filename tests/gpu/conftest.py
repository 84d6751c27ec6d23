import os

import pytest
import torch

from tests.local.conftest import parents, real_mnist, trainers  # noqa: F401 (fixtures)

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(autouse=True)
def gpu():
    """The gpusPerWorker of every test. With MNIST_TEST_REHEARSAL=1 it is 0, to try the tests themselves."""
    if os.environ.get("MNIST_TEST_REHEARSAL") == "1":
        return 0
    if not torch.cuda.is_available():  # `make test-gpu` has failed by now
        pytest.skip("there is no GPU")
    return 1


@pytest.fixture
def device(gpu):
    return "cuda" if gpu else "cpu"


@pytest.fixture
def only_on_gpu(gpu):
    if not gpu:
        pytest.skip("a CPU cannot rehearse it")
