"""kubectl mnist watch."""

import sys

import click

from mnist_api.masking import masked_resource
from mnist_cli.options import complete_runs, output_option, pass_client
from mnist_cli.text import as_one_document, say_json
from mnist_client import Client, Run, Sweep
from mnist_client.kube.runs import OUTAGE_SECONDS
from mnist_client.messages import tell
from mnist_client.sweep import runs_of


@click.command()
@click.argument("name", shell_complete=complete_runs)
@output_option("json")
@pass_client
def watch(client: Client, /, *, name: str, output: str | None) -> int:
    """Follow a run or a sweep to its end, and exit 1 if a run fails.

    Ctrl-C ends the watching and not the run. With -o json, the finished resource is printed.
    """
    return watch_to_the_end(client.find(name), output=output)


def watch_to_the_end(watched: Run | Sweep, *, output: str | None) -> int:
    name, hint, is_sweep = watched.name, watched.backend.hint, isinstance(watched, Sweep)
    try:
        watched.wait(check=False, progress=sys.stderr if output else sys.stdout, outage=OUTAGE_SECONDS)
    except KeyboardInterrupt:
        tell(f"The {'sweep' if is_sweep else 'run'} goes on. To watch it again: {hint('watch', name)}")
        return 130
    runs = runs_of(watched)
    if output == "json":
        resources = [masked_resource(run.last_seen.resource) for run in runs]
        say_json(as_one_document(resources, is_list=is_sweep))
    if is_sweep:
        tell(f"To see the results: {hint('compare', name)}")
    elif not runs[0].result:
        tell(f"To see why: {hint('why', name)}")
        tell(f"To see the workers' output: {hint('logs', name)}")
    elif runs[0].status.storage:
        tell(f"To get {'its files' if 'script' in runs[0].spec else 'the model'}: {hint('fetch', name)}")
    return 0 if all(run.status.phase == "Succeeded" for run in runs) else 1
