"""The template of a trainer pod."""

from mnist_api import names
from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.pod import CONTAINER_SECURITY, STORAGE_MOUNT, trainer_among
from mnist_operator.manifests.environment import (
    other_variables,
    rendezvous_variables,
    secret_copies,
    tmp_limit,
)
from mnist_operator.manifests.supervisor import with_supervisor
from mnist_operator.training import Training

_GRACE_SECONDS = 30
# Autoscalers evict pods to pack nodes more tightly, which would send a run without storage back to step 0.
_DO_NOT_EVICT = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


def pod_template(training: Training, attempt: int, *, one_node: bool) -> Json:
    """Ours, then the user's env and podTemplate, then again what the run cannot work without."""
    users = training.spec.pod_template
    stated = merge({}, users)  # without what only removes
    users_spec = stated["spec"] if isinstance(stated.get("spec"), dict) else {}
    grace = users_spec.get("terminationGracePeriodSeconds")
    essentials = _essentials(training, attempt, grace if isinstance(grace, int) else _GRACE_SECONDS)
    layers = [
        _defaults(training),
        _placement(training, attempt, one_node=one_node),
        _gpus(training),
        _volumes(training),
        _topology(training),
        {"spec": {"dnsPolicy": "ClusterFirstWithHostNet" if users_spec.get("hostNetwork") else None}},
        _of_trainer(env=[variable.to_json() for variable in training.spec.env]),
        users,
        essentials,
    ]
    template = merge({}, essentials)  # first too, so that the user's variables can refer to ours
    for layer in layers:
        template = merge(template, layer)
    trainer = trainer_among(template["spec"]["containers"])
    template = merge(template, _of_trainer(**secret_copies(trainer, ours=other_variables(training))))
    template = merge(template, _of_trainer(**tmp_limit(trainer, template["spec"].get("volumes", []))))
    return with_supervisor(template, training.defaults) if training.spec.script else template


def _of_trainer(**fields: object) -> Json:
    return {"spec": {"containers": [{"name": names.CONTAINER, **fields}]}}


def _essentials(training: Training, attempt: int, grace_seconds: int) -> Json:
    labels = training.labels | {
        names.ATTEMPT_LABEL: str(attempt),
        "app.kubernetes.io/name": "mnist-operator",
        "app.kubernetes.io/component": "trainer",
    }
    container = _of_trainer(
        env=rendezvous_variables(training, attempt, grace_seconds),
        terminationMessagePath=names.TERMINATION_LOG,
    )
    spec = {
        "restartPolicy": "Never",
        "subdomain": training.stem,
        "hostname": None,
        "terminationGracePeriodSeconds": grace_seconds,
    }
    return {"metadata": {"labels": labels}, "spec": container["spec"] | spec}


def _defaults(training: Training) -> Json:
    resources = training.spec.resources.to_json() if training.spec.resources else {}
    container = _of_trainer(
        image=training.spec.image or training.defaults.image,
        # The chart's policy is for the chart's image: another may be a moving tag.
        imagePullPolicy=None if training.spec.image else training.defaults.image_pull_policy,
        env=other_variables(training),
        resources=resources,
        ports=[
            {"name": names.METRICS_PORT_NAME, "containerPort": names.METRICS_PORT},
            {"name": "rendezvous", "containerPort": names.RENDEZVOUS_PORT},
        ],
        readinessProbe=_probe(names.READY_ROUTE, periodSeconds=2, failureThreshold=5),
        # Behind the trainer's own watchdog, for when that is frozen too.
        livenessProbe=_probe(
            names.HEALTH_ROUTE,
            initialDelaySeconds=30,
            periodSeconds=10,
            failureThreshold=max(3, training.spec.recovery.stall_seconds // 10 + 1),
            terminationGracePeriodSeconds=5,
        ),
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext=CONTAINER_SECURITY,
    )
    metadata = {
        # A mesh's proxy would sit in the middle of every all-reduce.
        "labels": {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"},
        "annotations": {
            "linkerd.io/inject": "disabled",
            "kubectl.kubernetes.io/default-container": names.CONTAINER,
            "prometheus.io/scrape": "true",
            "prometheus.io/port": str(names.METRICS_PORT),
            "prometheus.io/path": names.METRICS_ROUTE,
            **({} if training.location else _DO_NOT_EVICT),
        },
    }
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": training.defaults.image_pull_secrets or None,
        "securityContext": training.defaults.pod_security_context,
    }
    return merge(container, {"metadata": metadata, "spec": spec})


def _gpus(training: Training) -> Json:
    if training.gpu_device_class:
        claim = {"name": "gpus", "resourceClaimTemplateName": training.gpu_template_name}
        container = _of_trainer(resources={"claims": [{"name": claim["name"]}]})
        return merge(container, {"spec": {"resourceClaims": [claim]}})
    if training.gpu_resource:
        return _of_trainer(resources={"limits": {training.gpu_resource: training.spec.gpus_per_worker}})
    return {}


def _topology(training: Training) -> Json:
    """Kueue reads these of the run's annotations from the pods' template, and the others from the Job."""
    annotations = training.queue_annotations.items()
    return {"metadata": {"annotations": {key: value for key, value in annotations if "/podset-" in key}}}


def _probe(route: str, **timing: int) -> Json:
    return {"httpGet": {"path": route, "port": names.METRICS_PORT}, "timeoutSeconds": 5, **timing}


def _placement(training: Training, attempt: int, *, one_node: bool) -> Json:
    gpu, pool, stated = training.gpu_resource, training.defaults.gpu, training.spec.tolerations
    tolerations = [each.to_json() for each in (pool.tolerations if stated is None and gpu else stated or [])]
    if gpu:
        tolerations.append({"key": gpu, "operator": "Exists", "effect": "NoSchedule"})
    together = {
        "labelSelector": {"matchLabels": {names.UID_LABEL: training.uid, names.ATTEMPT_LABEL: str(attempt)}},
        "topologyKey": "kubernetes.io/hostname",
    }
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [together]}}
    return {
        "spec": {
            "nodeSelector": training.node_selector or None,
            "tolerations": tolerations or None,
            "affinity": affinity if one_node else None,
            "runtimeClassName": (gpu and pool.runtime_class_name) or None,
            "priorityClassName": training.defaults.priority_class_name,
        }
    }


def _volumes(training: Training) -> Json:
    volumes: dict[str, Json] = {
        "/tmp": {"name": "tmp", "emptyDir": {}},
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}},  # NCCL needs more than 64 MB
    }
    if training.claim_name and not training.is_served:
        volumes[STORAGE_MOUNT] = {"name": "runs", "persistentVolumeClaim": {"claimName": training.claim_name}}
    if (code := training.spec.code) and code.config_map_name:
        volumes[names.CODE_MOUNT] = {"name": "code", "configMap": {"name": code.config_map_name}}
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
    return merge(_of_trainer(volumeMounts=mounts), {"spec": {"volumes": list(volumes.values())}})
