"""kubectl mnist why."""

import click

from mnist_cli.options import complete_runs, output_option, pass_client
from mnist_cli.text import say_json
from mnist_client import Client


@click.command()
@click.argument("name", shell_complete=complete_runs)
@output_option("json")
@pass_client
def why(client: Client, /, *, name: str, output: str | None) -> None:
    """Say why a run is slow, waits or has failed, and where each rank's time goes."""
    answer = client.backend.why(client.backend.get(name))
    if output:
        say_json(answer.to_json())
    else:
        click.echo(str(answer))
