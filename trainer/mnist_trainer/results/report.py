"""A run as one HTML page that loads nothing and runs nothing."""

import io
from collections import defaultdict
from functools import partial

import jinja2
from ruamel.yaml import YAML

import mnist_store as storage
from mnist_api.findings import telling_ranks
from mnist_api.masking import masked_recipe
from mnist_api.result import Result
from mnist_api.why import cost, time_table
from mnist_trainer.data.dataset import describe_shape
from mnist_trainer.results import charts, time_bars
from mnist_trainer.results.explanation import explain_folder
from mnist_trainer.results.saved import SavedRun
from mnist_trainer.results.scores import Scores, percent

_PAIRS = 8
_LARGEST_MATRIX = 50


def render_report(run: SavedRun, scores: Scores | None, *, scored_on: str, unscored: str | None) -> str:
    """Without `scores`, `unscored` says why the images could not be had."""
    pairs = [each for each in scores.confusion.most_common() if each[0][0] != each[0][1]] if scores else []
    return _render(
        "recipe_report.html",
        run.folder,
        run.result,
        run=run,
        names=run.card.class_names,
        shape=describe_shape(run.card.input_shape),
        data=run.card.data.path or run.card.data.factory or run.card.data.name or _unnamed_source(run),
        charts=_charts(run),
        scored_on=scored_on,
        unscored=unscored,
        scores=scores,
        pairs=pairs[:_PAIRS],
        matrix=len(run.card.class_names) <= _LARGEST_MATRIX,
        recipe=_recipe(run),
    )


def render_script_report(folder: storage.Folder, result: Result) -> str:
    return _render("script_report.html", folder, result, charts=_script_charts(folder, result))


def _render(template: str, folder: storage.Folder, result: Result, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"percent": percent, "grouped": "{:,.0f}".format, "cost": cost}
    why = explain_folder(folder)
    times = why.rank_times
    return templates.get_template(template).render(
        result=result,
        why=why,
        plot=charts,
        bars=time_bars.make_bars(times, {each.rank for each in why.findings}),
        bars_width=time_bars.WIDTH,
        time_table=time_table(telling_ranks(times, why.findings)) if times else None,
        **values,
    )


def _unnamed_source(run: SavedRun) -> str:
    """Not the URL, which may be signed, in a page that is made to be passed on."""
    return f"the download {run.card.data.sha256[:12]}" if run.card.data.sha256 else "mnist"


def _recipe(run: SavedRun) -> str | None:
    """Only the recipe: the rest of a manifest may hold variables that are not for everyone."""
    if (recipe := run.read_recipe()) is None:
        return None
    recipe.get("data", {}).pop("url", None)
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.dump(masked_recipe(recipe), text)
    return text.getvalue()


def _charts(run: SavedRun) -> list[charts.Chart]:
    rows, steps = storage.read_history(run.folder), run.result.steps
    series = partial(_series, rows)

    def held_out(test: str, validation: str) -> dict[str, list[charts.Point]]:
        return {"validation": series(f"validation_{validation}"), "test": series(test)}

    made = (
        charts.make_chart("Loss", {"training": series("loss")} | held_out("test_loss", "loss"), steps=steps),
        charts.make_chart("Accuracy", held_out("accuracy", "accuracy"), steps=steps, shares=True),
        charts.make_chart("Macro-F1", held_out("macro_f1", "macro_f1"), steps=steps, shares=True),
        charts.make_chart("Learning rate", {"training": series("learning_rate")}, steps=steps),
    )
    return [chart for chart in made if chart]


def _script_charts(folder: storage.Folder, result: Result) -> list[charts.Chart]:
    """One for each number, since nothing says which of them share a scale."""
    rows = storage.read_history(folder)
    logged = defaultdict[str, list[charts.Point]](list)
    for row in rows:
        for name, value in (row.metrics or {}).items():
            logged[name].append((row.step, value))
    steps = max(1, result.steps, *(row.step for row in rows[-1:]))

    def chart(title: str, points: list[charts.Point]) -> charts.Chart | None:
        shares = title == "Accuracy" and all(0 <= value <= 1 for _, value in points)
        return charts.make_chart(title, {"training": points}, steps=steps, shares=shares)

    made = (
        chart("Loss", _series(rows, "loss")),
        chart("Accuracy", _series(rows, "accuracy")),
        *(chart(name, points) for name, points in logged.items()),
        chart("Learning rate", _series(rows, "learning_rate")),
    )
    return [each for each in made if each]


def _series(rows: list[storage.HistoryRow], field: str) -> list[charts.Point]:
    return [(row.step, value) for row in rows if (value := getattr(row, field)) is not None]
