"""A spec's fields by their dotted paths, as --set takes them and compare shows them."""

import re
from collections.abc import Iterable
from typing import Any

from mnist_api.documents import DocumentError, parse_documents
from mnist_api.errors import MnistError
from mnist_api.model import Json


def parse_assignment(text: str) -> tuple[str, Any]:
    """The value is YAML, so it means what it would in a manifest."""
    path, equals, value = text.partition("=")
    if not path or not equals:
        raise MnistError(f"--set {text} is not PATH=VALUE: write it like --set recipe.epochs=5")
    return within_spec(path), parse_value(value, f"--set {path}")


def parse_assignments(texts: Iterable[str]) -> Json:
    """In the order in which they take effect: a path that comes again counts where it comes last."""
    fields: Json = {}
    for path, value in map(parse_assignment, texts):
        fields.pop(path, None)
        fields[path] = value
    return fields


def parse_value(text: str, where: str) -> Any:
    try:
        documents = parse_documents(text)
    except DocumentError as error:
        raise MnistError(f"{where}: the value is {error}; put it in quotes if it is text") from None
    return documents[0] if documents else text


def within_spec(path: str) -> str:
    return path.removeprefix(".").removeprefix("spec.")


def assign(spec: Json, path: str, value: Any) -> None:
    """None removes the field. A number in the path is a place in a list, and `\\.` is a dot in a key."""
    *parents, last = [part.replace("\\.", ".") for part in re.split(r"(?<!\\)\.", path)]
    holder: Any = spec
    for part in parents:
        key = _key(holder, part, path)
        if isinstance(holder, dict) and holder.get(key) is None:
            if value is None:
                return
            holder[key] = {}
        holder = holder[key]
    key = _key(holder, last, path)
    holder[key] = value
    if value is None:
        del holder[key]


def flatten(fields: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in fields.items():
        path = prefix + key.replace(".", "\\.")
        flat |= flatten(value, f"{path}.") if isinstance(value, dict) and value else {path: value}
    return flat


def _key(holder: Any, part: str, path: str) -> Any:
    if isinstance(holder, dict):
        return part
    if not isinstance(holder, list):
        raise MnistError(f"cannot set {path}: {holder!r} has no field {part}, so end the path before that")
    if not part.isdecimal() or int(part) >= len(holder):
        raise MnistError(f"cannot set {path}: the list has no item {part} (from 0), so set the whole list")
    return int(part)
