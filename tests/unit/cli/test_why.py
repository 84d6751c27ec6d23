"""why, on a cluster and for a local run."""

import json
from datetime import UTC, datetime

import pytest

from mnist_api.log_excerpt import telling_lines
from mnist_client import Client
from mnist_client.kube.connection import ClusterError
from tests.unit.cli.samples import pod, result, run

NOON = "2026-01-01T12:00:00Z"
FORBIDDEN = ClusterError("Error from server (Forbidden): no")
STRAGGLER = {
    "kind": "Straggler",
    "rank": 1,
    "node": "gpu-7",
    "share": 0.31,
    "message": "rank 1 on gpu-7 computes 1.4 times as long as the others",
    "remedy": "check node gpu-7",
}
TRAINING = {"phase": "Running", "reason": "Training", "message": "training on 2 workers"}
RAISED = "worker 1 (rank 1) raised ValueError: bad batch at train.py:7: see the traceback in its log"
FAILURE = {"reason": "Exception", "message": RAISED, "attempt": 2, "worker": 1, "step": 9, "time": NOON}
FAILED = {"phase": "Failed", "reason": "Exception", "message": RAISED, "lastFailure": FAILURE}


def times(rank, node=None, compute=4.0, peers=1.9, steps=200):
    seconds = {"data": 0.1, "compute": compute, "peers": peers, "evaluating": 0, "saving": 0, "other": 0}
    return {"rank": rank, "node": node, "steps": steps} | {
        f"{key}Seconds": each for key, each in seconds.items()
    }


def traceback(last, prefix=""):
    return [
        prefix + line for line in ("Traceback (most recent call last):", '  File "train.py", line 7', last)
    ]


def event(kind, name, reason, message, minute, uid="other"):
    about = {"kind": kind, "name": name, "uid": uid}
    time = f"2026-01-01T11:{minute:02d}:00Z"
    return {"involvedObject": about, "reason": reason, "message": message, "count": 2, "lastTimestamp": time}


def test_slow_run_shows_its_findings_and_each_ranks_time_from_the_status_alone(plugin, cluster):
    ranks = [times(0, "gpu-2"), times(1, "gpu-7", 5.6, 0.3)]
    progress = {"step": 200, "totalSteps": 400}
    status = TRAINING | {"findings": [STRAGGLER], "rankTimes": ranks, "progress": progress}
    cluster.answers["get mnist"] = run(spec={"workers": 2}, **status)
    assert plugin("why", "demo").out.splitlines() == [
        "demo Running at step 200 of 400: training on 2 workers",
        "",
        "Straggler (costs 31% of the time): rank 1 on gpu-7 computes 1.4 times as long as the others",
        "  Remedy: check node gpu-7",
        "",
        "Where the time goes, as a share and in ms a step:",
        "RANK  NODE   STEPS  MS/STEP  DATA       COMPUTE     PEERS",
        "0     gpu-2  200    30.0     2% (0.50)  67% (20.0)  32% (9.5)",
        "1     gpu-7  200    30.0     2% (0.50)  93% (28.0)  5% (1.5)",
    ]
    answer = json.loads(plugin("why", "demo", "--output", "json").out)
    assert (answer["findings"], answer["rankTimes"], answer["healthy"]) == ([STRAGGLER], ranks, False)
    cluster.answers["get mnist"] = run(spec={"workers": 2, "gpusPerWorker": 8}, **status)
    assert "for 2 of its 16 ranks" in str(Client().get("demo").why())


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        (TRAINING | {"rankTimes": [times(0)]}, "Nothing is wrong"),
        (TRAINING | {"rankTimes": [times(0, steps=2)]}, "Not measured yet: too little"),
        (TRAINING | {"rankTimes": [times(0, compute=0.1)]}, "Not measured yet: too little"),
        (TRAINING, "Not measured yet"),
        ({}, "Not measured yet"),
        (TRAINING | {"rankTimes": [times(0)], "checkpoint": {"error": "full"}}, "Its steps gave no findings"),
        ({"phase": "Failed", "reason": "DeadlineExceeded", "rankTimes": [times(0)]}, "Its steps gave no"),
        ({"phase": "Succeeded", "reason": "Completed", "result": result()}, "Not measured:"),
        (
            TRAINING | {"findings": [{"kind": "MemoryGrowth", "message": "grows"}]},
            "MemoryGrowth (a risk): grows",
        ),
    ],
)
def test_only_a_measured_run_that_goes_well_is_called_healthy(plugin, cluster, status, verdict):
    cluster.answers = {"get mnist": run(**status), "get": {"items": []}}
    assert plugin("why", "demo").out.splitlines()[2].startswith(verdict)
    assert json.loads(plugin("why", "demo", "-ojson").out)["healthy"] == (verdict == "Nothing is wrong")


