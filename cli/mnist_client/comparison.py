"""How runs differ, and their order by a figure."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mnist_api.errors import MnistError
from mnist_api.fields import flatten
from mnist_api.manifest import ManifestError, parse_spec, read_manifest
from mnist_api.masking import Secrets, masked_spec
from mnist_api.model import Json
from mnist_api.names import MANIFEST_FILE, RESULT_FILE, SWEEP_LABEL
from mnist_api.result import Result
from mnist_api.urls import without_secrets
from mnist_client.kube.runs import RunResource
from mnist_client.messages import suggestion

LOGGED = "metrics."
_DATA_URL = "recipe.data.url"
# The headings of `kubectl mnist compare` that are no field's name.
_HEADINGS = {
    "validation": "validation_accuracy",
    "loss": "train_loss",
    "time": "train_seconds",
    "images/s": "samples_per_second",
    "samples/s": "samples_per_second",
}
_FIGURES = {
    name: str(each.alias)
    for name, each in Result.model_fields.items()
    if name not in ("format_version", "metrics", "lost_seconds", "resume", "findings")
}
_HIGH_IS_GOOD = re.compile(r"accuracy|(^|_)acc($|_)|f1|persecond|goodput")
_LOW_IS_GOOD = re.compile(r"loss|perplexity|error|seconds")


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    phase: str | None
    fields: Json
    result: Json
    sweep: str | None = None
    swept: Json = field(default_factory=dict)

    @property
    def logged(self) -> Json:
        metrics = self.result.get("metrics")
        return metrics if isinstance(metrics, dict) else {}

    def figure(self, key: str) -> Any:
        return self.logged.get(key.removeprefix(LOGGED)) if key.startswith(LOGGED) else self.result.get(key)

    def value(self, path: str) -> Any:
        return self.swept.get(path, self.fields.get(path))

    def row(self, paths: Sequence[str]) -> Json:
        """Flat, with Python's names for the figures."""
        figures = {name: self.result[alias] for name, alias in _FIGURES.items() if alias in self.result}
        own = {"name": self.name, "phase": self.phase}
        return own | {path: self.value(path) for path in paths} | figures | self.logged | own


def of_run(run: RunResource) -> Entry:
    try:
        spec = parse_spec(run.spec).to_json()  # so that DDP and ddp are the same
    except ManifestError:  # the cluster is newer than this client
        spec = run.spec
    return Entry(
        name=run.name,
        phase=run.status.phase,
        fields=_fields(spec),
        result=run.raw_status.get("result") or {},
        sweep=run.labels.get(SWEEP_LABEL),
        swept=Secrets.of(spec).mask_json(run.swept),
    )


def of_folder(name: str) -> Entry:
    spec, file = read_manifest(Path(name, MANIFEST_FILE)).spec, Path(name, RESULT_FILE)
    try:
        result = dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError):
        raise MnistError(f"{file} is not a run's result: fetch the run again") from None
    phase = "Saved" if result else "Unfinished"
    return Entry(name=name, phase=phase, fields=_fields(spec.to_json()), result=result)


def _fields(spec: Json) -> Json:
    """Another secret is no difference, and other data has another sha256."""
    fields = flatten(masked_spec(spec))
    if url := fields.get(_DATA_URL):
        fields[_DATA_URL] = without_secrets(url)
    return fields


def differing_paths(entries: list[Entry]) -> list[str]:
    """The runs of one sweep differ in what it varies."""
    if len({(entry.sweep, *entry.swept) for entry in entries}) == 1 and entries[0].swept:
        return list(entries[0].swept)
    paths = dict.fromkeys(path for entry in entries for path in entry.fields)
    # An empty mapping is no difference where another run has fields in it: those are.
    leaves = [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]
    differing = [
        path for path in leaves if any(e.fields.get(path) != entries[0].fields.get(path) for e in entries)
    ]
    return sorted(differing, key=lambda path: not path.startswith(("recipe.", "script.")))


def ranked(entries: list[Entry], by: str, *, highest: bool | None = None) -> list[Entry]:
    """`by` is a figure or a field. Unless told, the best comes first where that is known, else the lowest.

    Runs without it come last.
    """
    pairs = list(zip(values_of(entries, by), entries, strict=True))
    known = sorted(
        (pair for pair in pairs if pair[0] is not None),
        key=lambda pair: (0, pair[0], "") if isinstance(pair[0], int | float) else (1, 0, str(pair[0])),
        reverse=bool(is_high_good(by)) if highest is None else highest,
    )
    return [entry for _, entry in known] + [entry for value, entry in pairs if value is None]


def values_of(entries: list[Entry], by: str) -> list[Any]:
    """The name may be written as in Python, as in the status or as a heading, and a path by its end."""
    rows = [entry.row([*entry.swept, *entry.fields]) for entry in entries]
    names = list(dict.fromkeys([*(name for row in rows for name in row), *_FIGURES]))
    wanted = _plain(by.removeprefix("result.").removeprefix(LOGGED))
    for found in (
        [name for name in names if name == by],
        [name for name in names if _plain(name) == wanted],
        [_HEADINGS[by.lower()]] if by.lower() in _HEADINGS else [],
        [name for name in names if _plain(name).endswith(f".{wanted}")],
    ):
        if len(found) == 1:
            return [row.get(found[0]) for row in rows]
        if found:
            raise MnistError(f"{by} may be {' or '.join(found)}: name one")
    fix = suggestion(by, names) or "name a figure of the result, a logged number or a field"
    raise MnistError(f"the runs have no {by}: {fix}")


def is_high_good(name: str) -> bool | None:
    name = _HEADINGS.get(name.lower(), name).lower()
    if _HIGH_IS_GOOD.search(name) or _HIGH_IS_GOOD.search(_plain(name)):
        return True
    return False if _LOW_IS_GOOD.search(name) else None


def _plain(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()
