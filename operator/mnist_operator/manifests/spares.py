"""The Job of spare pods. They are placed as the workers are, and only sleep. See policies/size.py."""

from collections.abc import Sequence

from mnist_api.model import Json
from mnist_api.names import SPARE_LABEL
from mnist_api.pod import trainer_among
from mnist_operator.manifests.scheduling import excluding
from mnist_operator.observed import AWAY_FROM_ANNOTATION

_LARGEST = 2**31 - 1
_JOB_LABELS = ("controller-uid", "job-name")  # with and without a prefix, from the API server
_KEPT = ("name", "resources", "securityContext", "restartPolicy")


def spare_job(workers_job: Json, count: int, away_from: Sequence[str] = ()) -> Json:
    metadata, template = workers_job["metadata"], excluding(workers_job["spec"]["template"], away_from)
    pod = template["spec"]
    trainer = trainer_among(pod["containers"])

    def idle(container: Json, *, lasts: bool) -> Json:
        return {
            **{key: container[key] for key in _KEPT if key in container},
            **{key: trainer[key] for key in ("image", "imagePullPolicy") if key in trainer},
            "command": ["sleep", str(_LARGEST if lasts else 0)],
            # Without their names, by which Prometheus would find them.
            "ports": [
                {key: value for key, value in port.items() if key != "name"}
                for port in container.get("ports", [])
                if port.get("hostPort")
            ],
        }

    annotations = template["metadata"].get("annotations", {}) | {"prometheus.io/scrape": "false"}
    spec = pod | {
        "containers": [idle(each, lasts=True) for each in pod["containers"]],
        "initContainers": [
            idle(each, lasts=each.get("restartPolicy") == "Always") for each in pod.get("initContainers", [])
        ],
        "terminationGracePeriodSeconds": 1,  # as a container's first process, sleep ignores SIGTERM
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": spare_name(metadata["name"]),
            "labels": _labels(metadata),
            "annotations": metadata["annotations"] | {AWAY_FROM_ANNOTATION: " ".join(away_from)},
            **{key: metadata[key] for key in ("namespace", "ownerReferences")},
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": count,
            "backoffLimit": _LARGEST,  # one that is evicted comes again
            "template": {
                "metadata": {"labels": _labels(template["metadata"]), "annotations": annotations},
                "spec": spec,
            },
        },
    }


def spare_name(job_name: str) -> str:
    """One letter more, as a hostname has room for little else."""
    return f"{job_name}s"


def without_job_labels(metadata: Json) -> dict[str, str]:
    labels = metadata["labels"].items()
    return {key: value for key, value in labels if key.rpartition("/")[2] not in _JOB_LABELS}


def _labels(metadata: Json) -> dict[str, str]:
    return without_job_labels(metadata) | {SPARE_LABEL: "true"}
