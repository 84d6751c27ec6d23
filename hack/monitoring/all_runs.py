"""The dashboard of all runs, and of the operator itself."""

from typing import Any

from grafana_foundation_sdk.builders import common, table
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from hack.monitoring import panels
from hack.monitoring.panels import counts, graph, number
from mnist_api.metrics import RUN_LABELS
from mnist_api.metrics import OperatorMetric as Run
from mnist_api.metrics import TrainerMetric as Rank

_RUN_LINK = (
    f"/d/{panels.ONE_RUN_UID}?${{datasource:queryparam}}&${{__url_time_range}}"
    "&var-namespace=${__data.fields.run_namespace:percentencode}&var-run=${__data.fields.run:percentencode}"
)
_LINK_TO_RUN = models.DynamicConfigValue("links", [{"title": "Open this run", "url": _RUN_LINK}])


def _per_run(metric: Run | Rank, *labels: str, where: str = "") -> str:
    """One series for each run, whichever pods export it."""
    matchers = ", ".join(filter(None, ['run_namespace=~"$namespace"', where]))
    return f"max by ({', '.join([*RUN_LABELS, *labels])}) ({metric.value.name}{{{matchers}}})"


def _in_phase(*phases: str) -> str:
    return _per_run(Run.PHASE, where=f'phase=~"{"|".join(phases)}"')


def _total(expr: str) -> str:
    return f"sum({expr}) or vector(0)"


def _total_by(label: str, expr: str) -> str:
    return f'sum by ({label}) ({expr}) or on () label_replace(vector(0), "{label}", "none", "", "")'


def all_runs() -> models.Dashboard:
    namespaces = (
        panels.label_variable("namespace", "run_namespace", Run.INFO.value.name)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(models.VariableOption(text="All", value="$__all"))
    )
    builder = panels.board(
        panels.ALL_RUNS_UID, "MNIST operator / All runs", "Every MnistTraining that exists.", since="now-6h"
    ).with_variable(namespaces)
    rows = {"Runs": [*_totals(), _table(), _findings()], "Over time": _over_time(), "Operator": _operator()}
    return panels.with_rows(builder, rows)


def _totals() -> list[Any]:
    totals = [
        ("Running", "Runs that are training.", _in_phase("Running")),
        ("Waiting", "Pending, Starting or Restarting.", _in_phase("Pending", "Starting", "Restarting")),
        ("Suspended", "Runs with spec.suspend.", _in_phase("Suspended")),
        ("Succeeded", "Until their resource is deleted.", _in_phase("Succeeded")),
        ("Failed", "Until their resource is deleted.", _in_phase("Failed")),
        ("GPUs in use", "Held by the pods of all runs.", _per_run(Run.GPUS)),
    ]
    return [number(title, description, _total(expr), width=4) for title, description, expr in totals]


