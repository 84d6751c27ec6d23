"""No Grafana runs here: the JSON is held against the SDK's models, and the docs against the metrics."""

import json
import re
from itertools import combinations
from typing import get_args

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from hack.monitoring.panels import PHASE_COLORS
from mnist_api.metrics import OperatorMetric, TrainerMetric
from mnist_api.model import Json
from mnist_api.status import Phase
from tests.prometheus_server import CHART, dashboard_queries

# The classic schema on purpose: only recent Grafanas read its successor.
pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")

METRICS = [member.value for member in (*TrainerMetric, *OperatorMetric)]
SERIES = {
    metric.name + suffix
    for metric in METRICS
    for suffix in (("_bucket", "_sum", "_count") if metric.kind == "histogram" else ("",))
}
ALERTS = (CHART / "alerts.yaml").read_text()
MANUAL = (CHART.parents[1] / "docs" / "monitoring.md").read_text()


@pytest.fixture(params=["mnist-all-runs", "mnist-run"])
def board(request: pytest.FixtureRequest) -> Json:
    return dict(json.loads((CHART / "dashboards" / f"{request.param}.json").read_text()))


def test_json_survives_the_sdks_models(board: Json) -> None:
    register_default_plugins()
    assert json.loads(json.dumps(Dashboard.from_json(board), cls=JSONEncoder)) == board


def test_panels_fill_the_grid_and_do_not_overlap(board: Json) -> None:
    cells = [
        {(at["x"] + x, at["y"] + y) for x in range(at["w"]) for y in range(at["h"])}
        for at in (panel["gridPos"] for panel in board["panels"])
    ]
    assert not any(one & other for one, other in combinations(cells, 2))
    covered = set().union(*cells)
    assert covered == {(x, y) for x in range(24) for y in range(1 + max(y for _, y in covered))}
    assert len({panel["id"] for panel in board["panels"]}) == len(cells)


def test_any_prometheus_can_be_chosen(board: Json) -> None:
    assert board["templating"]["list"][0]["type"] == "datasource"
    for panel in board["panels"]:
        if panel["type"] != "row":
            assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {"${datasource}"}
            assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])


def test_table_links_to_the_run_dashboards_variables() -> None:
    (link,) = set(re.findall(r'"/d/(.*)"', (CHART / "dashboards" / "mnist-all-runs.json").read_text()))
    target = json.loads((CHART / "dashboards" / "mnist-run.json").read_text())
    assert link.startswith(f"{target['uid']}?")
    assert re.findall(r"var-(\w+)=", link) == [
        variable["name"] for variable in target["templating"]["list"][1:]
    ]


def test_only_known_metrics_and_every_phase_are_used() -> None:
    text = ALERTS + " ".join(query.expr for query in dashboard_queries("team", "example"))
    used = set(re.findall(r"\bmnist_\w+", text))
    assert used
    assert used <= SERIES
    assert tuple(PHASE_COLORS) == get_args(Phase)


def test_manual_has_every_metric_and_alert() -> None:
    documented = dict(re.findall(r"^\| `(mnist_\w+)` \| (\w+) \|", MANUAL, re.MULTILINE))
    assert documented == {metric.name: metric.kind for metric in METRICS}
    assert re.findall(r"^\| `(Mnist\w+)` \|", MANUAL, re.MULTILINE) == re.findall(r"alert: (\w+)", ALERTS)
