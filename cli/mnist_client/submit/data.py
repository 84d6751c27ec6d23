"""What --dataset and --pretrained name, and a storage for what has to be uploaded."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import get_args

from mnist_api.errors import MnistError
from mnist_api.flags import data_source
from mnist_api.manifest import parse_spec
from mnist_api.model import Json
from mnist_api.quantity import quantity
from mnist_api.recipe import DataName
from mnist_api.urls import without_secrets
from mnist_client.kube.connection import Connection
from mnist_client.kube.objects import KubeObject
from mnist_client.kube.runs import chart_defaults, deletes_claim, list_runs
from mnist_client.messages import tell
from mnist_client.submit.dataset import Dataset

_ROOM_FOR_THE_RUN = 4 << 30  # its checkpoints and its model
_BLOCK_BYTES = 4096


def local_dataset(text: str) -> Dataset | None:
    """What --dataset names on this machine, if anything."""
    if data_source(text) != "path" or text.startswith("s3://"):
        return None
    if Path(text).suffix.casefold() in (".csv", ".tsv") and _names_pictures(Path(text)):
        raise MnistError(f"{text} names pictures, which have to be uploaded with it: pass its folder")
    if text and Path(text).exists():
        return Dataset.read(Path(text))
    names = ", ".join(get_args(DataName))
    raise MnistError(
        f"--dataset {without_secrets(text)} is not {names}, or a path on this machine: "
        "for data that is in the run's storage, pass --set recipe.data.path=PATH"
    )


def local_weights(text: str) -> Dataset | None:
    """What --pretrained names on this machine, if anything."""
    if text.casefold() in ("true", "false") or text.startswith("s3://"):
        return None
    if not Path(text).is_file():
        raise MnistError(
            f"--pretrained {text} is no file on this machine: put the run's NAME before the flag, "
            "or for a file in the storage pass --set recipe.pretrained=PATH"
        )
    return Dataset.read(Path(text))


def _names_pictures(table: Path) -> bool:
    with suppress(OSError), table.open("rb") as stream:
        first_lines = stream.read(1 << 14).replace(b"\0", b"").splitlines()[:5]
        short_lines = [line for line in first_lines if len(line) < 500]
        return any(re.search(rb"(?i)\.(jpe?g|png|webp|tiff?)\b", line) for line in short_lines)
    return False


def choose_storage(cluster: Connection, spec: Json, uploads: list[Dataset]) -> None:
    """A new claim from a template is empty and small. One that has the files is better, else a larger one."""
    if not (paths := parse_spec(spec).recipe.uploads):
        return
    stated = spec.get("storage")
    storage = stated or chart_defaults(cluster).get("storage") or {"none": {}}
    if "none" in storage:
        raise MnistError("the data has to be uploaded, and the run has no storage: pass --claim NAME")
    if (template := storage.get("claimTemplate")) is None:
        return
    elsewhere = set(paths) - {each.path for each in uploads}  # as with --from
    if (elsewhere or not stated) and (holder := _holder(cluster, elsewhere or {paths[0]})):
        tell(f"Using the claim of the run {holder[0]}, which has the data: {holder[1]}.")
        spec["storage"] = {"claimName": holder[1]}
        return
    if elsewhere:
        raise MnistError(
            f"{min(elsewhere)} was uploaded to another run's claim: "
            "pass --dataset and --pretrained again, or --claim with that claim"
        )
    _make_room(spec, template, sum(each.size + _BLOCK_BYTES * len(each.files) for each in uploads))


def _make_room(spec: Json, template: Json, needed: int) -> None:
    """Enlarges the new claim, unless the user has chosen its size."""
    size, roomy = template.get("size", "1Gi"), 1.1 * needed + _ROOM_FOR_THE_RUN
    if spec.get("storage") and "size" in template:
        if quantity(size) < needed:
            raise MnistError(
                f"the data needs {needed / 2**30:.1f}Gi, and the claim has {size}: raise its size"
            )
    elif quantity(size) < roomy:
        spec["storage"] = {"claimTemplate": template | {"size": f"{math.ceil(roomy / 2**30)}Gi"}}


def _holder(cluster: Connection, paths: set[str]) -> tuple[str, str] | None:
    """A run that has started with these uploads, and its claim, unless that goes with the run."""
    for run in list_runs(cluster):
        recipe = run.spec.get("recipe") or {}
        has = paths <= {(recipe.get("data") or {}).get("path"), str(recipe.get("pretrained"))}
        if has and run.status.start_time and (name := run.claim) and not deletes_claim(run.storage):
            claim = cluster.get("persistentvolumeclaim", name)
            if claim and not KubeObject(claim).deleted:
                return run.name, name
    return None
