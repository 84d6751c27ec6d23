"""Plain output."""

import json
from collections.abc import Iterable, Sequence

import click
from rich.cells import cell_len

from mnist_api.model import Json
from mnist_api.worker import one_line
from mnist_client.messages import printable


def say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def say_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def as_one_document(resources: list[Json], *, is_list: bool) -> Json:
    return {"apiVersion": "v1", "kind": "List", "items": resources} if is_list else resources[0]


def table(header: Sequence[str], rows: Iterable[Sequence[str | None]]) -> list[str]:
    """As kubectl prints one: never cut or wrapped. A column with nothing in it is left out."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        if any(cells):
            column = [title, *(one_line(cell or "-") for cell in cells)]
            width = max(map(cell_len, column))
            columns.append([cell + " " * (width - cell_len(cell)) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
