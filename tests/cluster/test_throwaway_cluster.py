"""The cluster that the other tests stand on."""

import os
import signal
import subprocess

import pytest

from tests.cluster.kube import get, needs_native, until
from tests.cluster.node import NODES, operator_is_back, switch


@pytest.mark.alone
def test_kubelet_that_ends_is_started_again():
    """One does end, if it starts just before its containerd is ready."""
    needs_native()
    node = NODES[-1]
    addresses = {each["type"]: each["address"] for each in get("node", node)["status"]["addresses"]}

    def kubelet():
        command = ["pgrep", "--oldest", "--full", f"^kubelet .* --node-ip {addresses['InternalIP']} "]
        return subprocess.run(command, capture_output=True, text=True).stdout

    first = kubelet()
    os.kill(int(first), signal.SIGKILL)
    until(lambda: kubelet() not in ("", first), "new kubelet", seconds=30)
    switch("start", node)  # which fails unless the kubelet answers and the node is ready
    operator_is_back()
