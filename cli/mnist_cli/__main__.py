"""kubectl-mnist, and the program that kubectl asks for its completions."""

import signal
import sys
from types import FrameType
from typing import NoReturn

import click
from click.shell_completion import ShellComplete

from mnist_api.errors import MnistError
from mnist_cli.check import check
from mnist_cli.compare import compare
from mnist_cli.delete import delete, prune
from mnist_cli.fetch import fetch
from mnist_cli.logs import logs
from mnist_cli.options import cluster_options
from mnist_cli.profile import profile
from mnist_cli.stacks import stacks
from mnist_cli.submit import submit
from mnist_cli.track import track
from mnist_cli.watch import watch
from mnist_cli.why import why
from mnist_client.messages import tell

_NAME = "kubectl mnist"
_FILES, _NO_FILES = 0, 4  # cobra's directives for the shell


@click.group(
    commands=[submit, watch, logs, why, stacks, profile, fetch, compare, track, delete, prune, check],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="mnist-operator", prog_name="kubectl-mnist")
@cluster_options
def plugin() -> None:
    """Train on a cluster that runs mnist-operator, and check its nodes."""


def run(arguments: list[str]) -> int:
    """Returns the exit code."""
    try:
        return int(plugin.main(arguments, _NAME, standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else _NAME
        tell(f"error: {error.format_message()} See `{command} --help`.")
        return 2
    except MnistError as error:
        tell(f"error: {error}")
        return 1
    except click.Abort:
        return 130


def main() -> NoReturn:
    # As Ctrl-C does, so that a cancelled CI job or a closed terminal leaves no pods behind.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _leave)
    sys.exit(run(sys.argv[1:]))


def _leave(number: int, _: FrameType | None) -> NoReturn:
    sys.exit(128 + number)


def complete() -> None:
    *words, start = sys.argv[1:] or [""]
    items = ShellComplete(plugin, {}, _NAME, "").get_completions(words, start)
    for item in items:
        if item.type == "plain":
            click.echo(f"{item.value}\t{item.help}" if item.help else item.value)
    click.echo(f":{_FILES if any(item.type != 'plain' for item in items) else _NO_FILES}")


if __name__ == "__main__":
    main()
