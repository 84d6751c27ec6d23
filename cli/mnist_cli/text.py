"""Plain output."""

import json

import click

from mnist_api.model import Json
from mnist_api.terminal import printable


def say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def say_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def as_one_document(resources: list[Json], *, is_list: bool) -> Json:
    return {"apiVersion": "v1", "kind": "List", "items": resources} if is_list else resources[0]
