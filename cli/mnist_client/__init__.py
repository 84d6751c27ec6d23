"""Runs MnistTrainings from Python, on a cluster or on this machine. It needs no torch. See docs/client.md."""

from mnist_api.errors import MnistError
from mnist_api.result import Result
from mnist_api.status import Status
from mnist_api.why import Why
from mnist_client.check.request import Check
from mnist_client.client import Client
from mnist_client.delete.deletion import Deletion, Item
from mnist_client.run import Run, RunFailedError
from mnist_client.sweep import Sweep
from mnist_client.waiting import WaitTimeoutError

__all__ = [
    "Check",
    "Client",
    "Deletion",
    "Item",
    "MnistError",
    "Result",
    "Run",
    "RunFailedError",
    "Status",
    "Sweep",
    "WaitTimeoutError",
    "Why",
]
