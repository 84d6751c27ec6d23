"""The command line, and how its flags override a manifest."""

import argparse
import os
from pathlib import Path
from typing import Any, NoReturn

from mnist_api.errors import MnistError
from mnist_api.failure import invalid_config
from mnist_api.fields import assign, parse_assignment
from mnist_api.flags import FLAGS, SET_HELP, apply_flags, recipe_flag_refusal, refuse_recipe_flags
from mnist_api.labels import LABEL_HELP, labels_of_flags
from mnist_api.manifest import parse_spec
from mnist_api.names import DATA_DIR_VARIABLE
from mnist_api.spec import Spec
from mnist_trainer.data.source import local_source
from mnist_trainer.launchers.script_flags import add_script_flags, is_remote, read_deepspeed_config, translate

_RECIPE_FLAGS_OF_SCRIPTS = ("batch_size", "test_batch_size", "log_interval", "save_model", "deepspeed_config")


class Parser(argparse.ArgumentParser):
    """Refuses in one line, where argparse would print the usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise invalid_config(f"{message}: see {self.prog} --help")


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    default, text = os.environ.get(DATA_DIR_VARIABLE) or None, f"MNIST's folder (or set {DATA_DIR_VARIABLE})"
    parser.add_argument("--data", type=Path, default=default, metavar="DIR", help=text)


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="mnist-train",
        usage="%(prog)s [flags] [-- COMMAND...]",
        description="Trains a MnistTraining on this machine, or as one worker or rank under a launcher. "
        "With a COMMAND, such as python train.py, it runs that once for each rank in place of a recipe.",
        epilog="For a finished run: mnist-train evaluate RUN, predict RUN IMAGE..., report RUN, export RUN, "
        "track RUN. For a run that is slow or has failed: mnist-train why RUN. "
        "Before a long run of a script: mnist-train verify -- COMMAND.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-f", "--file", type=Path, help="a MnistTraining manifest; flags override it")
    add_data_flag(parser)
    add("--output", metavar="DIR", help="the run's folder, resumed if unfinished (default: new, under runs/)")
    add("--overwrite", action="store_true", help="replace the run in the output folder")
    add("--metrics-port", type=_port, metavar="PORT", help="serve /metrics and /progress; 0 picks a port")
    add("--report", type=Path, metavar="FILE", help="write how the run ended to this file, as JSON")
    text = "with --remote, your project's folder or a file to send"
    add("--code", type=Path, action="append", default=[], metavar="PATH", help=text)
    fields = parser.add_argument_group("fields of the manifest")
    for flag in FLAGS:
        options: dict[str, Any] = {"nargs": "?", "const": True} if flag.name == "pretrained" else {}
        fields.add_argument(f"--{flag.name}", type=flag.kind, metavar=flag.metavar, help=flag.help, **options)
    fields.add_argument("--set", action="append", default=[], metavar="PATH=VALUE", help=SET_HELP)
    fields.add_argument("--label", action="append", default=[], metavar="KEY=VALUE", help=LABEL_HELP)
    add_script_flags(parser)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, strays = parser.parse_known_args(arguments[:end])
    if strays:
        hint = "" if strays[0].startswith("-") else " (a script's command goes after --)"
        parser.error(f"unrecognized arguments: {' '.join(strays)}{hint}")
    if (flags.code or flags.include) and not is_remote(flags):
        flag_name = "--code" if flags.code else "--include"
        parser.error(f"{flag_name} is for --remote, as a local run finds its code in the current folder")
    flags.command = arguments[end + 1 :]
    if end < len(arguments) and not flags.command:
        parser.error("no command follows --")
    try:
        flags.labels = labels_of_flags(flags.label)
    except MnistError as error:
        raise invalid_config(str(error)) from None
    return flags


def override(spec: Spec, flags: argparse.Namespace, *, world_size: int | None = None) -> Spec:
    """The outcome is validated like a manifest. `world_size` is a launcher's, which replaces the spec's."""
    values = spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    given = vars(flags) | {"dataset": None if flags.dataset is None else local_source(flags.dataset)}
    try:
        if flags.command:
            assign(values, "script.command", flags.command)
        if values.get("script"):
            refuse_recipe_flags(given)
            for name in filter(given.get, _RECIPE_FLAGS_OF_SCRIPTS):
                raise recipe_flag_refusal(f"--{name.replace('_', '-')}")
        read_deepspeed_config(values, flags)
        apply_flags(values, given)
        for assignment in flags.set:
            assign(values, *parse_assignment(assignment))
        parse_spec({"recipe": values.get("recipe")})  # --set may have made it no mapping
        translate(values, flags, world_size=world_size)
        return parse_spec(values)
    except MnistError as error:
        raise invalid_config(str(error)) from None


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
