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
_LISTINGS = {
    "namespace": ("get", "namespaces", _NAMES),
    "context": ("config", "get-contexts", "--output=name"),
}
_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_NUMBER = r"\d+(?:\.\d+)?"
_F = TypeVar("_F", bound=Callable[..., Any])


def pass_client(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds kubectl's flags, and passes the command a client that is aimed by them."""

    @functools.wraps(command)
    def with_client(**options: Any) -> Any:
        flags = click.get_current_context().ensure_object(dict)
        client = Client(**{"as_user" if name == "as" else name: value for name, value in flags.items()})
        return command(client, **options)

    return cluster_options(with_client)


def storage_options(purpose: str) -> Callable[[_F], _F]:
    """`stated_storage` reads them."""

    def decorate(command: _F) -> _F:
        for names, metavar, text in (
            (["--s3-secret", "secret"], "NAME", "Its storage.s3.secretName."),
            (["--s3-region", "region"], "NAME", "Its storage.s3.region."),
            (["--s3-endpoint", "endpoint"], "URL", "Its storage.s3.endpoint."),
            (["--s3", "url"], "URL", f"{purpose}: a storage.s3.url."),
            (["--claim"], "NAME", f"{purpose}: a claim."),
        ):
            command = click.option(*names, metavar=metavar, help=text)(command)
        return command

    return decorate


def stated_storage(options: Json) -> Json | None:
    """Takes them out of `options`."""
    claim, secret = options.pop("claim"), options.pop("secret")
    s3 = {name: options.pop(name) for name in ("url", "endpoint", "region")} | {"secretName": secret}
    if claim and any(s3.values()):
        raise click.UsageError("Give --claim or --s3, not both.")
    if any(s3.values()) and not s3["url"]:
        raise click.UsageError("The --s3-… flags need --s3 URL.")
    return {"claimName": claim} if claim else {"s3": s3} if s3["url"] else None


def cluster_options(command: _F) -> _F:
    for names, metavar, text in (
        (["--as"], "USER", "The user to impersonate."),
        (["--kubeconfig"], "FILE", "The kubeconfig file."),
        (["--context"], "NAME", "The kubeconfig's context."),
        (["-n", "--namespace"], "NAME", "The namespace."),
    ):
        option = click.option(
            *names, metavar=metavar, help=text, expose_value=False, callback=_remember, shell_complete=_values
        )
        command = option(command)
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


def complete_runs(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    return _complete(context, start, "get", RESOURCE, _NAMES)


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        # -n=team, which kubectl reads as -n team
        context.ensure_object(dict)[str(option.name)] = value.removeprefix("=")


def _values(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    command = _LISTINGS.get(str(option.name))
    return _complete(context, start, *command) if command else []


def _complete(context: click.Context, start: str, *command: str) -> list[str]:
    kubectl = Kubectl(context.ensure_object(dict) | {"request-timeout": "3s"})
    try:
        return [name for name in kubectl.run(*command).split() if name.startswith(start)]
    except MnistError:
        return []
