"""watch, logs and compare."""

import io
import json
from contextlib import contextmanager
from pathlib import Path

import pytest
from rich.console import Console

from mnist_client.dashboard import Dashboard, sparkline
from mnist_client.kube.connection import ClusterError
from mnist_client.kube.kubectl import Kubectl
from mnist_client.kube.runs import RunResource
from tests.unit.cli.samples import pod, result, run


def training(step, loss):
    display = {"ready": "2/2", "epoch": "1/2", "loss": str(loss), "throughput": "21,000/s", "eta": "4s"}
    progress = {"step": step, "totalSteps": 400, "loss": loss}
    return run(
        phase="Running",
        reason="Training",
        message="training on 2 workers",
        progress=progress,
        display=display,
    )


def screen(*resources, width=80):
    dashboard, console = Dashboard(RunResource(resources[0])), Console(file=io.StringIO(), width=width)
    for resource in resources:
        dashboard.update(RunResource(resource))
    console.print(dashboard)
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize("width", [60, 80, 200])
def test_dashboard_shows_the_bar_the_curve_and_the_time_left(width):
    head, bar, curve, figures = screen(
        *(training(step, 100 / step) for step in (25, 50, 100, 200)), width=width
    )
    assert head.split() == ["demo", "Running", "2/2", "workers", "ready"]
    assert (abs(bar.count("█") - bar.count("░")) <= 1, bar.split()[-2:]) == (True, ["50%", "200/400"])
    assert (curve, figures.strip()) == ("loss  █▆▃▁ 0.5", "epoch 1/2, 21,000 images/s, 4s left")


def test_curve_goes_back_with_a_restart_and_always_fits():
    assert (
        screen(training(10, 4.0), training(20, 2.0), training(30, 9.0), training(20, 1.0))[2]
        == "loss  █▁ 1.0"
    )
    assert (len(sparkline(range(1000), 40)), sparkline([0.0, 0.0], 40)) == (40, "▁▁")


def test_reason_for_being_stuck_is_shown_as_text():
    message = "no node fits [bold]worker[/bold] \x1b]0;title\x07 0"
    head, reason = screen(run(phase="Pending", reason="Unschedulable", message=message))
    assert (head.strip(), reason) == (
        "demo  Pending (Unschedulable)",
        "no node fits [bold]worker[/bold] ]0;title 0",
    )


@pytest.fixture
def watches(cluster, monkeypatch, clock):
    """What each connection to the API server brings: events, or an error."""
    connections = []
    cluster.answers["get"] = run()
    cluster.answers["get --raw"] = {"items": [run()], "metadata": {"resourceVersion": "1"}}

    @contextmanager
    def stream(*_):
        if isinstance(events := connections.pop(0), Exception):
            raise events
        yield [json.dumps({"type": kind, "object": each}).encode() + b"\n" for kind, each in events]

    monkeypatch.setattr(Kubectl, "stream", stream)
    return connections


def test_watch_outlives_a_broken_connection_and_prints_each_change_once(plugin, watches):
    moving, done = (
        ("MODIFIED", training(100, 0.5)),
        run(phase="Succeeded", reason="Completed", message="done"),
    )
    watches += [[moving], ClusterError("connection refused"), [moving, ("MODIFIED", done)]]
    assert plugin("watch", "demo").out.splitlines() == [
        "demo Running: step 100/400, loss 0.5, epoch 1/2, 21,000 images/s, 4s left",
        "demo Succeeded: done",
    ]


def test_watch_says_each_finding_once_though_its_figures_change(plugin, watches):
    def slow(step, *findings):
        resource = training(step, 0.5)
        resource["status"]["findings"] = list(findings)
        return "MODIFIED", resource

    first = {
        "kind": "Straggler",
        "rank": 1,
        "share": 0.3,
        "message": "it is\x1b[2J slow",
        "remedy": "move it",
    }
    done = "MODIFIED", run(phase="Succeeded", reason="Completed", findings=[first])
    watches.append([slow(1, first), slow(2), slow(3, first | {"share": 0.4}, first | {"rank": 2}), done])
    said = [line for line in plugin("watch", "demo").out.splitlines() if "Straggler" in line]
    assert said == 2 * ["demo Straggler (costs 30% of the time): it is [2J slow: move it"]


def test_watch_fails_when_the_run_is_deleted_or_the_cluster_stays_away(plugin, cluster, watches):
    watches.append([("DELETED", run())])
    assert "was deleted before its end" in plugin("watch", "demo", code=1).err
    cluster.answers["get --raw"] = ClusterError("connection refused")
    assert plugin("watch", "demo", code=1).err.endswith("error: connection refused\n")


