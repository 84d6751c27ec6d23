"""kubectl mnist compare."""

import json
import shlex
from typing import Any

import click

from mnist_api.terminal import table
from mnist_api.worker import one_line
from mnist_cli.options import complete_runs, output_option, pass_client
from mnist_cli.text import say, say_json
from mnist_client import Client
from mnist_client.comparison import LOGGED, Entry, differing_paths, is_high_good

# The field of the result, its column, and its format.
_RESULTS = (
    ("validationAccuracy", "VALIDATION", "{:.2%}"),
    ("accuracy", "ACCURACY", "{:.2%}"),
    ("testLoss", "TEST-LOSS", "{:.4f}"),
    ("trainSeconds", "TIME", "{:.1f}s"),
    ("samplesPerSecond", "IMAGES/S", "{:,.0f}"),
    ("weightsSha256", "WEIGHTS", "{:.8}"),
)
_OF_SCRIPTS = (("trainLoss", "LOSS", "{:.4g}"), ("steps", "STEPS", "{:d}"))
_WIDEST_VALUE = 32


@click.command()
@click.argument("names", nargs=-1, metavar="[RUN | SWEEP | ./FOLDER]...", shell_complete=complete_runs)
@click.option(
    "-l", "--selector", default="", metavar="LABELS", help="Compare the runs that have these labels."
)
@click.option(
    "--sort-by", metavar="COLUMN", help="A figure or a field. The best comes first, else the lowest."
)
@click.option("--reverse", is_flag=True, help="Sort the other way round.")
@output_option("json", "wide")
@pass_client
def compare(
    client: Client, /, *, names: tuple[str, ...], reverse: bool, output: str | None, **which: Any
) -> None:
    """Show the fields in which runs differ, and their results.

    Without arguments, all runs of the namespace. A name with a / in it is a saved run's folder.
    """
    sort_by = which["sort_by"]
    highest = bool(sort_by and is_high_good(sort_by)) != reverse
    entries = client.entries(*names, highest=highest, **which)
    entries = entries[::-1] if reverse and not sort_by else entries
    paths = differing_paths(entries)
    if output == "json":
        say_json({"runs": [_as_json(entry, paths) for entry in entries]})
    else:
        say(*_table(entries, paths, wide=output == "wide"))


def _as_json(entry: Entry, paths: list[str]) -> dict[str, Any]:
    fields = {path: entry.value(path) for path in paths}
    return {"name": entry.name, "phase": entry.phase, "fields": fields, "result": entry.result}


def _table(entries: list[Entry], paths: list[str], *, wide: bool) -> list[str]:
    columns = _result_columns(entries)
    rows = []
    for entry in entries:
        fields = [_cell(path, entry.value(path), whole=wide) for path in paths]
        figures = [_figure(entry.figure(key), form) for key, _, form in columns]
        rows.append([entry.name, *fields, entry.phase, *figures])
    titles = paths if wide else [_shortest(path, paths) for path in paths]
    return table(["NAME", *titles, "PHASE", *(title for _, title, _ in columns)], rows)


def _result_columns(entries: list[Entry]) -> list[tuple[str, str, str]]:
    """With a script among the runs, each logged number has a column, under the name that it was given."""
    if not any("script.command" in entry.fields for entry in entries):
        return list(_RESULTS)
    names = dict.fromkeys(name for entry in entries for name in entry.logged)
    usual = [(key, title.replace("IMAGES", "SAMPLES"), form) for key, title, form in _RESULTS]
    return [*_OF_SCRIPTS, *((LOGGED + name, one_line(name), "{:.4g}") for name in names), *usual]


def _shortest(path: str, paths: list[str]) -> str:
    """The last part, with its parent where that alone would not do."""
    parts = path.removeprefix("recipe.").split(".")
    vague = parts[-1] in ("name", "path", "url", "size", "none", "cpu", "memory", "factory")
    if "\\" in path or sum(other.rpartition(".")[2] == parts[-1] for other in paths) > 1:
        return ".".join(parts)
    return ".".join(parts[-2:] if vague else parts[-1:])


def _cell(path: str, value: Any, *, whole: bool) -> str | None:
    if value is None:
        return None
    if path == "script.command" and isinstance(value, list):
        value = shlex.join(map(str, value))
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    half = _WIDEST_VALUE // 2
    return text if whole or len(text) <= _WIDEST_VALUE else f"{text[: half - 1]}…{text[-half:]}"


def _figure(value: Any, form: str) -> str | None:
    try:
        return form.format(value)
    except (TypeError, ValueError):
        return None
