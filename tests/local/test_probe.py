"""The probe of `kubectl mnist check`, with processes that pass for three nodes, which no test cluster has."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from mnist_api.check import NODE_VARIABLE, PROBE_MODULE, Message
from mnist_api.manifest import parse_spec
from mnist_api.names import ASSIGNMENT_VARIABLE
from mnist_api.worker import Assignment, Report
from mnist_client import Check
from mnist_client.check.assessment import assess
from mnist_trainer.probe.hardware import transports_in
from tests.programs import free_ports


def test_every_link_is_timed_and_a_device_that_miscounts_is_named_although_the_weights_agree(tmp_path):
    recipe = {"model": "faults:Faulty", "modelArgs": {"pace": 0, "miscounting": 3}}
    spec = parse_spec({"recipe": recipe, "workers": 3, "processesPerWorker": 2})
    orders = Assignment(namespace="n", name="c", uid="u", attempt=0, spec=spec, folder="f", grace_seconds=5)
    shared = os.environ | {
        ASSIGNMENT_VARIABLE: orders.model_dump_json(by_alias=True),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(*free_ports("127.0.0.1", 1)),
        "MNIST_CODE_DIR": str(Path(__file__).parents[1] / "cluster/code"),
    }
    command = [sys.executable, "-m", PROBE_MODULE, "--seconds=0.1", "--batch-size=64", "--metrics-port=0"]
    with ExitStack() as running:
        workers = []
        for index, node in enumerate("abc"):
            environment = shared | {"NODE_RANK": str(index), NODE_VARIABLE: node}
            worker = subprocess.Popen(
                [*command, f"--report={tmp_path / node}"], env=environment, stdout=subprocess.PIPE, text=True
            )
            workers.append(running.enter_context(worker))
            running.callback(worker.terminate)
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
