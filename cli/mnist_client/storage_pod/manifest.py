"""The pod that reads a run's storage, which is as restricted as a trainer."""

from collections.abc import Collection, Sequence

from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.names import CONTAINER, GPU_RESOURCE, GROUP
from mnist_api.pod import CONTAINER_SECURITY, POD_SECURITY, STORAGE_MOUNT, s3_variables
from mnist_api.tracking import tracking_variables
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


def reader_pod(
    name: str,
    source: StorageAccess,
    *,
    node: str | None,
    avoid: Collection[str] = (),
    tolerations: Sequence[Json] = (),
) -> Json:
    ours = {
        "metadata": {
            "labels": {"sidecar.istio.io/inject": "false"},
            "annotations": {"linkerd.io/inject": "disabled"},
        },
        "spec": {
            "imagePullSecrets": source.defaults.get("imagePullSecrets") or [],
            "securityContext": source.defaults.get("podSecurityContext", POD_SECURITY),
        },
    }
    template = merge(ours, source.spec.get("podTemplate") or {})
    wishes = template.get("spec") or {}
    trainer: Json = next(
        (each for each in wishes.get("containers") or [] if each.get("name") == CONTAINER), {}
    )
    volumes: list[Json] = [{"name": "tmp", "emptyDir": {}}]
    mounts: list[Json] = [{"name": "tmp", "mountPath": "/tmp"}]
    if source.claim:
        access = {"readOnly": not source.writable}
        volumes.append({"name": "runs", "persistentVolumeClaim": {"claimName": source.claim} | access})
        mounts.append({"name": "runs", "mountPath": STORAGE_MOUNT} | access)
    if source.s3 or source.tracks:  # a private CA, or a file of credentials
        kinds = {"configMap", "secret", "projected"}
        files = {each["name"]: each for each in wishes.get("volumes") or [] if kinds & each.keys()}
        volumes += files.values()
        mounts += [each for each in trainer.get("volumeMounts") or [] if each["name"] in files]
    user = {
        key: value for key, value in trainer.get("securityContext", {}).items() if key.startswith("runAs")
    }
    container = {
        "name": CONTAINER,
        "image": source.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", "-c", f"import time; time.sleep({_LIFE_SECONDS})"],
        "env": _variables(source, [*source.spec.get("env", []), *trainer.get("env", [])]),
        "envFrom": trainer.get("envFrom") if source.s3 or source.tracks else None,
        # A quota may insist on all four.
        "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "2Gi"}},
        "securityContext": CONTAINER_SECURITY | user,
        "volumeMounts": mounts,
    }
    spec = {
        "activeDeadlineSeconds": _LIFE_SECONDS,
        "affinity": _affinity(node, avoid) or _workers_affinity(source, wishes),
        "automountServiceAccountToken": False,
        "containers": [container],
        "enableServiceLinks": False,
        "imagePullSecrets": wishes.get("imagePullSecrets"),
        "nodeSelector": _workers_nodes(source, wishes)
        if source.writable and source.claim and not node
        else None,
        "restartPolicy": "Never",
        "securityContext": wishes.get("securityContext"),
        "serviceAccountName": wishes.get("serviceAccountName"),
        "terminationGracePeriodSeconds": 0,
        "tolerations": [*_tolerations(source, wishes), *tolerations],
        "volumes": volumes,
    }
    metadata = _metadata(name, template.get("metadata") or {}, _placing_labels(wishes))
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _placing_labels(wishes: Json) -> set[str]:
    """Those by which workers keep apart, which would also keep this pod from the claim's node."""
    terms = list(wishes.get("topologySpreadConstraints", []))
    for kind in ("podAffinity", "podAntiAffinity"):
        for rules in wishes.get("affinity", {}).get(kind, {}).values():
            terms += [rule.get("podAffinityTerm", rule) for rule in rules]
    keys: set[str] = set()
    for selector in (term.get("labelSelector", {}) for term in terms):
        keys.update(
            selector.get("matchLabels", {}), (each["key"] for each in selector.get("matchExpressions", []))
        )
    return keys


def _metadata(name: str, stated: Json, placing: set[str]) -> Json:
    """The run's, by which a cloud may grant an identity or mount a bucket."""
    labels, annotations = (
        {key: value for key, value in stated.get(part, {}).items() if not key.startswith(_OF_WORKERS)}
        for part in ("labels", "annotations")
    )
    labels = {key: value for key, value in labels.items() if key not in placing}
    labels |= {"app.kubernetes.io/managed-by": "kubectl-mnist", "app.kubernetes.io/component": "fetch"}
    return {"name": name, "labels": labels, "annotations": annotations}


def _variables(source: StorageAccess, stated: list[Json]) -> list[Json]:
    if not (source.s3 or source.tracks):
        return []
    logins = s3_variables(source.s3 or {}) + tracking_variables(
        source.spec["tracking"] if source.tracks else None
    )
    return list({each["name"]: each for each in (*logins, *stated)}.values())


def _tolerations(source: StorageAccess, wishes: Json) -> list[Json]:
    """The run's, because a volume may be tied to the tainted node on which it was written."""
    pool = source.defaults.get("gpu") or {}
    gpu = source.spec.get("gpuResourceName") or pool.get("resourceName") or GPU_RESOURCE
    stated = wishes.get("tolerations") or source.spec.get("tolerations") or pool.get("tolerations") or []
    return [*stated, {"key": gpu, "operator": "Exists", "effect": "NoSchedule"}]


def _workers_nodes(source: StorageAccess, wishes: Json) -> Json:
    """A new claim's volume is made where its first pod is, and the workers must be able to follow."""
    pool = (
        (source.defaults.get("gpu") or {}).get("nodeSelector") if source.spec.get("gpusPerWorker") else None
    )
    return dict(source.spec.get("nodeSelector", pool) or {}) | (wishes.get("nodeSelector") or {})


def _workers_affinity(source: StorageAccess, wishes: Json) -> Json | None:
    stated = (wishes.get("affinity") or {}).get("nodeAffinity")
    return {"nodeAffinity": stated} if stated and source.writable and source.claim else None


def _affinity(node: str | None, avoid: Collection[str]) -> Json | None:
    # A requirement holds one name, and those of one term must all be met.
    wanted = [("In", node)] if node else [("NotIn", each) for each in sorted(avoid)]
    fields = [{"key": "metadata.name", "operator": operator, "values": [name]} for operator, name in wanted]
    required = {"nodeSelectorTerms": [{"matchFields": fields}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}} if fields else None
