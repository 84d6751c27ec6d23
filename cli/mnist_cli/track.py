"""kubectl mnist track."""

import click

from mnist_cli.options import complete_runs, pass_client
from mnist_cli.text import say
from mnist_client import Client


@click.command()
@click.argument("name", shell_complete=complete_runs)
@pass_client
def track(client: Client, /, *, name: str) -> None:
    """Send MLflow what it lacks of a run that has ended, and print the run's page."""
    say(client.get(name).track())
