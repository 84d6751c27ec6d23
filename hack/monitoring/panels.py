"""The kinds of panel and variable that both dashboards are made of."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

ALL_RUNS_UID = "mnist-all-runs"
ONE_RUN_UID = "mnist-run"
DATASOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
PHASE_COLORS = {
    "Pending": "yellow",
    "Starting": "light-blue",
    "Running": "blue",
    "Restarting": "orange",
    "Suspended": "purple",
    "Succeeded": "green",
    "Failed": "red",
}
_Panel = TypeVar("_Panel", bound=Any)  # the SDK's panel builders share no base class


def query(expr: str, legend: str = "", ref: str = "A") -> prometheus.Dataquery:
    return (
        prometheus.Dataquery().datasource(DATASOURCE).expr(expr).legend_format(legend or "__auto").ref_id(ref)
    )


def placed(panel: _Panel, title: str, description: str, *, width: int, height: int) -> _Panel:
    panel.title(title).description(description).datasource(DATASOURCE).span(width).height(height)
    return panel


def one_color(color: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color(color)


def number(title: str, description: str, expr: str, *, unit: str = "none", width: int = 3) -> stat.Panel:
    """The last value in the time range, which a deleted run still has."""
    return (
        placed(stat.Panel(), title, description, width=width, height=4)
        .with_target(query(expr, title).range())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .color_scheme(one_color("text"))
        .unit(unit)
    )


def graph(
    title: str, description: str, lines: Mapping[str, str], *, unit: str = "none", width: int = 8
) -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(styles.LegendDisplayMode.LIST)
        .placement(styles.LegendPlacement.BOTTOM)
    )
    targets = zip(lines.items(), ascii_uppercase, strict=False)
    return (
        placed(timeseries.Panel(), title, description, width=width, height=8)
        .targets([query(expr, name, ref).range() for (name, expr), ref in targets])
        .legend(legend)
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
        # A short run may have one sample, which is invisible as a line.
        .show_points(styles.VisibilityMode.AUTO)
        .unit(unit)
    )


def counts(title: str, description: str, lines: Mapping[str, str], *, width: int = 8) -> timeseries.Panel:
    return (
        graph(title, description, lines, width=width)
        .line_interpolation(styles.LineInterpolation.STEP_AFTER)
        .decimals(0)
        .min(0)
    )


def findings(description: str, expr: str, more_columns: Mapping[str, str]) -> table.Panel:
    """Of mnist_run_finding, the most costly first. `more_columns` has the titles of other labels."""
    titles = {**more_columns, "kind": "Finding", "rank": "Rank", "node": "Node", "Value": "Cost"}
    columns = {
        "excludeByName": {"Time": True},
        "indexByName": {field: index for index, field in enumerate(titles)},
        "renameByName": titles,
    }
    or_none = f'{expr} or on () label_replace(vector(0), "kind", "none", "", "")'
    setting = models.DynamicConfigValue
    return (
        placed(table.Panel(), "Findings", description, width=24, height=6)
        .with_target(query(or_none).instant().format(PromQueryFormat.TABLE))
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=columns))
        .sort_by([common.TableSortByFieldState().display_name("Cost").desc(True)])
        .override_by_name("Cost", [setting("unit", "percentunit"), setting("decimals", 0)])
    )


def label_variable(name: str, label: str, selector: str) -> dashboard.QueryVariable:
    text = f"label_values({selector}, {label})"
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATASOURCE)
        .query(text)
        .definition(text)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def board(uid: str, title: str, description: str, *, since: str) -> dashboard.Dashboard:
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["mnist-operator"])
        .time(since, "now")
        .refresh("10s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )


def with_rows(builder: dashboard.Dashboard, rows: Mapping[str, Sequence[Any]]) -> models.Dashboard:
    """The SDK starts a new line once the widths reach 24, so each line must add up to exactly that."""
    for title, panels in rows.items():
        builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(panel)
    built = builder.build()
    for panel_id, panel in enumerate(built.panels or [], start=1):
        panel.id_val = panel_id
    return built
