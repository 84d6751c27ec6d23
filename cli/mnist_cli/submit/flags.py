"""The flags that each set one field, which `mnist_api.flags` defines."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from mnist_api.flags import FLAGS

_F = TypeVar("_F", bound=Callable[..., Any])


def field_options(command: _F) -> _F:
    for flag in reversed(FLAGS):
        options: dict[str, Any] = {"metavar": flag.metavar}
        if flag.name == "pretrained":
            options = {"metavar": "[FILE]", "is_flag": False, "flag_value": "true"}
        command = click.option(f"--{flag.name}", type=flag.kind, help=flag.help, **options)(command)
    return command
