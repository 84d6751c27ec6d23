"""The Job of an attempt, and the objects that all attempts of a run share."""

from collections.abc import Collection

from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.names import (
    ARGO_KEEP,
    ATTEMPT_LABEL,
    METRICS_PORT,
    RENDEZVOUS_PORT,
    SERVED_LABEL,
    SERVER_PORT,
    SERVER_TOKEN_VARIABLE,
    UID_LABEL,
)
from mnist_api.storage import ClaimTemplate
from mnist_operator.manifests.pod import pod_template
from mnist_operator.manifests.scheduling import avoiding, outlasting_node_taints
from mnist_operator.observed import DEFAULTS_ANNOTATION, SHAPE_ANNOTATION
from mnist_operator.settings import NetworkPolicySettings
from mnist_operator.training import QUEUE_LABEL, TIME_LIMIT_LABEL, Training


def job(
    training: Training,
    attempt: int,
    *,
    one_node: bool,
    watches_nodes: bool = False,
    overdue_nodes: Collection[str] = (),
    reserved: bool = False,
) -> Json:
    """A `reserved` Job has its quota already, and stays out of the queue.

    To the scheduler, the `overdue_nodes` look ready for another half minute.
    """
    template = avoiding(pod_template(training, attempt, one_node=one_node), training.status.avoided_nodes)
    template = avoiding(template, sorted(overdue_nodes))
    labels = training.labels | {ATTEMPT_LABEL: str(attempt)}
    annotations = {
        SHAPE_ANNOTATION: training.shape,
        DEFAULTS_ANNOTATION: training.defaults.model_dump_json(by_alias=True, exclude_none=True),
    }
    if not reserved:
        labels |= training.queue_labels
        annotations |= training.queue_annotations
        if training.seconds_left_in_queue is not None:
            labels[TIME_LIMIT_LABEL] = str(training.seconds_left_in_queue)
    spec = {
        "completionMode": "Indexed",
        "completions": training.size,
        "parallelism": training.size,
        "suspend": QUEUE_LABEL in labels,
        # No retries, yet the survivors stay, with their logs. `backoffLimit: 0` would delete them.
        "backoffLimitPerIndex": 0,
        # Records an eviction on the Job, where it outlives the pod.
        "podFailurePolicy": {
            "rules": [
                {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
            ]
        },
        "template": outlasting_node_taints(template) if watches_nodes else template,
    }
    name = training.job_name(attempt)
    return _child(training, "batch/v1", "Job", spec, name=name, labels=labels, annotations=annotations)


def service(training: Training) -> Json:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # workers are ready only once they have found each other
        "selector": {UID_LABEL: training.uid},
        "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
    }
    return _child(training, "v1", "Service", spec)


def network_policy(training: Training, settings: NetworkPolicySettings) -> Json:
    workers = {"matchLabels": {UID_LABEL: training.uid}}
    # Every port among the workers, because gloo and NCCL choose theirs at random.
    ingress: list[Json] = [{"from": [{"podSelector": workers}]}]
    if settings.metrics_from:  # an empty list would admit everyone
        ingress.append({"from": settings.metrics_from, "ports": [{"port": METRICS_PORT}]})
    spec = {"podSelector": workers, "policyTypes": ["Ingress"], "ingress": ingress}
    return _child(training, "networking.k8s.io/v1", "NetworkPolicy", spec)


def claim(training: Training, template: ClaimTemplate) -> Json:
    spec: Json = {
        "accessModes": template.access_modes or ["ReadWriteOnce"],
        "resources": {"requests": {"storage": template.size}},
    }
    if template.storage_class_name is not None:
        spec["storageClassName"] = template.storage_class_name
    kept = {"ownerReferences": None, "annotations": ARGO_KEEP} if template.when_deleted == "Retain" else {}
    labels = training.labels | ({SERVED_LABEL: "true"} if training.makes_served_claim else {})
    return _child(training, "v1", "PersistentVolumeClaim", spec, labels=labels, **kept)


def server_service(training: Training) -> Json:
    """With an address of its own, which no cache of DNS can outdate when the server moves."""
    spec = {
        "publishNotReadyAddresses": True,  # it serves on while it is evicted, or out of Kubernetes' sight
        "selector": {UID_LABEL: training.server_labels[UID_LABEL]},
        "ports": [{"name": "claim", "port": SERVER_PORT}],
    }
    return _child(training, "v1", "Service", spec, name=training.server_name, labels=training.server_labels)


def server_policy(training: Training, service: Json) -> Json:
    """Workers with hostNetwork have their nodes' addresses, so then only the token keeps others out."""
    stated = (training.spec.pod_template or {}).get("spec")
    on_hosts = isinstance(stated, dict) and stated.get("hostNetwork")
    sources = {} if on_hosts else {"from": [{"podSelector": {"matchLabels": {UID_LABEL: training.uid}}}]}
    spec = {
        "podSelector": {"matchLabels": {UID_LABEL: training.server_labels[UID_LABEL]}},
        "policyTypes": ["Ingress"],
        "ingress": [sources | {"ports": [{"port": SERVER_PORT}]}],
    }
    identity = _owned_by(service) | {"name": training.server_name + ("-open" if on_hosts else "")}
    return _child(training, "networking.k8s.io/v1", "NetworkPolicy", spec, **identity)


def server_secret(training: Training, service: Json, token: str) -> Json:
    secret = _child(training, "v1", "Secret", {}, **_owned_by(service))
    return merge(secret, {"spec": None, "immutable": True, "stringData": {SERVER_TOKEN_VARIABLE: token}})


def _owned_by(service: Json) -> Json:
    """The metadata of an object that has this stored Service's name and labels, and goes with it."""
    name, uid, labels = (service["metadata"][key] for key in ("name", "uid", "labels"))
    owner = {"apiVersion": "v1", "kind": "Service", "name": name, "uid": uid, "controller": True}
    return {"name": name, "labels": labels, "ownerReferences": [owner]}


def gpu_template(training: Training) -> Json:
    """From which each worker gets a ResourceClaim of its own."""
    exactly = {"deviceClassName": training.gpu_device_class, "count": training.spec.gpus_per_worker}
    request = {"name": "gpus", "exactly": exactly | {"allocationMode": "ExactCount"}}
    spec = {"spec": {"devices": {"requests": [request]}}}
    name = training.gpu_template_name
    return _child(training, "resource.k8s.io/v1", "ResourceClaimTemplate", spec, name=name)


def _child(training: Training, api_version: str, kind: str, spec: Json, **metadata: object) -> Json:
    """Named for the run and owned by it, unless `metadata` says otherwise. None removes a field."""
    owner = training.reference | {"controller": True, "blockOwnerDeletion": True}
    usual = {"name": training.stem, "namespace": training.namespace, "labels": training.labels}
    metadata = merge(usual | {"ownerReferences": [owner]}, metadata)
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
