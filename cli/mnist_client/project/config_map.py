"""The ConfigMap of a user's code, which is named for its content."""

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_client.kube.connection import ClusterError, Connection

MANAGED_BY = "app.kubernetes.io/managed-by", "kubectl-mnist"


def code_config_map(digest: str, content: Json, namespace: str | None) -> Json:
    metadata: Json = {
        "name": f"mnist-code-{digest[:16]}",
        "labels": dict([MANAGED_BY]),
    }
    metadata |= {"namespace": namespace} if namespace else {}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True, **content}


def store_config_map(cluster: Connection, wanted: Json) -> None:
    name = wanted["metadata"]["name"]
    try:
        cluster.create(wanted)
    except ClusterError as error:
        if not error.already_exists:
            raise
        present = cluster.get("configmap", name) or {}
        if any(present.get(part) != wanted.get(part) for part in ("data", "binaryData")):
            raise MnistError(f"ConfigMap {name} holds other code than its name says: delete it") from None
