"""The dashboard of one run.

Every query drops the pod's labels, so that a restart continues a line instead of starting another.
They do it with max, which also counts a pod once when two scrape jobs find it.
"""

from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, statetimeline
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

from hack.monitoring import panels
from hack.monitoring.panels import counts, graph, number
from mnist_api.metrics import OperatorMetric as Run
from mnist_api.metrics import TrainerMetric as Rank

_RUN = 'run_namespace="$namespace", run="$run"'


def _series(metric: Run | Rank, suffix: str = "") -> str:
    return f"{metric.value.name}{suffix}{{{_RUN}}}"


def _value(*metrics: Run | Rank) -> str:
    """The first of the metrics that has a value."""
    return " or ".join(f"max({_series(metric)})" for metric in metrics)


def _by_rank(metric: Rank) -> str:
    return f"max by (rank) ({_series(metric)})"


def _rate(metric: Rank, suffix: str = "", by: str = "rank") -> str:
    return f"max by ({by}) (rate({_series(metric, suffix)}[$__rate_interval]))"


_ZERO = f"0 * {_value(Run.INFO)}"
# The operator's result takes over when the pods are gone, and is all there is of a very short run.
_ACCURACY = _value(Run.RESULT_ACCURACY, Rank.ACCURACY)
_RESTARTS = f"max by (cause) ({_series(Run.RESTARTS)})"
_THROUGHPUT = f"sum({_by_rank(Rank.THROUGHPUT)})"
# A rank's time is in exactly one of these.
_PARTS = {
    Rank.DATA_WAIT: ("Waiting for data", "High: the loader or its storage is slow."),
    Rank.COMPUTE: ("Computing", "One above the others: that rank is slow."),
    Rank.PEER_WAIT: ("Waiting for peers", "All high: the network is slow. One low: the others wait for it."),
    Rank.EVALUATING: ("Evaluating", "Other ranks may wait meanwhile."),
    Rank.SAVING: ("Saving", "Waiting for checkpoints and snapshots."),
    Rank.PAUSED: ("Other pauses", "As for compiling, a download or a sleep."),
}


def one_run() -> models.Dashboard:
    back = (
        dashboard.DashboardLink("All runs")
        .type(models.DashboardLinkType.LINK)
        .url(f"/d/{panels.ALL_RUNS_UID}?${{datasource:queryparam}}")
        .keep_time(True)
    )
    info = Run.INFO.value.name
    builder = (
        panels.board(panels.ONE_RUN_UID, "MNIST operator / One run", "One MnistTraining.", since="now-30m")
        .with_variable(panels.label_variable("namespace", "run_namespace", info))
        .with_variable(panels.label_variable("run", "run", f'{info}{{run_namespace="$namespace"}}'))
        .link(back)
    )
    rows = {
        "Summary": _summary(),
        "Curves": _curves(),
        "Speed": _speed(),
        "Where the time goes": _time(),
        "Restarts and checkpoints": _recovery(),
        "GPU": _gpu(),
    }
    return panels.with_rows(builder, rows)


def _summary() -> list[Any]:
    # As a number, so that all phases are one series.
    numbered = list(enumerate(panels.PHASE_COLORS.items(), start=1))
    phase = " or ".join(
        f'{code} * max({Run.PHASE.value.name}{{{_RUN}, phase="{name}"}} == 1)' for code, (name, _) in numbered
    )
    names: list[models.ValueMapping] = [
        models.ValueMap(
            options={str(code): models.ValueMappingResult(name, color) for code, (name, color) in numbered}
        )
    ]
    reason = f"max by (reason) ({_series(Run.REASON)})"
    return [
        number("Phase", "status.phase.", phase).mappings(names),
        number("Reason", "status.reason at the end of the time range.", reason)
        .targets([panels.query(reason, "{{reason}}").instant()])
        .text_mode(styles.BigValueTextMode.NAME),
        number(
            "Progress",
            "Steps done of all steps.",
            f"{_value(Run.STEP)} / ({_value(Run.PLANNED_STEPS)} > 0) or {_ZERO}",
            unit="percentunit",
        ).decimals(0),
        number("Accuracy", "The final test accuracy, or the latest.", _ACCURACY, unit="percentunit").decimals(
            2
        ),
        number(
            "Images a second",
            "Over the whole run once it has ended; until then, recently.",
            f"{_value(Run.RESULT_THROUGHPUT)} or {_THROUGHPUT}",
            unit="short",
        ),
        number(
            "Training time",
            "Time in training steps, once the run has ended.",
            _value(Run.RESULT_TRAIN_TIME),
            unit="s",
        ),
        number(
            "Time to first step", Run.TIME_TO_FIRST_STEP.value.help, _value(Run.TIME_TO_FIRST_STEP), unit="s"
        ),
        number("Restarts", "Of every cause, charged or not.", f"sum({_RESTARTS}) or {_ZERO}"),
        panels.placed(statetimeline.Panel(), "Phases", "status.phase over time.", width=24, height=4)
        .with_target(panels.query(phase, "phase").range())
        .mappings(names)
        .color_scheme(panels.one_color("text"))
        .merge_values(True)
        .legend(common.VizLegendOptions().show_legend(False)),
    ]


