"""kubectl mnist profile."""

from pathlib import Path
from typing import Any

import click

from mnist_api.names import MOST_PROFILED_STEPS
from mnist_cli.options import complete_runs, output_option, pass_client
from mnist_cli.text import say, say_json
from mnist_client import Client
from mnist_client.backends.cluster import ClusterBackend
from mnist_client.messages import tell, warn
from mnist_client.profile import take_profile


@click.command()
@click.argument("name", shell_complete=complete_runs)
@click.option(
    "--steps",
    type=click.IntRange(1, MOST_PROFILED_STEPS),
    default=5,
    show_default=True,
    metavar="N",
    help="How many steps to record.",
)
@click.option(
    "--rank",
    "ranks",
    type=click.IntRange(0),
    multiple=True,
    metavar="R",
    help="A rank to record. Repeat it for more.  [default: 0, and those that findings name]",
)
@click.option(
    "--to",
    type=click.Path(path_type=Path),
    default=".",
    metavar="DIR",
    help="The folder for the traces. No file in it is replaced.  [default: this one]",
)
@output_option("json")
@pass_client
def profile(client: Client, /, *, name: str, output: str | None, **options: Any) -> int:
    """Record a run's next steps with torch's profiler, and fetch a trace for each rank.

    The run goes on. It exits 1 if a rank gives no trace.
    """
    assert isinstance(client.backend, ClusterBackend)
    taken = take_profile(client.backend.cluster, name, **options)
    for rank, why in taken.unanswered.items():
        warn(f"rank {rank} gave no trace: {why}")
    if output:
        traces = [{"rank": rank, "file": str(file)} for rank, file in taken.files.items()]
        say_json({"traces": traces, "unansweredRanks": sorted(taken.unanswered)})
    else:
        say(*(f"rank {rank}: {file}" for rank, file in taken.files.items()))
        tell("To see a trace, open its file as it is in https://ui.perfetto.dev or chrome://tracing")
    return 1 if taken.unanswered else 0