def test_logs_are_merged_by_time_and_cannot_steer_the_terminal(plugin, cluster):
    at = "2026-01-01T00:00:0{}.000000000Z".format
    cluster.answers = {
        "get mnist": run(),
        "get pods": {"items": [pod(0, "a"), pod(1, "a", attempt=2), pod(2, None)]},
        "logs pod-0": f"{at(1)} one\n{at(3)}   \x1b[2Jthree\x07\n",
        "logs pod-1": f"{at(2)} two\n",
    }
    assert plugin("logs", "demo").out == "[worker 0] one\n[worker 1, attempt 2] two\n[worker 0]   three\n"
    assert json.loads(plugin("logs", "demo", "--worker=1", "-ojson").out)["text"] == "two"


def test_logs_of_pods_that_are_gone_are_the_stored_ones(plugin, cluster, monkeypatch):
    ended = run(phase="Failed", storage={"folder": "f"}, startTime="2030-01-01T00:00:00Z")
    cluster.answers = {"get mnist": ended, "get pods": {"items": []}}
    stored = {"0": "one\ntwo\n", "1": "three\n"}
    monkeypatch.setattr("mnist_client.backends.cluster.ClusterBackend.ask_storage", lambda *_: stored)
    assert plugin("logs", "demo", "--tail=1", "--timestamps").out == "[worker 0] two\n[worker 1] three\n"
    assert plugin("logs", "demo", "--worker=1", "-f").out == "[worker 1] three\n"
    stored.clear()
    assert "has stored no log" in plugin("logs", "demo", code=1).err


def test_compare_shows_only_what_differs_and_the_results(plugin, cluster):
    first = run(
        "a", {"engine": "DDP", "recipe": {"seed": 1}}, phase="Succeeded", result=result(accuracy=0.9912)
    )
    second = run("b", {"workers": 2, "recipe": {"seed": 1, "optimizer": {"name": "sgd"}}}, phase="Running")
    cluster.answers["get"] = {"items": [first, second]}
    assert plugin("compare").out.splitlines() == [
        "NAME  optimizer.name  workers  PHASE      ACCURACY  TEST-LOSS  TIME  IMAGES/S  WEIGHTS",
        "a     -               1        Succeeded  99.12%    0.0300     5.0s  24,000    abababab",
        "b     sgd             2        Running    -         -          -     -         -",
    ]
    fields = [each["fields"] for each in json.loads(plugin("compare", "-ojson").out)["runs"]]
    assert fields[1] == {"recipe.optimizer.name": "sgd", "workers": 2}


def test_compare_shows_a_url_without_its_signature(plugin, cluster):
    runs = [
        run(name, {"recipe": {"data": {"url": f"https://host/{name}?secret", "sha256": "0" * 64}}})
        for name in "ab"
    ]
    cluster.answers["get"] = {"items": runs}
    fields = [each["fields"] for each in json.loads(plugin("compare", "-ojson").out)["runs"]]
    assert fields == [{"recipe.data.url": "https://host/a"}, {"recipe.data.url": "https://host/b"}]


def test_compare_reads_saved_folders_without_a_cluster(plugin):
    for epochs in (1, 2):
        (folder := Path(f"run{epochs}")).mkdir()
        (folder / "manifest.yaml").write_text(json.dumps(run(spec={"recipe": {"epochs": epochs}})))
        (folder / "result.json").write_text(json.dumps(result(validationAccuracy=epochs / 4)))
    rows = [line.split()[:4] for line in plugin("compare", "./run1", "run2/").out.splitlines()]
    assert (rows[0], rows[2]) == (
        ["NAME", "epochs", "PHASE", "VALIDATION"],
        ["run2/", "2", "Saved", "50.00%"],
    )


def test_script_without_totals_shows_its_steps_their_rate_and_its_numbers_as_text():
    progress = {"step": 1200, "stepsPerSecond": 35.2, "metrics": {"[red]ppl\x1b[0m": 41.23456}}
    status = {"phase": "Running", "reason": "Training", "display": {"stepsPerSecond": "35"}}
    _, steps, figures = screen(run(progress=progress, **status))
    assert (steps, figures.strip()) == ("step  1200", "[red]ppl [0m 41.23, 35 steps/s")


def test_compare_gives_each_logged_number_a_column(plugin, cluster):
    def script(name, rate, **metrics):
        figures = {"formatVersion": 2, "device": "cpu", "worldSize": 1, "resumedFromStep": 0, "steps": 9}
        spec = {"script": {"command": ["python", "a b.py", rate]}}
        return run(name, spec, phase="Succeeded", result=figures | {"trainSeconds": 2, "metrics": metrics})

    cluster.answers["get"] = {
        "items": [script("a", "1", ppl=41.234), script("b", "2", ppl=7, **{"f1\n{}": 0.5})]
    }
    assert plugin("compare").out.splitlines() == [
        "NAME  command            PHASE      STEPS  ppl    f1 {}  TIME",
        "a     python 'a b.py' 1  Succeeded  9      41.23  -      2.0s",
        "b     python 'a b.py' 2  Succeeded  9      7      0.5    2.0s",
    ]
