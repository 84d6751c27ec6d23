"""What every pod of the trainer image needs, whether it trains or only reads a run's files."""

from mnist_api.model import Json

STORAGE_MOUNT = "/mnt/runs"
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


def s3_variables(s3: Json) -> list[Json]:
    """For a spec.storage.s3."""
    settings = {"AWS_ENDPOINT_URL_S3": s3.get("endpoint"), "AWS_DEFAULT_REGION": s3.get("region")}
    variables = [literal(name, value) for name, value in settings.items() if value]
    if secret := s3.get("secretName"):
        for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
            source = {"name": secret, "key": key, "optional": key == "AWS_SESSION_TOKEN"}
            variables.append({"name": key, "valueFrom": {"secretKeyRef": source}})
    return variables
