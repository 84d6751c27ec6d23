"""The probe of `kubectl mnist check`, with processes that pass for three nodes, which no test cluster has."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from mnist_api.check import NODE_VARIABLE, PROBE_MODULE, Message
from mnist_api.manifest import parse_spec
from mnist_api.names import ASSIGNMENT_VARIABLE
from mnist_api.worker import Assignment, Report
from mnist_client import Check
from mnist_client.check.assessment import assess
from mnist_trainer.probe.hardware import transports_in
from tests.programs import free_ports


@pytest.fixture
def start(tmp_path):
    """Starts the worker of node a, b or c."""
    (port,) = free_ports("127.0.0.1", 1)

    def start(node, *, workers, processes=1, seconds=0.1, **faults):
        recipe = {"model": "faults:Faulty", "modelArgs": faults, "code": {"configMapName": "faults"}}
        spec = parse_spec({"recipe": recipe, "workers": workers, "processesPerWorker": processes})
        orders = Assignment(
            namespace="n", name="c", uid="u", attempt=0, spec=spec, folder="f", grace_seconds=5
        )
        environment = os.environ | {
            ASSIGNMENT_VARIABLE: orders.model_dump_json(by_alias=True),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "MNIST_CODE_DIR": str(Path(__file__).parents[1] / "cluster/code"),
            "NODE_RANK": str("abc".index(node)),
            NODE_VARIABLE: node,
        }
        flags = [f"--seconds={seconds}", "--batch-size=64", "--metrics-port=0", f"--report={tmp_path / node}"]
        worker = subprocess.Popen(
            [sys.executable, "-m", PROBE_MODULE, *flags], env=environment, stdout=subprocess.PIPE, text=True
        )
        running.enter_context(worker)
        running.callback(worker.terminate)
        return worker

    with ExitStack() as running:
        yield start


def await_missing(worker, missing):
    assert any(Message(missing_workers=missing) in Message.all_in(line) for line in worker.stdout)


def reports(tmp_path, *workers):
    for worker in workers:
        worker.communicate(timeout=240)
    return [Report.model_validate_json((tmp_path / node).read_text()) for node in "abc"[: len(workers)]]


def test_every_link_is_timed_and_a_device_that_miscounts_is_named_although_the_weights_agree(tmp_path, start):
    workers = [start(node, workers=3, processes=2, pace=0, miscounting=3) for node in "abc"]
    logs = [worker.communicate(timeout=240)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0, 0], logs
    assert Report.model_validate_json((tmp_path / "a").read_text()).result.accuracy > 0.3

    readings = [message.reading for message in Message.all_in(logs[0]) if message.reading]
    links = {"".join(link.nodes): link.ranks for reading in readings for link in reading.links}
    assert links == {"a": 2, "b": 2, "c": 2, "ab": 4, "bc": 4, "ac": 4, "abc": 6}
    assert len({reading.weights for reading in readings}) == 1
    findings = assess([readings], [], Check(max_slowdown=1.3)).findings
    wrong = [(each.kind, each.node) for each in findings if each.kind not in ("Straggler", "SlowLink")]
    assert wrong == [("WrongArithmetic", "b")]  # six ranks on a few cores are not equally fast


def test_late_worker_is_named_until_it_comes_and_a_stop_ends_all(tmp_path, start):
    first = start("a", workers=2, seconds=600)
    await_missing(first, [1])
    second = start("b", workers=2, seconds=600)
    await_missing(first, [])
    second.terminate()
    assert [each.reason for each in reports(tmp_path, first, second)] == ["Interrupted", "Interrupted"]


def test_worker_whose_rank_hangs_before_the_meeting_is_named(start):
    first, *_ = [start(node, workers=2, hanging=1) for node in "ab"]
    assert any("worker 1 has joined" in line for line in first.stdout)
    await_missing(first, [1])


def test_crash_is_reported_by_its_own_worker_alone(tmp_path, start):
    workers = [start(node, workers=2, seconds=600) for node in "ab"]
    await_missing(workers[0], [])
    (rank,) = (
        each for each in psutil.Process(workers[1].pid).children(True) if each.name() == "mnist-rank-1"
    )
    rank.kill()
    assert [each.reason for each in reports(tmp_path, *workers)] == ["PeerLost", "Killed"]


def test_transports_are_read_from_nccls_log():
    log = """
    a:7:9 [0] NCCL INFO Using network IB
    a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
    a:7:9 [0] NCCL INFO Channel 01 : 0[0] -> 1[1] via SHM/direct/direct
    a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA
    a:7:9 [0] NCCL INFO Channel 01/0 : 9[1] -> 0[0] [receive] via NET/Socket/0
    a:7:9 [0] NCCL INFO Channel 02/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/0
    """
    assert transports_in(log) == {"P2P", "SHM", "NET/IB/GDRDMA", "NET/Socket", "NET/AWS Libfabric"}
