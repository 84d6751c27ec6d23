"""The pod that serves a run's claim to its workers, and the way to it. See policies/server.py."""

import math

from mnist_api import names
from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.pod import (
    CONTAINER_SECURITY,
    STORAGE_MOUNT,
    field_variable,
    literal,
    placing_labels,
    secret_variable,
    trainer_among,
)
from mnist_operator.observed import SHAPE_ANNOTATION
from mnist_operator.training import QUEUE_LABEL, TIME_LIMIT_LABEL, Training

_CLAIM_LABEL = f"{names.GROUP}/claim"
_REQUESTS = {"cpu": (100, "m"), "memory": (96, "Mi"), "ephemeral-storage": (16, "Mi")}
_LIMITS = {"cpu": "2", "memory": "1Gi", "ephemeral-storage": "256Mi"}
_AS_THE_WORKERS = (
    "imagePullSecrets",
    "nodeSelector",
    "priorityClassName",
    "securityContext",
    "serviceAccountName",
    "tolerations",
)
_LARGEST = 2**31 - 1


def worker_variables(training: Training) -> list[Json]:
    address = f"{training.server_name}:{names.SERVER_PORT}"
    return [literal(names.SERVER_VARIABLE, address), token_variable(training)]


def token_variable(training: Training) -> Json:
    return secret_variable(names.SERVER_TOKEN_VARIABLE, training.server_name, optional=False)


def server_job(training: Training, workers_job: Json) -> Json:
    """Goes where the workers of this stored Job may, as their user, and belongs to what that Job does."""
    theirs = workers_job["metadata"]
    in_queue = QUEUE_LABEL in theirs["labels"]
    queueing = {key: value for key, value in theirs["labels"].items() if key.startswith("kueue.x-k8s.io/")}
    labels = training.server_labels | {names.ATTEMPT_LABEL: "0"}
    metadata = {
        "name": training.server_name,
        "namespace": training.namespace,
        "labels": merge(labels | queueing, {TIME_LIMIT_LABEL: None}),
        "annotations": {SHAPE_ANNOTATION: training.shape},
        "ownerReferences": theirs["ownerReferences"],
    }
    marks = {
        "labels": _users_labels(training, workers_job["spec"]["template"])
        | labels
        | {
            _CLAIM_LABEL: names.name_label(training.claim_name or ""),
            "app.kubernetes.io/component": "claim-server",
            "sidecar.istio.io/inject": "false",
            "istio.io/dataplane-mode": "none",
        },
        "annotations": {"linkerd.io/inject": "disabled"},
    }
    pod = _pod(training, workers_job["spec"]["template"]["spec"], counted=in_queue or bool(training.queue))
    spec = {
        "completionMode": "Indexed",
        "completions": 1,
        "suspend": in_queue,
        # A Job waits ever longer before it replaces a pod, so the operator replaces the Job.
        # But in a queue a new Job would have to wait behind all others.
        "backoffLimit": _LARGEST if in_queue else 0,
        "template": {"metadata": marks, "spec": pod},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def with_servers_share(training: Training, reservation: Json) -> Json:
    """A queue multiplies a reservation's pod by its workers, so each asks for a part of the server."""
    pod = reservation["spec"]["template"]["spec"]
    trainer = trainer_among(pod["containers"])
    share = {
        "name": "claim-server",
        "image": trainer.get("image"),
        "resources": {"requests": _requests(trainer, counted=True, parts=training.least_size)},
        "securityContext": CONTAINER_SECURITY,
    }
    return merge(reservation, {"spec": {"template": {"spec": {"containers": [share]}}}})


def _users_labels(training: Training, template: Json) -> dict[str, str]:
    """Those of podTemplate, which the cluster's rules or its bills may go by."""
    stated = ((training.spec.pod_template or {}).get("metadata") or {}).get("labels") or {}
    labels, placing = template["metadata"]["labels"], placing_labels(template["spec"])
    return {key: labels[key] for key in stated if key in labels and key not in placing and "kueue" not in key}


def _pod(training: Training, workers: Json, *, counted: bool) -> Json:
    # Runs that share the claim need their servers on one node. If that were required, one that replaces
    # an evicted server would wait for minutes: the scheduler does not try again when the old pod goes.
    claim = {"matchLabels": {_CLAIM_LABEL: names.name_label(training.claim_name or "")}}
    together = {"labelSelector": claim, "topologyKey": "kubernetes.io/hostname"}
    affinity = {
        "nodeAffinity": workers.get("affinity", {}).get("nodeAffinity"),
        "podAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": together}]
        },
    }
    return {
        **{key: workers[key] for key in _AS_THE_WORKERS if key in workers},
        "affinity": merge({}, affinity),
        "automountServiceAccountToken": False,
        "containers": [_container(training, trainer_among(workers["containers"]), counted=counted)],
        "enableServiceLinks": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": workers["terminationGracePeriodSeconds"] + 5,
        "volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": training.claim_name}}],
    }


def _container(training: Training, trainer: Json, *, counted: bool) -> Json:
    defaults, limited = training.defaults, trainer.get("resources", {}).get("limits", {})
    user = {
        key: value for key, value in trainer.get("securityContext", {}).items() if key.startswith("runAs")
    }
    flags = [f"--root={STORAGE_MOUNT}", f"--folder={training.folder}", f"--host=$({names.POD_IP_VARIABLE})"]
    container = {
        "name": names.CONTAINER,
        "image": defaults.supervisor_image or defaults.image,
        "imagePullPolicy": defaults.image_pull_policy,
        "command": ["python", "-m", names.SERVER_MODULE, *flags],
        "env": [field_variable(names.POD_IP_VARIABLE, "status.podIP"), token_variable(training)],
        # Limits only where the workers have them, as a quota may then insist.
        "resources": {
            "requests": _requests(trainer, counted=counted),
            "limits": {name: limit for name, limit in _LIMITS.items() if name in limited},
        },
        "securityContext": CONTAINER_SECURITY | user,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "runs", "mountPath": STORAGE_MOUNT}],
    }
    return merge({}, container)


def _requests(trainer: Json, *, counted: bool, parts: int = 1) -> dict[str, str]:
    """A queue admits nothing that asks for a resource which it has no quota of."""
    resources = trainer.get("resources", {})
    asked = {
        *resources.get("requests", {}),
        *resources.get("limits", {}),
        *(() if counted else ("cpu", "memory")),
    }
    return {
        name: f"{math.ceil(size / parts)}{unit}" for name, (size, unit) in _REQUESTS.items() if name in asked
    }
