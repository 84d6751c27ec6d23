"""The ConfigMap of a user's code, which is named for its content."""

import base64
import hashlib
import json

from mnist_api.code import ARCHIVE_KEY, ARCHIVES_FOLDER
from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.objects import KubeObject
from mnist_client.project.archive import Project

_LABEL, _OWNER = "app.kubernetes.io/managed-by", "kubectl-mnist"


def config_map(project: Project, namespace: str | None = None) -> Json:
    """Single Python files get a key each, so that they can be read there. Anything else is one archive."""
    if project.texts:
        digest = hashlib.sha256(json.dumps(project.texts, sort_keys=True).encode()).hexdigest()
        content = {"data": project.texts}
    else:
        digest = project.digest
        content = {"binaryData": {ARCHIVE_KEY: base64.b64encode(project.archive).decode()}}
    metadata: Json = {"name": f"mnist-code-{digest[:16]}", "labels": {_LABEL: _OWNER}}
    metadata |= {"namespace": namespace} if namespace else {}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True, **content}


def reference(project: Project) -> Json:
    """The code as a spec names it: its ConfigMap, or its path in the storage if it is too large for one."""
    if project.is_large:
        return {"path": f"{ARCHIVES_FOLDER}/{project.digest}.tar.gz"}
    return {"configMapName": config_map(project)["metadata"]["name"]}


def create_config_map(cluster: Connection, project: Project) -> None:
    wanted = config_map(project)
    try:
        cluster.create(wanted)
    except ClusterError as error:
        if not error.already_exists:
            raise
        present = cluster.get("configmap", name := wanted["metadata"]["name"]) or {}
        if any(present.get(part) != wanted.get(part) for part in ("data", "binaryData")):
            raise MnistError(f"ConfigMap {name} holds other code than its name says: delete it") from None


def code_config_maps(cluster: Connection) -> list[KubeObject]:
    return [KubeObject(each) for each in cluster.items("configmaps", selector=f"{_LABEL}={_OWNER}")]
