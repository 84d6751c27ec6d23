"""kubectl mnist logs."""

import json
from typing import Any

import click

from mnist_cli.options import complete_runs, output_option, pass_client
from mnist_cli.text import say
from mnist_client import Client


@click.command()
@click.argument("name", shell_complete=complete_runs)
@click.option("-f", "--follow", is_flag=True, help="Go on through restarts, until the run ends.")
@click.option(
    "--worker", "workers", type=click.IntRange(0), multiple=True, metavar="N", help="Only this worker."
)
@click.option("--tail", type=int, default=-1, metavar="N", help="Only the last N lines so far of each pod.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its time.")
@output_option("json")
@pass_client
def logs(client: Client, /, *, name: str, timestamps: bool, output: str | None, **which: Any) -> None:
    """Print the output of all workers, merged by time. Once the pods are gone, what they have stored."""
    for line in client.get(name).lines(**which):
        if output:
            click.echo(json.dumps(vars(line)))
        else:
            say(f"{line.time} {line}" if timestamps and line.time else str(line))
