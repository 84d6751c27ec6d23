"""kubectl mnist fetch."""

from pathlib import Path
from typing import Any

import click

from mnist_cli.options import complete_runs, output_option, pass_client, seconds, storage_options
from mnist_cli.text import say, say_json
from mnist_client import Client


@click.command()
@click.argument("name", shell_complete=complete_runs)
@click.option(
    "--to", type=click.Path(path_type=Path), metavar="DIR", help="The folder to make.  [default: ./NAME]"
)
@click.option("--overwrite", is_flag=True, help="Replace the run that this folder holds.")
@click.option("--all", "everything", is_flag=True, help="The checkpoints too, and of an unfinished run too.")
@storage_options("Where a deleted run was")
@click.option("--folder", metavar="PATH", help="Its status.storage.folder, if several runs had the name.")
@click.option("--image", metavar="NAME", help="The trainer image that reads the storage.")
@click.option(
    "--timeout", type=seconds, default="5m", show_default=True, metavar="TIME", help="For that pod to start."
)
@output_option("json")
@pass_client
def fetch(client: Client, /, *, name: str, to: Path | None, output: str | None, **options: Any) -> None:
    """Copy a run's model or a script's files, with the result and history, to this machine.

    It also works once the pods or the run itself are gone.
    """
    target = to or Path(name)
    files = client.fetch(name, target, **options)
    if output:
        say_json({"folder": str(target), "files": files})
    else:
        entries = dict.fromkeys("".join(file.partition("/")[:2]) for file in files)
        say(f"{name} is in {target}: {', '.join(entries)}")
