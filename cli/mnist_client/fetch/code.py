"""Puts a recipe's code beside its manifest, where mnist-train looks for the model's module."""

import base64
import io
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mnist_api.code import ARCHIVE_BYTES, ARCHIVE_KEY, Code
from mnist_api.code_archive import members
from mnist_api.errors import MnistError
from mnist_api.export import ARCHIVES_MODULE
from mnist_api.failure import TrainingError
from mnist_api.manifest import read_manifest
from mnist_api.names import MANIFEST_FILE
from mnist_client.fetch.archive import is_safe
from mnist_client.kube.connection import Connection
from mnist_client.messages import warn
from mnist_client.storage_pod.store import StoreCommands


def add_code(cluster: Connection | None, store: StoreCommands, folder: Path) -> None:
    """The run's own files win over those of the code. Without the code the run is still worth having."""
    taken = {path.name for path in folder.iterdir()}
    try:
        if code := read_manifest(folder / MANIFEST_FILE).spec.recipe.code:
            for name, content in _files(cluster, store, code):
                if is_safe(name) and name.partition("/")[0] not in taken:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except (MnistError, TrainingError) as error:
        warn(f"if the model has code of its own, copy it into the folder: {error}")


def _files(cluster: Connection | None, store: StoreCommands, code: Code) -> Iterator[tuple[str, IO[bytes]]]:
    if code.path:
        with store.stream(ARCHIVES_MODULE, "get", "--", code.path) as stream:
            archive = stream.read(ARCHIVE_BYTES + 1)
    elif not cluster or (config_map := cluster.get("configmap", str(code.config_map_name))) is None:
        raise MnistError(f"ConfigMap {code.config_map_name} is gone")
    elif packed := config_map.get("binaryData", {}).get(ARCHIVE_KEY):
        archive = base64.b64decode(packed)
    else:
        return ((name, io.BytesIO(text.encode())) for name, text in config_map.get("data", {}).items())
    return ((str(name), content) for name, _, content in members(archive) if content)