@pytest.fixture
def failed(cluster):
    account = {"keptSeconds": 60, "lostSeconds": {"Exception": 40}, "step": 9, "until": NOON}
    status = FAILED | {
        "restartsByCause": {"Evicted": 1, "Exception": 2},
        "timeSpent": account,
        "goodput": 0.6,
    }
    status |= {"checkpoint": {"step": 5, "error": "disk full"}, "avoidedNodes": ["gpu-7"]}
    status |= {"jobName": "demo-ab12cd34-2", "storage": {"folder": "f"}}
    scheduling = event("Pod", "demo-ab12cd34-0-0-a", "FailedScheduling", "no room", 0) | {
        "lastTimestamp": None,
        "eventTime": "2026-01-01T10:00:00.000001Z",
        "series": {"count": 7, "lastObservedTime": "2026-01-01T11:30:00.000001Z"},
    }
    events = [
        *(event("Pod", f"demo-ab12cd34-2-{n}-x", "BackOff", f"pod demo-ab12cd34-2-{n}-x", n) for n in (0, 1)),
        event("Pod", "demo-99999999-0-0-x", "Failed", "of a namesake", 50),
        event("MnistTraining", "demo", "Exception", "token hunter2hunter2 \x1b]0;x\x07", 40, uid="u"),
        scheduling,
    ]
    log = ["step 1", *traceback("ValueError: bad batch"), "\x1b[31mkey hunter2hunter2"]
    cluster.answers = {
        "get mnist": run(spec={"env": [{"name": "API_TOKEN", "value": "hunter2hunter2"}]}, **status),
        "get pods": {"items": [pod(0, "a", "terminated", attempt=2), pod(1, "b", "terminated", attempt=2)]},
        "get events --output=json --field-selector=type=Warning": {"items": events},
        "logs pod-1": "\n".join(log),
    }


def test_failed_run_gathers_its_status_events_and_traceback(plugin, cluster, failed):
    assert plugin("why", "demo").out.splitlines()[4:] == [
        "Last failure: Exception at step 9, 2026-01-01 12:00:00 UTC",
        "Restarts: 2 after Exception, 1 after Evicted",
        "Time lost: 40 s to Exception (goodput 60%)",
        "Newest checkpoint: step 5; saving fails: disk full",
        "Avoided nodes: gpu-7",
        "",
        "Warning Events, the newest first:",
        "  2026-01-01 11:40:00 UTC Exception (MnistTraining/demo, 2 times): token ***masked*** ]0;x",
        "  2026-01-01 11:30:00 UTC FailedScheduling (Pod/demo-ab12cd34-0-0-a, 7 times): no room",
        "  2026-01-01 11:01:00 UTC BackOff (Pod/demo-ab12cd34-2-1-x, 4 times): pod demo-ab12cd34-2-1-x",
        "",
        "From the log of worker 1:",
        *traceback("ValueError: bad batch", "  "),
        "  key ***masked***",
    ]
    assert "hunter2" not in plugin("why", "demo", "-ojson").out
    assert {call.line.split()[0] for call in cluster.calls} == {"get", "logs"}


@pytest.mark.parametrize(
    ("request_", "answer", "note", "kept"),
    [
        ("get events --output=json --field-selector=type=Warning", FORBIDDEN, "may not list events", "log"),
        ("get pods", FORBIDDEN, "may not list pods", "events"),
        ("logs pod-1", FORBIDDEN, "may not get pods/log", "events"),
        (
            "get pods",
            {"items": [pod(1, "b", attempt=1)]},
            "is gone: `kubectl mnist fetch demo --all`",
            "events",
        ),
    ],
)
def test_what_cannot_be_read_is_a_note(plugin, cluster, failed, request_, answer, note, kept):
    cluster.answers[request_] = answer
    found = json.loads(plugin("why", "demo", "-ojson").out)
    [said] = found["notes"]
    assert note in said
    assert found[kept]


