"""FSDP2 on three nodes, each of which loses power in turn. No checkpoint is due, so only snapshots help."""

import secrets
import time
from itertools import pairwise

from mnist_api.names import METRICS_PORT, PROGRESS_ROUTE
from mnist_api.worker import Heartbeat
from mnist_store import newest_checkpoint
from tests.cluster.kube import Namespace
from tests.cluster.node import outage, page_of
from tests.cluster.recipes import APART, SHARED
from tests.cluster.user import User
from tests.soak.campaign import CODE

_STEPS, _PACE, _WIDTH = 1200, 0.2, 500
_SNAPSHOTS = 3  # that are seen before each loss


def _submit(user, name, pace):
    variables = {"PACE": pace, "WIDTH": _WIDTH, "SHARDED": "yes", "HURRY": "hurry"}
    fields = {"workers": 3, "storage": SHARED, "podTemplate": APART, "checkpoint": {"everySeconds": 3600}}
    fields["env"] = [{"name": name, "value": str(value)} for name, value in variables.items()]
    return user.submit(name, "--code", CODE, "--", "python", "soaked.py", str(_STEPS), **fields)


def _watch_snapshots(pod):
    """The most steps between two."""
    seen, deadline = {}, time.monotonic() + 300
    while len(seen) < _SNAPSHOTS + 1:
        assert time.monotonic() < deadline, f"too few snapshots: {seen}"
        if account := _heartbeat(pod).account:
            seen.setdefault(account.lost_seconds.get("Saving", 0), account.step)
        time.sleep(0.05)
    return max(later - earlier for earlier, later in pairwise(seen.values()))


def _heartbeat(pod):
    return Heartbeat.model_validate_json(page_of(pod, METRICS_PORT, PROGRESS_ROUTE))


def soak(folder):
    namespace = Namespace(f"soak-{secrets.token_hex(3)}")
    user = User(namespace, folder)
    run, step = _submit(user, "shards", _PACE), 0
    for worker in range(3):
        run.passes_step(step + 1, attempt=worker)
        pods = run.pods(worker)
        interval = _watch_snapshots(pods[0])
        time.sleep(0.7 * interval * _PACE)
        step = _heartbeat(pods[0]).progress.step
        with outage("stop", pods[worker]["spec"]["nodeName"]):
            run.reaches(attempt=worker + 1)
            lost = step - newest_checkpoint(run.folder).step
        print(
            f"worker {worker} lost at step {step}: {lost} steps lost, {interval} between snapshots",
            flush=True,
        )
        assert lost <= 2 * interval
    (run.path / "work/hurry").touch()
    weights = (user.work_of(run) / "weights").read_text()
    assert weights == (user.work_of(_submit(user, "undisturbed", 0)) / "weights").read_text()
    assert run.status["resume"]["verdict"] != "Differs"
    namespace.close()
    return "it ended with the undisturbed weights"
