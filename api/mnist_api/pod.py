"""What the operator's pods and the client's have in common, and what the scheduler says of them."""

import re
from collections.abc import Iterable

from mnist_api.model import Json
from mnist_api.names import CONTAINER

STORAGE_MOUNT = "/mnt/runs"
DOWN_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
SELECTED_NODE_ANNOTATION = "volume.kubernetes.io/selected-node"
# The scheduler's words for a volume that is elsewhere, in older and newer releases.
VOLUME_ELSEWHERE = re.compile(r"volume node affinity|PersistentVolume's node affinity|\[VolumeBinding\]")
_USER = 65532

# For defaults that name no podSecurityContext, as those of older runs. Their files belong to this user.
POD_SECURITY: Json = {
    "runAsNonRoot": True,
    "runAsUser": _USER,
    "runAsGroup": _USER,
    "fsGroup": _USER,
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
CONTAINER_SECURITY: Json = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}


def literal(name: str, value: str | int) -> Json:
    # The kubelet would expand $(NAME) in a value.
    return {"name": name, "value": str(value).replace("$", "$$")}


def field_variable(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def secret_variable(name: str, secret: str, *, optional: bool) -> Json:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name, "optional": optional}}}


def s3_variables(s3: Json) -> list[Json]:
    """For a spec.storage.s3."""
    settings = {"AWS_ENDPOINT_URL_S3": s3.get("endpoint"), "AWS_DEFAULT_REGION": s3.get("region")}
    variables = [literal(name, value) for name, value in settings.items() if value]
    if secret := s3.get("secretName"):
        for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
            variables.append(secret_variable(key, secret, optional=key == "AWS_SESSION_TOKEN"))
    return variables


def trainer_among(containers: Iterable[object]) -> Json:
    """The trainer's container or its status. Empty if there is none."""
    return next((each for each in containers if isinstance(each, dict) and each.get("name") == CONTAINER), {})


def by_node_name(operator: str, nodes: Iterable[str]) -> Json:
    """A term of a node affinity. A requirement holds one name, and those of one term must all be met."""
    requirements = [{"key": "metadata.name", "operator": operator, "values": [node]} for node in nodes]
    return {"matchFields": requirements}


def without_preemption(message: str) -> str:
    """The scheduler's count of the nodes that it turned down, without what it tried afterwards."""
    return re.split(r" (?:no new claims|preemption:)", message)[0]


def placing_labels(stated: Json) -> set[str]:
    """Those by which the pods of this spec keep apart, and so would keep another pod off their nodes."""
    terms = list(stated.get("topologySpreadConstraints", []))
    for kind in ("podAffinity", "podAntiAffinity"):
        for rules in stated.get("affinity", {}).get(kind, {}).values():
            terms += [rule.get("podAffinityTerm", rule) for rule in rules]
    keys: set[str] = set()
    for selector in (term.get("labelSelector", {}) for term in terms):
        keys.update(selector.get("matchLabels", {}))
        keys.update(each["key"] for each in selector.get("matchExpressions", []))
    return keys