def test_log_of_a_pod_that_restarted_in_place_is_read_around_the_failure(plugin, cluster, failed):
    restarts = {"kind": "Restarts", "share": 0.4, "message": "restarts have cost 40 s"}
    cluster.answers["get mnist"] = run(**TRAINING, lastFailure=FAILURE, findings=[restarts])
    cluster.answers["get pods"] = {"items": [pod(1, "b", attempt=2)]}
    cluster.answers["logs pod-1"] = "last words\nrestarting in place (1 of 3): it died\nstep 2\n"
    lines = json.loads(plugin("why", "demo", "-ojson").out)["log"]["lines"]
    assert lines == ["last words", "restarting in place (1 of 3): it died"]
    assert "--since-time=2026-01-01T11:59:00+00:00" in cluster.calls[-1].line


CAUSE = traceback("ValueError: bad batch", "[rank1]: ")
ECHO = traceback("ValueError: Connection closed by peer", "[rank0]: ")
CHAIN = [
    *traceback("KeyError: 1"),
    "",
    "During handling of the above exception, another exception occurred:",
    "",
]
STEPS = [f"step {step}" for step in range(200)]
STACKS = ["stacks of rank 1:", "  barrier", "stacks of rank 12:", "  sleep"]


@pytest.mark.parametrize(
    ("log", "message", "telling"),
    [
        ([*ECHO, *CAUSE, *ECHO], RAISED, CAUSE),
        (["step 1", *CHAIN, *CAUSE], RAISED, [*CHAIN, *CAUSE]),
        ([*CAUSE, *STEPS], "worker 0 was killed by SIGKILL", STEPS[-15:]),
        ([*CAUSE, "restarting in place (1 of 3): it raised", "step 1"], "it was killed", ["step 1"]),
        ([*CAUSE, "going back to take the last steps again: NaN", "step 1"], "NaN again", ["step 1"]),
        ([*STEPS, *ECHO], "rank 0 ran out of GPU memory", ECHO),
        ([*STEPS, *STACKS], "worker 3 (rank 12) hangs, and rank 1 waits", STACKS[2:]),
        ([*STEPS, *STACKS], "all ranks wait", STACKS),
        ([*CAUSE, *STEPS], RAISED, [*CAUSE, *STEPS[:17], "[143 lines are left out]", *STEPS[-40:]]),
        (["10%\r90%\r"], "it was killed", ["90%"]),
        ([], "it was killed", []),
    ],
)
def test_excerpt_is_of_the_failure_that_the_message_names(log, message, telling):
    assert telling_lines("".join(f"{line}\n" for line in log), message) == telling


@pytest.fixture
def local(tmp_path):
    """A local run whose process has ended."""
    (records := tmp_path / ".runs/demo").mkdir(parents=True)
    record = {"formatVersion": 1, "resource": run(spec={"workers": 2}), "folder": ".", "pid": 1}
    (records / "run.json").write_text(json.dumps(record))
    (records / "output.log").write_text("\n".join(["step 1", *CAUSE, ""]))
    return records


def test_local_status_has_what_a_clusters_has(local, tmp_path):
    account = {"keptSeconds": 50, "lostSeconds": {"Killed": 50}, "step": 9, "until": NOON}
    report = {"reason": "Exception", "message": RAISED, "time": NOON, "account": account}
    report |= {"findings": [STRAGGLER], "rankTimes": [times(0), times(1)]}
    report |= {"rounds": {"byCause": {"Killed": 1, "NonFinite": 1}}}
    (local / "report.json").write_text(json.dumps(report))
    found = Client.local(tmp_path).get("demo")
    status, why = found.status, found.why()
    assert [(each.kind, each.share) for each in status.findings] == [("Restarts", 0.5), ("Straggler", 0.31)]
    assert (status.restarts, status.restarts_by_cause) == (1, {"Killed": 1, "NonFinite": 1})
    assert (why.findings, len(why.rank_times), why.log.lines) == (status.findings, 2, CAUSE)
    assert why.last_failure.time == datetime(2026, 1, 1, 12, tzinfo=UTC)


def test_killed_local_run_keeps_what_its_folder_knows(local, tmp_path):
    (history := tmp_path / "demo/history").mkdir(parents=True)
    diagnosis = {"time": NOON, "findings": [STRAGGLER], "ranks": [times(rank) for rank in range(12)]}
    (history / "000000-000000-0123abcd.diagnosis.json").write_text(json.dumps(diagnosis))
    why = Client.local(tmp_path).get("demo").why()
    assert (why.reason, why.findings[0].kind, len(why.rank_times)) == ("Killed", "Straggler", 8)
