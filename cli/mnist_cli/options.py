"""The flags that several commands have. Those of kubectl may stand before or after the command's name."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_client import Client
from mnist_client.kube.kubectl import Kubectl
from mnist_client.kube.runs import RESOURCE

_NAMES = "--output=jsonpath={.items[*].metadata.name}"
_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_NUMBER = r"\d+(?:\.\d+)?"
_Command = Callable[..., Any]
_F = TypeVar("_F", bound=_Command)


def pass_client(command: _Command) -> _Command:
    """Adds kubectl's flags, and passes the command a client that is aimed by them."""

    @functools.wraps(command)
    def with_client(**options: Any) -> Any:
        flags = click.get_current_context().ensure_object(dict)
        client = Client(**{"as_user" if name == "as" else name: value for name, value in flags.items()})
        return command(client, **options)

    return cluster_options(with_client)


def storage_options(purpose: str) -> Callable[[_Command], _Command]:
    """Adds --claim and the --s3 flags, and passes the command the `storage` that they name."""

    def decorate(command: _Command) -> _Command:
        @click.option("--claim", metavar="NAME", help=f"{purpose}: a claim.")
        @click.option("--s3", "url", metavar="URL", help=f"{purpose}: a storage.s3.url.")
        @click.option("--s3-endpoint", "endpoint", metavar="URL", help="Its storage.s3.endpoint.")
        @click.option("--s3-region", "region", metavar="NAME", help="Its storage.s3.region.")
        @click.option("--s3-secret", "secretName", metavar="NAME", help="Its storage.s3.secretName.")
        @functools.wraps(command)
        def with_storage(*, claim: str | None, **options: Any) -> Any:
            s3 = {name: options.pop(name) for name in ("url", "endpoint", "region", "secretName")}
            if claim and any(s3.values()):
                raise click.UsageError("Give --claim or --s3, not both.")
            if any(s3.values()) and not s3["url"]:
                raise click.UsageError("The --s3-… flags need --s3 URL.")
            storage = {"claimName": claim} if claim else {"s3": s3} if s3["url"] else None
            return command(storage=storage, **options)

        return with_storage

    return decorate


def cluster_options(command: _F) -> _F:
    option = functools.partial(click.option, expose_value=False, callback=_remember)
    contexts = _listed_by("config", "get-contexts", "--output=name")
    namespaces = _listed_by("get", "namespaces", _NAMES)
    for add in (
        option("--as", metavar="USER", help="The user to impersonate."),
        option("--kubeconfig", metavar="FILE", help="The kubeconfig file."),
        option("--context", metavar="NAME", help="The kubeconfig's context.", shell_complete=contexts),
        option("-n", "--namespace", metavar="NAME", help="The namespace.", shell_complete=namespaces),
    ):
        command = add(command)
    return command


def repeated_option(
    flag: str, name: str, metavar: str, parse: Callable[[tuple[str, ...]], Json], text: str
) -> Callable[[_F], _F]:
    """The command gets what `parse` makes of all the flag's values."""
    return click.option(
        flag, name, metavar=metavar, multiple=True, help=text, callback=lambda _, __, values: parse(values)
    )


def seconds(text: str | float) -> float:
    """As kubectl writes it (90s, 5m, 1h30m), or as a number of seconds."""
    if re.fullmatch(rf"({_NUMBER}[hms])+|{_NUMBER}", str(text)):
        parts = re.findall(rf"({_NUMBER})([hms]?)", str(text))
        total = sum(float(number) * _UNITS[unit] for number, unit in parts)
        if 0 < total <= 30 * 24 * 3600:
            return total
    raise click.BadParameter(f"{text!r} is not a duration like 30s or 5m, above 0 and up to 720h.")


def output_option(*formats: str) -> Callable[[_F], _F]:
    return click.option("-o", "--output", type=click.Choice(formats), help="The output format.")


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        # -n=team, which kubectl reads as -n team
        context.ensure_object(dict)[str(option.name)] = value.removeprefix("=")


def _listed_by(*command: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes a word from what this command of kubectl prints."""

    def complete(context: click.Context, _: click.Parameter, start: str) -> list[str]:
        kubectl = Kubectl(context.ensure_object(dict) | {"request-timeout": "3s"})
        try:
            return [name for name in kubectl.run(*command).split() if name.startswith(start)]
        except MnistError:
            return []

    return complete


complete_runs = _listed_by("get", RESOURCE, _NAMES)
