"""What a sweep varies: fields of the spec, or arguments of a script."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mnist_api.errors import MnistError
from mnist_api.fields import assign, parse_value, within_spec
from mnist_api.flags import FLAGS, Flag, apply_flags
from mnist_api.model import Json
from mnist_api.spec import Spec
from mnist_client.submit.options import plain

MOST_RUNS = 256
# These decide what is uploaded, and where to, which the runs of a sweep have in common.
_SHARED = (
    "storage",
    "script.code",
    "recipe.code",
    "claim",
    "dataset",
    "pretrained",
    "init-from",
    "resume-from",
)
_NUMBER_OR_SWITCH = re.compile(r"true|false|[-+]?(0|[1-9]\d*)?(\.\d+)?(?<=\d)(e[-+]?\d+)?")
_FIELDS = {field.alias for field in Spec.model_fields.values()}
_FLAGS = {spelling: flag for flag in FLAGS for spelling in (flag.name, flag.keyword)}


def parse_grid(texts: Iterable[str]) -> dict[str, list[str]]:
    """From --sweep. The values stay as typed until it is known what they are for."""
    grid: dict[str, list[str]] = {}
    for text in texts:
        path, equals, values = text.partition("=")
        if not path or not equals:
            raise MnistError(f"--sweep {text} is not PATH=A,B: write it like --sweep recipe.epochs=1,2")
        if (path := path.strip()) in grid:
            raise MnistError(f"--sweep names {path} twice: list all its values in one")
        grid[path] = [Typed(each) for each in _split(values.strip())]
        if "" in (grid[path] or [""]):
            raise MnistError(f"--sweep {text} has an empty value: list them without spaces, as in {path}=1,2")
    return grid


class Typed(str):
    """A value from a command line: YAML in a field, and text in a script's command."""


def combinations(grid: Mapping[str, Iterable[Any]]) -> list[Json]:
    lists = {}
    for path, values in grid.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise MnistError(f"a sweep needs a list of values for {path}: write it like [{values!r}]")
        lists[path] = list(itertools.islice(values, MOST_RUNS + 1))
    if not lists or not all(lists.values()):
        raise MnistError("the sweep has nothing to vary: give each path at least one value")
    if (size := math.prod(map(len, lists.values()))) > MOST_RUNS:
        raise MnistError(f"the sweep has {size:,} runs or more, and may have {MOST_RUNS}: vary less")
    for path, values in lists.items():
        if len(set(map(repr, values))) < len(values):
            raise MnistError(f"the sweep has a value of {path} twice: remove one")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def vary(spec: Json, values: Json) -> Json:
    """Changes `spec`. Returns the values as they were understood."""
    return {path: _set(spec, within_spec(path), value) for path, value in values.items()}


def _set(spec: Json, path: str, value: Any) -> Any:
    command = (spec.get("script") or {}).get("command")
    is_field, flag = path.partition(".")[0] in _FIELDS, _FLAGS.get(path.removeprefix("--"))
    if command and path.startswith("script.command."):
        assign(spec, path, str(value))
        return _understood(value)
    is_argument = path.startswith("-") or not flag or flag.is_for_recipe
    if command and not is_field and (is_argument or _places(command, path)):
        _set_argument(command, path, _understood(value) if str(value) in ("true", "false") else value)
        return _understood(value)
    if f"{flag.name if flag else path}.".startswith(tuple(f"{each}." for each in _SHARED)):
        raise MnistError(f"the runs of a sweep share their {path}: submit a sweep for each")
    value = parse_value(value, f"--sweep {path}") if isinstance(value, Typed) else plain(value)
    if flag and not is_field:
        _set_flag(spec, flag, value)
    else:
        assign(spec, path, value)
    return value


def _set_flag(spec: Json, flag: Flag, value: Any) -> None:
    if value is None:
        assign(spec, flag.field, None)
    apply_flags(spec, {flag.keyword: value})
    if flag.name == "momentum" and value == 0:  # with the optimizer that the other values choose
        apply_flags(spec, {"momentum": 0.5})
        assign(spec, flag.field, 0)


def _understood(value: Any) -> Any:
    """A typed number is a number in tables, though the script gets it as it was typed."""
    if isinstance(value, Typed) and _NUMBER_OR_SWITCH.fullmatch(value):
        return parse_value(value, "--sweep")
    return plain(value)


def _script_place(command: list[str]) -> int:
    """The words up to the script's or the module's name are Python's own."""
    if not re.fullmatch(r"(.*/)?(python[\d.]*|bash|sh)", command[0]):
        return 0
    place = next((place for place, word in enumerate(command) if place and not word.startswith("-")), 0)
    if command[0].endswith("sh") and any("c" in word for word in command[1:place]):
        raise MnistError("the script's arguments are inside a shell's text: give the command without sh -c")
    return place


def _places(command: list[str], name: str) -> list[int]:
    spellings = [name] if name.startswith("-") else [f"--{name}", name]
    arguments = list(enumerate(command))[_script_place(command) + 1 :]
    options = [(place, word) for place, word in arguments if word.startswith("-") or "=" in word]
    return [place for place, word in options if word.partition("=")[0] in spellings]


def _set_argument(command: list[str], name: str, value: Any) -> None:
    """Where the command has it, else at the end. None removes it, and so does False a bare switch."""
    if isinstance(value, list | tuple | dict):
        raise MnistError(f"a value of {name} is one word of the command: give text or numbers, not {value!r}")
    if places := _places(command, name):
        _replace_argument(command, places[-1], value)
    elif not name.startswith("-"):
        raise MnistError(f"{name} is no field, and not in the command: to add it there, sweep --{name}")
    elif value is True:
        command.append(name)
    elif value is not None and value is not False:
        command += [name, str(value)]


def _replace_argument(command: list[str], place: int, value: Any) -> None:
    is_switch, following = isinstance(value, bool), "".join(command[place + 1 : place + 2])
    word = str(value).lower() if is_switch else str(value)
    name, equals, _ = command[place].partition("=")
    if equals:
        command[place : place + 1] = [] if value is None else [f"{name}={word}"]
    elif following.lower() in ("true", "false") if is_switch else not re.match(r"$|--?[A-Za-z]", following):
        command[place : place + 2] = [] if value is None else [name, word]
    elif value is None or value is False:
        del command[place]
    elif not is_switch:
        command.insert(place + 1, word)


def _split(text: str) -> list[str]:
    """At the commas outside brackets and double quotes."""
    values: list[str] = []
    has_brackets = re.search(r"[\[{]", text)
    pieces = text.split(",") if has_brackets else next(csv.reader([text], skipinitialspace=True), [""])
    for piece in pieces:
        if values and sum(map(values[-1].count, "[{")) > sum(map(values[-1].count, "]}")):
            values[-1] += f",{piece}"
        else:
            values.append(piece.strip())
    return values
