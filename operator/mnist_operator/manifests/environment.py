"""The variables of a trainer container."""

import contextlib

from mnist_api import names
from mnist_api.masking import SECRET_PREFIX
from mnist_api.model import Json
from mnist_api.pod import STORAGE_MOUNT, field_variable, literal, s3_variables
from mnist_api.quantity import quantity
from mnist_api.tracking import tracking_variables
from mnist_api.worker import Assignment
from mnist_operator.manifests.server import worker_variables
from mnist_operator.training import Training

_RESOURCE_VARIABLES = {
    names.CPU_REQUEST_VARIABLE: "requests.cpu",
    names.DISK_LIMIT_VARIABLE: "limits.ephemeral-storage",
}
_TRAINER_FIELDS = {
    "recipe",
    "script",
    "gpus_per_worker",
    "processes_per_worker",
    "engine",
    "zero_stage",
    "resume_from",
    "checkpoint",
    "tracking",
}


def rendezvous_variables(training: Training, attempt: int, grace_seconds: int) -> list[Json]:
    """What the workers find each other by, and their assignment. Nothing overrides these."""
    spec = training.spec
    master = f"{training.job_name(attempt)}-0.{training.stem}"
    index = f"metadata.annotations['{names.INDEX_ANNOTATION}']"
    return [
        literal("MASTER_ADDR", master),
        literal("MASTER_PORT", names.RENDEZVOUS_PORT),
        field_variable("NODE_RANK", index),
        literal("WORLD_SIZE", training.size * spec.processes),
        literal("PET_MASTER_ADDR", master),
        literal("PET_MASTER_PORT", names.RENDEZVOUS_PORT),
        literal("PET_NNODES", training.size),
        field_variable("PET_NODE_RANK", index),
        literal("PET_NPROC_PER_NODE", spec.processes),
        field_variable(names.POD_IP_VARIABLE, "status.podIP"),
        field_variable(names.NODE_NAME_VARIABLE, "spec.nodeName"),
        literal(names.ASSIGNMENT_VARIABLE, _assignment(training, attempt, grace_seconds)),
    ]


def other_variables(training: Training) -> list[Json]:
    variables = [literal("HOME", "/tmp")]
    for name, resource in _RESOURCE_VARIABLES.items():
        variables.append({"name": name, "valueFrom": {"resourceFieldRef": {"resource": resource}}})
    s3, tracking = training.storage.s3, training.spec.tracking
    if s3:
        variables += s3_variables(s3.to_json())
    if training.is_served:
        variables += worker_variables(training)
    return variables + tracking_variables(tracking.to_json() if tracking else None)


def tmp_limit(container: Json, volumes: list[Json]) -> Json:
    """Tells `container` of a `sizeLimit` on its /tmp, which nothing in a pod can see until it is evicted."""
    # What is absent needs nothing, and what is malformed is the API server's to refuse.
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
        name = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}["/tmp"]
        stated = [{each["name"]: each for each in volumes}[name]["emptyDir"]["sizeLimit"]]
        stated.append(container.get("resources", {}).get("limits", {}).get("ephemeral-storage", 0))
        limit = min(filter(None, (int(quantity(str(each))) for each in stated)))
        return {"env": [literal(names.DISK_LIMIT_VARIABLE, limit) | {"valueFrom": None}]}
    return {}


def secret_copies(container: Json, *, ours: list[Json]) -> Json:
    """Gives `container` each value from a user's Secret again, under a name that tells the supervisor so.

    Nobody else can: the operator reads no Secret, so it does not even know the keys that envFrom brings.
    """

    def listed(field: str) -> list[Json]:  # what is malformed is the API server's to refuse
        stated = container.get(field)
        return [each for each in stated if isinstance(each, dict)] if isinstance(stated, list) else []

    variables = [
        each | {"name": f"{SECRET_PREFIX}{each.get('name')}"}
        for each in listed("env")
        if isinstance(source := each.get("valueFrom"), dict) and "secretKeyRef" in source and each not in ours
    ]
    sources = [
        each | {"prefix": f"{SECRET_PREFIX}{place}_"}
        for place, each in enumerate(listed("envFrom"))
        if "secretRef" in each
    ]
    return ({"env": variables} if variables else {}) | (
        {"envFrom": [*container["envFrom"], *sources]} if sources else {}
    )


def _assignment(training: Training, attempt: int, grace_seconds: int) -> str:
    s3, continuation = training.storage.s3, training.continuation("resumeFrom")
    status, recovery = training.status, training.recovery
    assignment = Assignment(
        namespace=training.namespace,
        name=training.name,
        uid=training.uid,
        labels=training.own_labels,
        attempt=attempt,
        spec=type(training.spec)(
            workers=training.size,
            recovery=recovery,
            **{name: getattr(training.spec, name) for name in _TRAINER_FIELDS},
        ),
        storage_root=s3.url.rstrip("/") if s3 else STORAGE_MOUNT if training.claim_name else None,
        folder=training.folder,
        resume_hint=continuation and f"if this run was deleted, to continue it {continuation}",
        grace_seconds=grace_seconds,
        saved_step=status.saved_step,
        restarts=status.restarts,
        # All of them: a script's TORCHELASTIC_RESTART_COUNT must never go back.
        restarts_in_place=status.restarts_in_place + status.uncharged_restarts_in_place,
        restarts_left=max(0, recovery.max_restarts - status.restarts) if recovery.in_place else 0,
        account=status.time_spent,
        resume=status.resume,
        non_finite=status.non_finite,
    )
    return assignment.model_dump_json(by_alias=True, exclude_none=True)
