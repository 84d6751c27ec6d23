"""Which failures count against a node, and what the run does about it."""

import pytest

from mnist_operator.manifests.scheduling import avoiding
from mnist_supervisor.health.explanations import explain_described
from tests.unit.operator.builders import RUNNING, decide, exited, training
from tests.unit.trainer.configs import pod_config

SEGFAULT = "Killed", "worker 1 (rank 1) was killed by SIGSEGV"
BUG = "Exception", "worker 1 (rank 1) raised ValueError: at 12:30 at train.py:7: see the traceback"


def after(*failures, **spec):
    status = RUNNING
    for attempt, (node, (reason, message)) in enumerate(failures):
        run = training({"recovery": {"maxRestarts": 99}} | spec, status)
        culprit = exited(1, reason, message, attempt=attempt, node=node, step=5)
        decided = decide(run, exited(0, "PeerLost", attempt=attempt), culprit).status
        status = decided.to_json()
    return decided


@pytest.mark.parametrize(
    ("failures", "avoided"),
    [
        pytest.param([("a", SEGFAULT)], [], id="once"),
        pytest.param([("a", SEGFAULT)] * 2, ["a"], id="twice"),
        pytest.param([("a", SEGFAULT), ("a", BUG)], ["a"], id="two faults"),
        pytest.param([("a", BUG), ("a", BUG), ("b", BUG)], [], id="it follows the run"),
        pytest.param([("a", SEGFAULT), ("a", SEGFAULT), ("b", BUG)], ["a"], id="another comes elsewhere"),
        pytest.param([("b", SEGFAULT)] + [("a", SEGFAULT)] * 4, [], id="it came elsewhere before"),
        pytest.param([("a", ("GpuOutOfMemory", "worker 1"))] * 2, [], id="a model that is too large"),
        pytest.param([("a", ("Stalled", "all workers wait"))] * 2, [], id="nobody's in particular"),
        pytest.param([("a", ("StorageFailed", "worker 1"))] * 2, [], id="the storage"),
        pytest.param([("a", ("Interrupted", "worker 1"))] * 2, [], id="a stop"),
    ],
)
def test_node_is_avoided_for_two_failures_that_no_other_node_had(failures, avoided):
    assert after(*failures).avoided_nodes == avoided


@pytest.mark.parametrize("text", ["CUDA error: ECC", "No CUDA GPUs are available", "No space left on device"])
def test_script_that_fails_twice_for_its_hardware_is_tried_on_another_node(text):
    script, broken = {"command": ["python"]}, ("Exception", BUG[1].replace("at 12:30", text))
    assert after(("a", BUG), ("a", BUG), script=script).phase == "Failed"
    assert after(("a", broken), ("a", broken), script=script).phase == "Restarting"
    assert after(("a", broken), ("a", broken), ("b", broken), script=script).phase == "Failed"


def test_assertion_in_a_kernel_is_the_scripts_own_fault():
    text = "CUDA error: device-side assert triggered\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    error = {"reason": "Exception", "type": "AcceleratorError", "text": text, "origin": "train.py:7"}
    message = explain_described(error, "worker 1 (rank 1)", pod_config()).message
    assert "assert triggered at train.py:7: look for an index or a label that is out of range" in message
    assert after(*[("a", ("Exception", message))] * 2, script={"command": ["python"]}).phase == "Failed"


def test_avoidance_keeps_the_users_own_preferences():
    key, own = "preferredDuringSchedulingIgnoredDuringExecution", {"weight": 1, "preference": {}}
    template = avoiding({"spec": {"affinity": {"nodeAffinity": {key: [own]}}}}, ["a", "b"])
    theirs, ours = template["spec"]["affinity"]["nodeAffinity"][key]
    assert theirs == own
    assert [each["values"] for each in ours["preference"]["matchFields"]] == [["a"], ["b"]]
