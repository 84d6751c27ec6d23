"""The Job that stands for a run in its queue, and what the queue's decision means for each attempt's Job."""

from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.names import ATTEMPT_LABEL, GROUP
from mnist_operator.manifests.spares import without_job_labels
from mnist_operator.observed import REQUEST_ANNOTATION, RESERVATION_LABEL
from mnist_operator.training import MIN_SIZE_ANNOTATION, Training

_MANAGER = f"{GROUP}/operator"  # so the Job controller makes no pods for it
_PLACEMENT = ("nodeSelector", "tolerations", "schedulingGates")


def reservation(training: Training, workers_job: Json) -> Json:
    """Asks for what `workers_job` would, with all workers, or with as few as minWorkers."""
    workers, least = training.spec.workers, training.least_size
    metadata = {
        "name": training.reservation_name,
        "labels": {ATTEMPT_LABEL: None, RESERVATION_LABEL: "true"},
        "annotations": {
            REQUEST_ANNOTATION: training.queue_request,
            MIN_SIZE_ANNOTATION: str(least) if least < workers else None,
        },
    }
    spec = {"managedBy": _MANAGER, "completions": workers, "parallelism": workers}
    return merge(workers_job, {"metadata": metadata, "spec": spec})


def as_admitted(workers_job: Json, admitted: Json) -> Json:
    """Puts the workers where the queue has found room for the reservation.

    That is also the Job's controller, or a namespace's default queue would have it admitted a second time.
    """
    metadata, template = workers_job["metadata"], workers_job["spec"]["template"]
    given = admitted["spec"]["template"]
    parent = {"apiVersion": "batch/v1", "kind": "Job", "controller": True}
    owners = [parent | {key: admitted["metadata"][key] for key in ("name", "uid")}]
    owners += [owner | {"controller": False} for owner in metadata["ownerReferences"]]
    marks = {
        "labels": without_job_labels(given["metadata"]) | template["metadata"]["labels"],
        "annotations": given["metadata"].get("annotations", {}) | template["metadata"].get("annotations", {}),
    }
    placement = {key: given["spec"][key] for key in _PLACEMENT if key in given["spec"]}
    template = {"metadata": template["metadata"] | marks, "spec": template["spec"] | placement}
    return workers_job | {
        "metadata": metadata | {"ownerReferences": owners},
        "spec": workers_job["spec"] | {"template": template},
    }