def _table() -> table.Panel:
    zero = f"0 * {_per_run(Run.INFO)}"
    # These give columns by their labels, and the others by their values.
    texts = {
        "phase": f"{_per_run(Run.PHASE, 'phase')} == 1",
        "reason": _per_run(Run.REASON, "reason"),
        "info": _per_run(Run.INFO, "model", "engine"),
    }
    figures = {
        "Progress": f"{_per_run(Run.STEP)} / ({_per_run(Run.PLANNED_STEPS)} > 0) or {zero}",
        "Accuracy": f"{_per_run(Run.RESULT_ACCURACY)} or {_per_run(Rank.ACCURACY)}",
        "Goodput": _per_run(Run.GOODPUT),
        "Workers": _per_run(Run.WORKERS),
        "GPUs": _per_run(Run.GPUS),
        "Restarts": f"sum without (cause) ({_per_run(Run.RESTARTS, 'cause')}) or {zero}",
    }
    titles = {"run_namespace": "Namespace"}
    titles |= {label: label.capitalize() for label in ("run", "phase", "reason", "model", "engine")}
    titles |= {f"Value #{title}": title for title in figures}
    columns = {
        "excludeByName": dict.fromkeys(["Time", *(f"Value #{ref}" for ref in texts)], True),
        "indexByName": {field: index for index, field in enumerate(titles)},
        "renameByName": titles,
    }
    setting = models.DynamicConfigValue
    colors = {phase: models.ValueMappingResult(color=color) for phase, color in panels.PHASE_COLORS.items()}
    phase = [
        setting("mappings", [models.ValueMap(colors)]),
        setting("custom.cellOptions", {"type": "color-text"}),
    ]
    return (
        panels.placed(table.Panel(), "Runs", "A run's name leads to its dashboard.", width=24, height=10)
        .targets(
            [
                panels.query(expr, ref=ref).instant().format(PromQueryFormat.TABLE)
                for ref, expr in (texts | figures).items()
            ]
        )
        .with_transformation(models.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=columns))
        .filterable(True)
        .override_by_name("Run", [_LINK_TO_RUN])
        .override_by_name("Phase", phase)
        .override_by_name("Progress", [setting("unit", "percentunit"), setting("decimals", 0)])
        .override_by_name("Goodput", [setting("unit", "percentunit"), setting("decimals", 1)])
        .override_by_name("Accuracy", [setting("unit", "percentunit"), setting("decimals", 2)])
    )


def _findings() -> table.Panel:
    ended = f"on ({', '.join(RUN_LABELS)}) {_in_phase('Succeeded', 'Failed')} == 1"
    return panels.findings(
        "Of the runs that have not ended. `kubectl mnist why RUN` gives the remedies.",
        f"{_per_run(Run.FINDING, 'kind', 'rank', 'node')} unless {ended}",
        {"run_namespace": "Namespace", "run": "Run"},
    ).override_by_name("Run", [_LINK_TO_RUN])


def _over_time() -> list[Any]:
    by_phase = {"{{phase}}": _total_by("phase", _per_run(Run.PHASE, "phase"))}
    phases = counts("Runs by phase", "All runs that existed at the time.", by_phase, width=12)
    phases.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(40)
    for phase, color in panels.PHASE_COLORS.items():
        phases.override_by_name(phase, [models.DynamicConfigValue("color", panels.one_color(color).build())])
    gpus = {"{{run_namespace}}": _total_by("run_namespace", _per_run(Run.GPUS))}
    failed = f"{_per_run(Run.REASON, 'reason')} and on ({', '.join(RUN_LABELS)}) {_in_phase('Failed')} == 1"
    restarts = {"{{cause}}": _total_by("cause", _per_run(Run.RESTARTS, "cause"))}
    return [
        phases,
        counts("GPUs by namespace", "Held by the pods of its runs.", gpus, width=12),
        counts(
            "Failed runs by reason", "status.reason.", {"{{reason}}": _total_by("reason", failed)}, width=12
        ),
        counts("Restarts by cause", "Summed over the runs that exist.", restarts, width=12),
        counts(
            "Failures by node",
            "Crashes and hangs that runs blame on a node. Try `kubectl mnist check` if one stands out.",
            {"{{node}}": _total_by("node", _per_run(Run.NODE_FAILURES, "node"))},
            width=24,
        ),
    ]


def _operator() -> list[Any]:
    depth, duration, errors = Run.QUEUE_DEPTH.value, Run.RECONCILE_DURATION.value, Run.API_ERRORS.value
    passes = f"sum by (le) (rate({duration.name}_bucket[$__rate_interval]))"
    failures = _total_by("code", f"rate({errors.name}[$__rate_interval])")
    return [
        counts("Queue depth", depth.help, {"waiting": f"max({depth.name})"}),
        graph("Reconcile time", duration.help, {"95%": f"histogram_quantile(0.95, {passes})"}, unit="s"),
        graph("API errors", errors.help, {"{{code}}": failures}, unit="reqps").min(0),
    ]
