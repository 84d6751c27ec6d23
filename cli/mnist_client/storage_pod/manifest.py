"""The manifest of the pod at a run's storage, which is as restricted as a trainer."""

from collections.abc import Collection

from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.names import CONTAINER, GPU_RESOURCE, GROUP
from mnist_api.pod import (
    CONTAINER_SECURITY,
    DOWN_TAINTS,
    POD_SECURITY,
    STORAGE_MOUNT,
    by_node_name,
    placing_labels,
    s3_variables,
    trainer_among,
)
from mnist_api.tracking import tracking_variables
from mnist_client.kube.objects import Pod
from mnist_client.storage_pod.access import StorageAccess

_LIFE_SECONDS = 3600  # bounds what a killed plugin leaves behind
# Labels and annotations that begin so would get the pod counted, queued, scraped or wired as a worker.
_OF_WORKERS = (
    f"{GROUP}/",
    "app.kubernetes.io/name",
    "batch.kubernetes.io/",
    "controller-uid",
    "job-name",
    "k8s.v1.cni.cncf.io/",
    "kueue.x-k8s.io/",
    "networking.gke.io/",
    "prometheus.io/",
    "scheduling.",
)


def pod_manifest(name: str, access: StorageAccess, holder: Pod | None, *, avoid: Collection[str]) -> Json:
    """The pod goes to the node of `holder`, which has the claim mounted, or else to none of `avoid`."""
    ours = {
        "metadata": {
            "labels": {"sidecar.istio.io/inject": "false"},
            "annotations": {"linkerd.io/inject": "disabled"},
        },
        "spec": {
            "imagePullSecrets": access.defaults.get("imagePullSecrets") or [],
            "securityContext": access.defaults.get("podSecurityContext", POD_SECURITY),
        },
    }
    template = merge(ours, access.spec.get("podTemplate") or {})
    stated = template.get("spec") or {}
    trainer = trainer_among(stated.get("containers") or [])
    volumes, mounts = _volumes(access, stated, trainer)
    spec = {
        "activeDeadlineSeconds": _LIFE_SECONDS,
        "automountServiceAccountToken": False,
        "containers": [_container(access, trainer) | {"volumeMounts": mounts}],
        "enableServiceLinks": False,
        "imagePullSecrets": stated.get("imagePullSecrets"),
        "restartPolicy": "Never",
        "securityContext": stated.get("securityContext"),
        "serviceAccountName": stated.get("serviceAccountName"),
        "terminationGracePeriodSeconds": 0,
        "tolerations": _tolerations(access, stated, holder),
        "volumes": volumes,
        **_placement(access, stated, holder, avoid),
    }
    metadata = _metadata(name, template.get("metadata") or {}, placing_labels(stated))
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _container(access: StorageAccess, trainer: Json) -> Json:
    security = trainer.get("securityContext", {})
    user = {key: value for key, value in security.items() if key.startswith("runAs")}
    container = {
        "name": CONTAINER,
        "image": access.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", "-c", f"import time; time.sleep({_LIFE_SECONDS})"],
        # A quota may insist on all four.
        "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "2Gi"}},
        "securityContext": CONTAINER_SECURITY | user,
    }
    if not (access.s3 or access.tracks):
        return container
    logins = s3_variables(access.s3) + tracking_variables(access.spec["tracking"] if access.tracks else None)
    stated = [*access.spec.get("env", []), *trainer.get("env", [])]
    variables = {each["name"]: each for each in logins + stated}
    return container | {"env": list(variables.values()), "envFrom": trainer.get("envFrom")}


def _volumes(access: StorageAccess, stated: Json, trainer: Json) -> tuple[list[Json], list[Json]]:
    volumes: list[Json] = [{"name": "tmp", "emptyDir": {}}]
    mounts: list[Json] = [{"name": "tmp", "mountPath": "/tmp"}]
    if access.claim:
        mode = {"readOnly": not access.writable}
        volumes.append({"name": "runs", "persistentVolumeClaim": {"claimName": access.claim} | mode})
        mounts.append({"name": "runs", "mountPath": STORAGE_MOUNT} | mode)
    if access.s3 or access.tracks:  # a private CA, or a file of credentials
        kinds = {"configMap", "secret", "projected"}
        files = {each["name"]: each for each in stated.get("volumes") or [] if kinds & each.keys()}
        volumes += files.values()
        mounts += [each for each in trainer.get("volumeMounts") or [] if each["name"] in files]
    return volumes, mounts


def _metadata(name: str, stated: Json, placing: set[str]) -> Json:
    """The run's, by which a cloud may grant an identity or mount a bucket."""
    labels, annotations = (
        {key: value for key, value in stated.get(part, {}).items() if not key.startswith(_OF_WORKERS)}
        for part in ("labels", "annotations")
    )
    labels = {key: value for key, value in labels.items() if key not in placing}
    labels |= {"app.kubernetes.io/managed-by": "kubectl-mnist", "app.kubernetes.io/component": "fetch"}
    return {"name": name, "labels": labels, "annotations": annotations}


def _tolerations(access: StorageAccess, stated: Json, holder: Pod | None) -> list[Json]:
    """The run's, because a volume may be tied to the tainted node on which it was written."""
    pool = access.defaults.get("gpu") or {}
    gpu = access.spec.get("gpuResourceName") or pool.get("resourceName") or GPU_RESOURCE
    own = stated.get("tolerations") or access.spec.get("tolerations") or pool.get("tolerations") or []
    tolerations = [*own, {"key": gpu, "operator": "Exists", "effect": "NoSchedule"}]
    if holder:  # it may be another run's, on a node with other taints or one that has been cordoned since
        holders = holder.spec.get("tolerations", [])
        tolerations += [each for each in holders if each.get("key") not in DOWN_TAINTS]
        tolerations.append({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"})
    return tolerations


def _placement(access: StorageAccess, stated: Json, holder: Pod | None, avoid: Collection[str]) -> Json:
    if holder:
        return _node_affinity("In", [str(holder.node)])
    placement: Json = {}
    # A new claim's volume is made where its first pod is, and the workers must be able to follow.
    if access.writable and access.claim:
        pool = (access.defaults.get("gpu") or {}) if access.spec.get("gpusPerWorker") else {}
        selector = access.spec.get("nodeSelector", pool.get("nodeSelector")) or {}
        placement["nodeSelector"] = selector | (stated.get("nodeSelector") or {})
        if affinity := (stated.get("affinity") or {}).get("nodeAffinity"):
            placement["affinity"] = {"nodeAffinity": affinity}
    return placement | (_node_affinity("NotIn", sorted(avoid)) if avoid else {})


def _node_affinity(operator: str, names: list[str]) -> Json:
    required = {"nodeSelectorTerms": [by_node_name(operator, names)]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}
