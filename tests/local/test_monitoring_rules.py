"""The alerts and the dashboards' queries in Prometheus's own engine, on made-up series."""

import json
import re
import subprocess
from pathlib import Path
from typing import get_args

import pytest

from mnist_api.metrics import OperatorMetric, TrainerMetric
from mnist_api.model import Json
from mnist_api.status import Phase
from tests.programs import require_program
from tests.prometheus_server import CHART, dashboard_queries

RUN = {"run_namespace": "team", "run": "a.1"}


def series(name: str, values: str, **labels: str) -> Json:
    """One value a minute. `3+2x10` is 3, 5, … 23, and `_x10` is ten minutes without one."""
    pairs = ",".join(f'{key}="{value}"' for key, value in (RUN | labels).items())
    return {"series": f"mnist_{name}{{{pairs}}}", "values": values}


def phase(name: str, values: str = "1x60") -> Json:
    return series("run_phase", values, phase=name)


def promtool_test(folder: Path, inputs: list[Json], expected: dict[str, list[Json]], at: int) -> None:
    """`expected` has the samples of each expression at minute `at`."""
    checks = [{"expr": expr, "eval_time": f"{at}m", "exp_samples": want} for expr, want in expected.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (path := folder / "test.yaml").write_text(
        json.dumps({"rule_files": [str(CHART / "alerts.yaml")], "evaluation_interval": "1m", "tests": [test]})
    )
    done = subprocess.run(
        [require_program("promtool"), "test", "rules", path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def sample(value: float = 1, **labels: str) -> list[Json]:
    return [
        {"labels": "{" + ",".join(f'{key}="{text}"' for key, text in labels.items()) + "}", "value": value}
    ]


def finding(kind: str, values: str, **labels: str) -> Json:
    return series("run_finding", values, kind=kind, **labels)


def checkpoints(age: str, interval: int, failures: str = "0x60") -> list[Json]:
    return [
        series("checkpoint_age_seconds", age, rank="0"),
        series("checkpoint_interval_seconds", f"{interval}x60", rank="0"),
        series("checkpoint_failures_total", failures, rank="0"),
    ]


STEPPING = series("train_last_step_timestamp_seconds", "0+60x60", rank="0")
SCRIPT = series("run_info", "1x60", model="script")
STUCK = series("train_last_step_timestamp_seconds", "0x60", rank="0")
KILLED = series("run_reason", "1x1500", reason="Killed")
ADMITTED = [
    series("run_reason", "1x29 stale", reason="Queued"),
    series("run_reason", "_x30 1x30", reason="Unschedulable"),
]
RESTARTS = "run_restarts_total"
LOOP = [series(RESTARTS, "_x10 1 1 2x50", cause="Killed"), series(RESTARTS, "_x15 1x50", cause="Evicted")]
OPERATOR = "operator_queue_depth"
SLOW = {"kind": "Straggler", "node": "b"}
STRAGGLER = finding("Straggler", "0.3x60", rank="1", node="b")

# The alert, the case, its series, the minute, and the alert's labels if it fires.
CASES: list[tuple[str, str, list[Json], int, dict[str, str] | None]] = [
    ("RunStalled", "no step", [phase("Running"), STUCK, series("run_step", "5x60")], 5, RUN),
    ("RunStalled", "frozen pods", [phase("Running"), series("run_step", "5x60")], 5, RUN),
    ("RunStalled", "operator cut off", [phase("Running"), STEPPING, series("run_step", "5x60")], 20, None),
    ("RunStalled", "pods not scraped", [phase("Running"), series("run_step", "0+9x60")], 20, None),
    ("RunStalled", "script without steps", [phase("Running"), SCRIPT], 20, None),
    ("RunStalled", "script that stopped", [phase("Running"), SCRIPT, series("run_step", "5x60")], 5, RUN),
    ("RunStalled", "finished", [phase("Running", "0x60"), phase("Succeeded"), STUCK], 20, None),
    ("RunFailed", "failed", [phase("Failed"), KILLED], 1, RUN | {"reason": "Killed"}),
    ("RunFailed", "restarting", [phase("Failed", "0x60"), phase("Restarting"), KILLED], 5, None),
    (
        "RunFailed",
        "yesterday",
        [phase("Failed"), KILLED, series("run_completion_timestamp_seconds", "-90000x60")],
        5,
        None,
    ),
    ("RunPending", "going round", [phase("Pending", "1x8 0x50"), phase("Starting", "0x8 1x50")], 16, RUN),
    ("RunPending", "slow start", [phase("Pending", "1x12 0x50"), phase("Running", "0x12 1x50")], 16, None),
    ("RunPending", "suspended", [phase("Pending", "0x60"), phase("Suspended")], 30, None),
    ("RunPending", "queued", [phase("Pending"), *ADMITTED], 29, None),
    ("RunPending", "just admitted", [phase("Pending"), *ADMITTED], 40, None),
    ("RunPending", "stuck once admitted", [phase("Pending"), *ADMITTED], 46, RUN),
    ("RunRestartLoop", "three of two causes", [phase("Running"), *LOOP], 20, RUN),
    ("RunRestartLoop", "two", [phase("Running"), *LOOP], 14, None),
    ("RunRestartLoop", "long ago", [phase("Running"), *LOOP], 55, None),
    ("RunRestartLoop", "ended", [phase("Failed"), *LOOP], 20, None),
    ("RunRestartLoop", "resized", [series(RESTARTS, "1+1x60", cause="SpecChanged")], 20, None),
    (
        "RunRestartLoop",
        "operator was away",
        [
            series(RESTARTS, "5x15 stale", cause="Killed"),
            series(RESTARTS, "_x40 5x30", cause="Killed", pod="b"),
        ],
        55,
        None,
    ),
    ("RunFinding", "costly", [phase("Running"), STRAGGLER], 6, RUN | SLOW),
    ("RunFinding", "new", [phase("Running"), STRAGGLER], 4, None),
    ("RunFinding", "cheap", [phase("Running"), finding("SlowInput", "0.1x60")], 20, None),
    ("RunFinding", "of the past", [phase("Running"), finding("ResumeDiffers", "0x60")], 20, None),
    ("RunFinding", "ended", [phase("Running", "0x60"), phase("Succeeded"), STRAGGLER], 20, None),
    *(
        ("RunFinding", kind, [phase("Running"), finding(kind, "0x60")], 6, RUN | {"kind": kind})
        for kind in ("MemoryGrowth", "LowSharedMemory")
    ),
    (
        "RunFinding",
        "the ranks of a node take turns",
        [
            phase("Running"),
            finding("Straggler", "0.3x2 stale", rank="2", node="b"),
            finding("Straggler", "_x3 0.3x9", rank="3", node="b"),
        ],
        6,
        RUN | SLOW,
    ),
    ("CheckpointStale", "by time", checkpoints("0+60x60", 60), 10, RUN),
    ("CheckpointStale", "by steps", checkpoints("0+60x60", 0, "0+1x60"), 15, RUN),
    ("CheckpointStale", "fresh", checkpoints("50x60", 60), 20, None),
    ("CheckpointStale", "never saves", checkpoints("0+60x60", 0), 30, None),
    ("OperatorDown", "gone", [series(OPERATOR, "0x5 stale")], 12, {}),
    (
        "OperatorDown",
        "replaced",
        [series(OPERATOR, "0x5 stale"), series(OPERATOR, "_x8 0x9", pod="b")],
        12,
        None,
    ),
]


@pytest.mark.parametrize(
    ("alert", "inputs", "at", "labels"),
    [pytest.param(alert, *rest, id=f"{alert}: {case}") for alert, case, *rest in CASES],
)
def test_alert(
    tmp_path: Path, alert: str, inputs: list[Json], at: int, labels: dict[str, str] | None
) -> None:
    selector = f'ALERTS{{alertname="Mnist{alert}", alertstate="firing"}}'
    firing = f"sum without (alertname, alertstate, severity) ({selector})"
    promtool_test(tmp_path, inputs, {firing: [] if labels is None else sample(1, **labels)}, at)


def test_every_alert_is_shown_firing_and_quiet() -> None:
    alerts = re.findall(r"alert: Mnist(\w+)", (CHART / "alerts.yaml").read_text())
    shown = {(alert, labels is not None) for alert, *_, labels in CASES}
    assert shown == {(alert, fires) for alert in alerts for fires in (True, False)}


def whole_run(*, restarts: bool) -> list[Json]:
    """Two ranks train until minute 20, on new pods from minute 10. The resource stays until minute 40."""
    inputs = []
    for pod, timing in [("old", "{}x9 stale"), ("new", "_x10 {}x9 stale")]:
        for rank in ("0", "1"):
            for metric in (member.value for member in TrainerMetric):
                name, values = metric.name.removeprefix("mnist_"), timing.format("1+1")
                if metric.kind == "histogram":
                    inputs += histogram(name, values, rank=rank, pod=pod + rank)
                else:
                    inputs.append(series(name, values, rank=rank, pod=pod + rank))
    ended = "_x20 0.9912x20"
    for metric in (member.value for member in OperatorMetric):
        name = metric.name.removeprefix("mnist_")
        if metric.kind == "histogram":
            inputs += histogram(name, "0+1x40")
        elif not set(metric.labels) - set(RUN):
            inputs.append(series(name, ended if "result" in name else "2x40"))
    timings = {"Running": "1x19 0x20", "Succeeded": "0x19 1x20"}
    inputs += [phase(name, timings.get(name, "0x40")) for name in get_args(Phase)]
    inputs += [
        series("run_info", "1x40", model="fast", engine="ddp"),
        series("run_reason", "1x40", reason="R"),
    ]
    return inputs + ([series(RESTARTS, "_x10 1x30", cause="Killed")] if restarts else [])


def histogram(name: str, values: str, **labels: str) -> list[Json]:
    buckets = [series(f"{name}_bucket", values, le=bound, **labels) for bound in ("0.1", "+Inf")]
    return [*buckets, *(series(f"{name}_{part}", values, **labels) for part in ("sum", "count"))]


QUERIES = list(dashboard_queries(RUN["run_namespace"], RUN["run"], rate_interval="4m"))


def test_every_query_has_data_after_the_pods_are_gone(tmp_path: Path) -> None:
    exprs = [query.expr if query.instant else f"last_over_time(({query.expr})[30m:1m])" for query in QUERIES]
    promtool_test(tmp_path, whole_run(restarts=True), {f"group({expr})": sample() for expr in exprs}, at=30)


def test_restart_continues_each_curve(tmp_path: Path) -> None:
    expected = {}
    for query in QUERIES:
        if query.dashboard == "mnist-run" and not query.instant and "cause" not in query.expr:
            lines = 2 if "{{rank}}" in query.legend else 1
            expected[f"count(count_over_time(({query.expr})[30m:1m]))"] = sample(lines)
    promtool_test(tmp_path, whole_run(restarts=True), expected, at=30)


def test_shares_of_a_rank_are_of_its_own_whole_time(tmp_path: Path) -> None:
    seconds = {
        "Waiting for data": ("data_wait", 15, 0),
        "Computing": ("compute", 30, 15),
        "Waiting for peers": ("peer_wait", 0, 45),
        "Evaluating": ("evaluating", 7.5, 0),
        "Saving": ("saving", 3.75, 0),
        "Other pauses": ("other", 3.75, 0),
    }
    exprs = {query.title: query.expr for query in QUERIES}
    inputs, expected = [], {}
    for title, (name, *ranks) in seconds.items():
        inputs += [
            series(f"train_{name}_seconds_total", f"0+{s}x9", rank=str(r)) for r, s in enumerate(ranks)
        ]
        shares = [each for r, s in enumerate(ranks) for each in sample(s / 60 * 16, rank=str(r))]
        expected[f"round(16 * {exprs[title]})"] = shares
    promtool_test(tmp_path, inputs, expected, at=8)


@pytest.mark.parametrize(("at", "is_listed"), [(5, True), (15, False)])
def test_finding_stays_on_its_runs_dashboard_and_leaves_that_of_all_at_the_end(
    tmp_path: Path, at: int, is_listed: bool
) -> None:
    tables = {query.dashboard: query.expr for query in QUERIES if query.title == "Findings"}
    row = SLOW | {"rank": "1"}
    expected = {
        tables["mnist-run"]: sample(0.3, **row),
        tables["mnist-all-runs"]: sample(0.3, **RUN, **row) if is_listed else sample(0, kind="none"),
    }
    promtool_test(tmp_path, [STRAGGLER, phase("Succeeded", "0x9 1x9")], expected, at)


@pytest.mark.parametrize("restarts", [False, True])
def test_finished_run_shows_its_result_and_its_restarts(tmp_path: Path, restarts: bool) -> None:
    values = {
        "Accuracy": 0.9912,
        "Test accuracy": 0.9912,
        "Restarts": restarts,
        "Restarts by cause": restarts,
    }
    values |= {"Failed runs by reason": 0, "Failed saves": 0, "Succeeded": 1, "Running": 0, "GPUs in use": 2}
    expected = {f"sum({q.expr})": sample(float(values[q.title])) for q in QUERIES if q.title in values}
    assert set(values) <= {query.title for query in QUERIES}
    promtool_test(tmp_path, whole_run(restarts=restarts), expected, at=30)
