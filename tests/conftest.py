"""What holds for every test: no traffic to mirrors or metadata services, and repeatable outcomes."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from mnist_api.masking import followed

os.environ["MNIST_MIRRORS"] = ""
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_WAIT_POLICY"] = "passive"  # on busy cores, a thread that spins starves the one that it awaits

# A script's background job ignores SIGINT, and so would every program that a test sends Ctrl-C to.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_configure(config):
    for marker in (
        "all_cores: is `alone`, and fills every core or compares speeds",
        "long: takes too long for `make test`, so `make soak` runs it",
        "patient: sets no short time limit, so it may run on the cores that the cluster's tests leave",
        "preloaded: its trainers are forks of a process that has done the imports",
        "real_start: its trainers are new processes, although its module is `preloaded`",
    ):
        config.addinivalue_line("markers", marker)


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests():
    followed.spellings = ()
