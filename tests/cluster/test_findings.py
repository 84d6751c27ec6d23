"""A run leaves a slow node, by the real scheduler. The workers only say that one of them is slow."""

import json
from datetime import UTC, datetime, timedelta

from mnist_api.merge import merge
from mnist_api.names import METRICS_PORT, SPARE_LABEL
from tests.cluster.kube import until
from tests.cluster.recipes import APART, SHARED, of_trainer

# It gives its argument as the answer to every request.
WORKER = f"""
import http.server, os, signal, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(sys.argv[1].encode())

signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
http.server.ThreadingHTTPServer(("", {METRICS_PORT}), Handler).serve_forever()
"""


def test_run_leaves_a_node_that_stays_slow_and_stays_when_the_rank_is_slow_elsewhere_too(namespace):
    long_ago = (datetime.now(UTC) - timedelta(hours=1)).isoformat(timespec="seconds")
    heartbeat = {
        "stage": "Training",
        "progress": {"step": 50, "totalSteps": 9999, "etaSeconds": 36000},
        "checkpoint": {"step": 40},
        "findings": [{"kind": "Straggler", "rank": 1, "share": 0.3, "message": "slow", "since": long_ago}],
    }
    template = merge(APART, of_trainer(command=["python", "-c", WORKER, json.dumps(heartbeat)]))
    run = namespace.run("slow", {"workers": 2, "storage": SHARED, "podTemplate": template})

    def slow_for_an_hour(attempt):
        """Returns the node of rank 1. No finding counts as older than its attempt, so that is made older."""
        run.wait(
            lambda status: (
                (status["phase"], status["attempt"]) == ("Running", attempt)
                and "activeSince" in status
                and status["findings"]
            )
        )
        node = run.pods(attempt)[1]["spec"]["nodeName"]
        assert f"Straggler on {node}" in namespace.kubectl("get", "mnist").stdout
        patch = json.dumps({"status": {"activeSince": long_ago}})
        namespace.kubectl("patch", "mnist", run.name, "--subresource=status", "--type=merge", "-p", patch)
        return node

    slow = slow_for_an_hour(0)
    status = run.wait(lambda status: status["attempt"] == 1)
    assert (status["avoidedNodes"], status["restartsByCause"], status["restarts"]) == (
        [slow],
        {"Moved": 1},
        0,
    )

    slow_for_an_hour(1)
    assert slow not in [pod["spec"]["nodeName"] for pod in run.pods(1)]
    status = run.wait(lambda status: not status["avoidedNodes"])
    assert (status["phase"], status["attempt"]) == ("Running", 1)
    until(lambda: not namespace.get("jobs", "-l", SPARE_LABEL)["items"], "removal of the spares")
    [avoided] = [each["message"] for each in run.events() if each["reason"] == "NodeAvoided"]
    assert avoided.startswith(f"node {slow} kept rank 1 slower")