def _curves() -> list[Any]:
    losses = {
        "training": f"avg({_by_rank(Rank.LOSS)})",
        "test": _value(Run.RESULT_TEST_LOSS, Rank.TEST_LOSS),
    }
    steps = {"done": _value(Rank.STEP, Run.STEP), "planned": _value(Rank.PLANNED_STEPS, Run.PLANNED_STEPS)}
    return [
        graph("Loss", "As scraped. The run's folder has the finer curve.", losses, width=12),
        graph("Test accuracy", "At each evaluation.", {"accuracy": _ACCURACY}, unit="percentunit", width=12),
        counts("Steps", "A restart goes back to the newest checkpoint.", steps),
        counts("Epoch", Rank.EPOCH.value.help, {"epoch": _value(Rank.EPOCH)}),
        graph(
            "Learning rate", Rank.LEARNING_RATE.value.help, {"rate": _value(Rank.LEARNING_RATE)}, unit="sci"
        ),
        graph(
            "Logged numbers",
            "From mnist_runtime.log, as the mean of the ranks. Click a name to single it out.",
            {"{{name}}": f"avg by (name) (max by (name, rank) ({_series(Rank.LOGGED)}))"},
            width=24,
        ),
    ]


def _speed() -> list[Any]:
    buckets = f"sum by (le) ({_rate(Rank.STEP_DURATION, '_bucket', by='rank, le')})"
    quantiles = {
        name: f"histogram_quantile({share}, {buckets})" for name, share in [("median", 0.5), ("99%", 0.99)]
    }
    steps = f"clamp_min(deriv({_series(Rank.STEP)}[$__rate_interval]), 0)"
    return [
        graph("Throughput", "Images a second, over all ranks.", {"images": _THROUGHPUT}, unit="short"),
        graph("Steps a second", "Of a recipe or a script.", {"steps": f"max({steps})"}, unit="short").min(0),
        graph("Step time", "Over all ranks.", quantiles, unit="s"),
    ]


def _time() -> list[Any]:
    whole = f"({' + '.join(map(_rate, _PARTS))} > 0)"
    shares = [
        graph(
            title,
            f"The share of each rank's time. {hint}",
            {"rank {{rank}}": f"{_rate(part)} / {whole}"},
            unit="percentunit",
        )
        .min(0)
        .max(1)
        for part, (title, hint) in _PARTS.items()
    ]
    findings = panels.findings(
        "status.findings at the end of the time range. `kubectl mnist why RUN` gives the remedies.",
        f"max by (kind, rank, node) ({_series(Run.FINDING)})",
        {},
    )
    return [findings, *shares]


def _recovery() -> list[Any]:
    no_cause = f'on () label_replace({_ZERO}, "cause", "none", "", "")'
    restarts = {"{{cause}}": f"{_RESTARTS} or {no_cause}"}
    lost = {"{{cause}}": f"max by (cause) ({_series(Run.LOST_TIME)}) or {no_cause}"}
    workers = {"wanted": _value(Run.WORKERS), "ready": _value(Run.READY_WORKERS)}
    age = {"age": _value(Rank.CHECKPOINT_AGE), "interval": _value(Rank.CHECKPOINT_INTERVAL)}
    failures = {"failed": f"{_value(Rank.CHECKPOINT_FAILURES)} or {_ZERO}"}
    return [
        counts("Restarts by cause", "Since the run was created.", restarts, width=12),
        counts("Workers", "Ready workers have met all the others.", workers, width=12),
        graph(
            "Goodput", Run.GOODPUT.value.help, {"goodput": _value(Run.GOODPUT)}, unit="percentunit", width=12
        )
        .min(0)
        .max(1),
        graph("Lost time by cause", "Since the first step.", lost, unit="s", width=12).min(0),
        graph("Checkpoint age", "The work that the loss of worker 0 would cost.", age, unit="s").min(0),
        graph(
            "Checkpoint duration",
            "Saves run beside the training.",
            {"last save": _value(Rank.CHECKPOINT_DURATION)},
            unit="s",
        ).min(0),
        counts("Failed saves", "In the current start. status.checkpoint.error says why.", failures),
    ]


def _gpu() -> list[Any]:
    busy = {"rank {{rank}}": _by_rank(Rank.GPU_UTILIZATION)}
    memory = {"rank {{rank}}": _by_rank(Rank.GPU_MEMORY_USED), "capacity": _value(Rank.GPU_MEMORY_CAPACITY)}
    return [
        graph("GPU utilisation", "Empty for a CPU run.", busy, unit="percentunit", width=12).min(0).max(1),
        graph("GPU memory", "Empty for a CPU run.", memory, unit="bytes", width=12).min(0),
    ]
