"""A slow node is named and looked into, and the run leaves it."""

import gzip
import json
from datetime import UTC, datetime, timedelta

from mnist_api.merge import merge
from mnist_api.names import METRICS_PORT, SPARE_LABEL
from tests.cluster.kube import until
from tests.cluster.node import throttle
from tests.cluster.recipes import APART, SHARED, of_trainer
from tests.cluster.user import User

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


def test_throttled_node_is_named_and_why_stacks_and_profile_work_under_the_policy(namespace, tmp_path):
    user = User(namespace, tmp_path)
    run = user.script("computes.py")
    run.passes_step(200)
    assert namespace.get("networkpolicies")["items"]
    node = (pod := run.pods()[1])["spec"]["nodeName"]
    throttle(pod, 0.1)
    until(lambda: f"Straggler on {node}" in namespace.kubectl("get", "mnist").stdout, "the finding", 30)

    why = json.loads(user.plugin("why", run.name, "-ojson").stdout)
    assert [(each["kind"], each["rank"], each["node"]) for each in why["findings"]] == [
        ("Straggler", 1, node)
    ]
    assert [each["rank"] for each in why["rankTimes"]] == [0, 1]
    assert f"rank 1 on {node} computes" in user.plugin("why", run.name).stdout
    throttle(pod, None)
    assert "computes.py" in user.plugin("stacks", run.name).stdout
    user.plugin("profile", run.name, "--steps", 3, "--rank", 0, "--rank", 1)
    traces = [json.loads(gzip.decompress(each.read_bytes())) for each in tmp_path.glob("*.gz")]
    steps = [[each.get("name") for each in trace["traceEvents"]].count("aten::linear") for trace in traces]
    assert steps == [3, 3]
    run.passes_step(run.status["progress"]["step"] + 10)
    assert (run.status["attempt"], run.status.get("restarts", 0)) == (0, 0)


def test_run_leaves_a_node_that_stays_slow_and_stays_when_the_rank_is_slow_elsewhere_too(namespace):
    """By the real scheduler. The workers only say that one of them is slow."""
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
