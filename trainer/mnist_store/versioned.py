"""Reads the JSON files at the top of a run's folder, each of which states its formatVersion."""

import json
from typing import TypeVar

from mnist_api.model import Record
from mnist_store.folder import refused

_R = TypeVar("_R", bound=Record)


def decode_versioned(kind: type[_R], content: bytes, *, where: str, newest: int, if_damaged: str) -> _R:
    """`if_damaged` is the rest of a sentence that begins with `where`."""
    try:
        fields = json.loads(content)
        if fields["formatVersion"] > newest:
            raise refused(f"{where} has a newer format: use the trainer that wrote it")
        # A later trainer may add fields within a format, also to the parts that come from the spec.
        return kind.model_validate(fields, extra="ignore")
    except (ValueError, KeyError, TypeError):
        raise refused(f"{where} {if_damaged}") from None
