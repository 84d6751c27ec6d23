"""kubectl mnist delete and prune, which show what they will delete and ask first."""

import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import click

from mnist_api.model import Json
from mnist_api.terminal import table
from mnist_cli.options import complete_runs, output_option, pass_client, storage_options
from mnist_cli.text import say, say_json
from mnist_client import Client, Deletion, MnistError
from mnist_client.messages import count, tell

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def _asking(command: Callable[..., Any]) -> Callable[..., Any]:
    command = output_option("json")(command)
    command = click.option("--dry-run", is_flag=True, help="Only show what would be deleted.")(command)
    return click.option("-y", "--yes", is_flag=True, help="Do not ask.")(command)


@click.command()
@click.argument("names", nargs=-1, metavar="[RUN | SWEEP]...", shell_complete=complete_runs)
@click.option(
    "-l", "--selector", default="", metavar="LABELS", help="Delete the runs that have these labels."
)
@click.option(
    "--files", is_flag=True, help="Their models and other files too, and the claims and code only they use."
)
@_asking
@pass_client
def delete(client: Client, /, *, names: tuple[str, ...], selector: str, files: bool, **asking: Any) -> int:
    """Delete runs and sweeps. Their files stay, unless --files is given."""
    if not names and not selector:
        raise click.UsageError("Name a run or a sweep, or give -l.")
    return _carry_out(client.deletion(*names, selector=selector, files=files), **asking)


@click.command()
@storage_options("Also look for uploads in")
@_asking
@pass_client
def prune(client: Client, /, *, storage: Json | None, **asking: Any) -> int:
    """Delete the claims, uploads and ConfigMaps that no run uses."""
    unused = client.unused(storage)
    if unused.kept:
        tell("These claims stay with runs that have ended, until `kubectl mnist delete RUN --files`:")
        rows = [(each.name, each.size, _age(each.created), each.note) for each in unused.kept]
        for line in table(["CLAIM", "SIZE", "AGE", "RUNS"], rows):
            tell(line)
    return _carry_out(unused, **asking)


def _age(created: str) -> str:
    if not created:
        return ""
    seconds = max(0, int((datetime.now(UTC) - datetime.fromisoformat(created)).total_seconds()))
    unit, length = next(each for each in _UNITS if seconds >= 2 * each[1] or each[1] == 1)
    return f"{seconds // length}{unit}"


def _carry_out(deletion: Deletion, *, yes: bool, dry_run: bool, output: str | None) -> int:
    if output:
        say_json({"items": [vars(each) for each in deletion.items]})
    if not deletion.items:
        tell("There is nothing to delete.")
        return 0
    if not output:
        rows = [(each.kind, each.name, each.size, _age(each.created), each.note) for each in deletion.items]
        say(*table(["KIND", "NAME", "SIZE", "AGE", "NOTE"], rows))
    if dry_run:
        return 0
    if not yes and not _agrees(f"Delete {count(len(deletion.items), 'item')}? [y/N] "):
        tell("Nothing was deleted.")
        return 1
    deletion.delete()
    tell("Deleted.")
    return 0


def _agrees(question: str) -> bool:
    click.echo(question, nl=False, err=True)
    if not (answer := sys.stdin.readline()):
        click.echo(err=True)
        raise MnistError("nobody has answered, so nothing was deleted: pass --yes")
    return answer.strip().lower() in ("y", "yes")
