"""One MnistTraining, and the names that follow from it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Self

from mnist_api.manifest import ManifestError, parse_spec
from mnist_api.masking import missing_secret
from mnist_api.model import Json
from mnist_api.names import API_VERSION, KIND, NAME_LABEL, UID_LABEL, name_label, run_folder
from mnist_api.spec import STALL_SECONDS, RecoveryPolicy, Spec
from mnist_api.status import Status, StorageStatus
from mnist_api.storage import Storage
from mnist_operator.settings import Defaults

SERVER_SUFFIX = "-storage"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
TIME_LIMIT_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"
MIN_SIZE_ANNOTATION = "kueue.x-k8s.io/job-min-parallelism"
_QUEUE_ANNOTATIONS = ("kueue.x-k8s.io/", "provreq.kueue.x-k8s.io/")
# With these Kueue would resize a Job whose workers have been told their number.
_SIZE_ANNOTATIONS = (
    MIN_SIZE_ANNOTATION,
    "kueue.x-k8s.io/job-completions-equal-parallelism",
    "kueue.x-k8s.io/elastic-job",
)
_QUEUE_LABELS = (QUEUE_LABEL, "kueue.x-k8s.io/priority-class")
# What only the operator acts on. Any other edit needs new pods.
_OPERATOR_FIELDS = {
    "suspend": True,
    "min_accuracy": True,
    "min_workers": True,
    "active_deadline_seconds": True,
    "pod_retention_seconds": True,
    "recovery": {"max_restarts", "start_timeout_seconds"},
}


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


@dataclass(frozen=True, kw_only=True)
class Training:
    namespace: str
    name: str
    uid: str
    generation: int
    resource_version: str
    created: datetime
    deleting: bool
    queue_labels: dict[str, str]
    spec: Spec
    spec_error: str | None
    """Set if this version cannot read the spec, which is then empty, or a default that the run needs,
    or if the spec is a stored one that lacks its secrets."""
    status: Status
    defaults: Defaults
    queue_time_limit: str | None = None
    """Apart from `queue_labels`, as an edit of it needs no new pods."""
    queue_annotations: dict[str, str] = field(default_factory=dict)
    own_labels: dict[str, str] = field(default_factory=dict)
    """All that the resource has."""

    @classmethod
    def parse(cls, resource: Json, chart_defaults: Defaults) -> Self:
        metadata = resource["metadata"]
        status = Status.model_validate(resource.get("status") or {})
        stated = resource.get("spec") or {}
        try:
            spec, spec_error = parse_spec(stated), missing_secret(stated)
        except ManifestError as error:
            spec, spec_error = Spec(), str(error)
        labels = metadata.get("labels") or {}
        training = cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            generation=metadata["generation"],
            resource_version=metadata["resourceVersion"],
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            deleting="deletionTimestamp" in metadata,
            queue_labels={key: labels[key] for key in _QUEUE_LABELS if key in labels},
            queue_time_limit=labels.get(TIME_LIMIT_LABEL),
            queue_annotations={
                key: value
                for key, value in (metadata.get("annotations") or {}).items()
                if key.startswith(_QUEUE_ANNOTATIONS) and key not in _SIZE_ANNOTATIONS
            },
            own_labels=labels,
            spec=spec,
            spec_error=spec_error,
            status=status,
            defaults=chart_defaults,
        )
        return training._with_defaults(status.defaults) if status.defaults else training

    def as_started(self, defaults: str | None) -> Self:
        """Until status holds the `defaults` that a run began with, its first Job does, as JSON."""
        return self if self.status.defaults or defaults is None else self._with_defaults(json.loads(defaults))

    def _with_defaults(self, stored: Json) -> Self:
        """Status keeps them as they were stored, so a newer operator finds its own again."""
        defaults, unread = Defaults.stored(stored)
        unused = {
            "storage": self.spec.storage,
            "gpu": not self.spec.gpus_per_worker,
            "image": self.spec.image,
        }
        error = self.spec_error
        # A guess could send the run to other storage, and so back to step 0.
        if not error and (needed := sorted(name for name in unread if not unused.get(name))):
            error = (
                f"the run began under a newer operator, and this one cannot read its defaults.{needed[0]}: "
                "upgrade the operator again, or apply the run under a new name"
            )
        return replace(self, defaults=defaults, spec_error=error, status=self.status.replace(defaults=stored))

    @cached_property
    def stem(self) -> str:
        """Names the Service and the claim, and starts the Jobs' names.

        It begins with a letter, has no dots, and leaves room for attempt and index in a 63-character
        hostname. The uid keeps a run that is applied again clear of its namesake's leftovers.
        """
        name = self.name.replace(".", "-")
        name = name if name[0].isalpha() else f"run-{name}"
        return f"{name[:40].rstrip('-')}-{_digest(self.uid, 8)}"

    def job_name(self, attempt: int) -> str:
        return f"{self.stem}-{attempt}"

    @property
    def labels(self) -> dict[str, str]:
        name = name_label(self.name)
        return {NAME_LABEL: name, UID_LABEL: self.uid, "app.kubernetes.io/managed-by": "mnist-operator"}

    @property
    def reference(self) -> Json:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    @property
    def recovery(self) -> RecoveryPolicy:
        """As the workers get it."""
        stated = self.spec.recovery
        if self.defaults.ends_hangs_early:
            return stated
        return stated.replace(stall_timeout_seconds=stated.stall_seconds)

    @cached_property
    def shape(self) -> str:
        """A digest of what the pods are built from.

        Of the spec without its defaults, not of the pod, so an upgrade of the operator changes nothing.
        """
        fields = self.spec.model_dump(mode="json", exclude=_OPERATOR_FIELDS, exclude_defaults=True)  # type: ignore[arg-type]
        if not self.defaults.ends_hangs_early and self.recovery.stall_timeout_seconds == STALL_SECONDS:
            fields.get("recovery", {}).pop("stall_timeout_seconds", None)  # the default when it began
        stated = {name: value for name, value in fields.items() if value != {} or name == "node_selector"}
        return _digest(json.dumps([stated, self.queue_labels], sort_keys=True), 16)

    @property
    def least_size(self) -> int:
        return min(self.spec.min_workers or self.spec.workers, self.spec.workers)

    @property
    def size(self) -> int:
        """The workers of the current attempt, or between two those of the next."""
        return min(max(self.status.size or self.spec.workers, self.least_size), self.spec.workers)

    @property
    def queue(self) -> str | None:
        return self.queue_labels.get(QUEUE_LABEL)

    @property
    def queue_request(self) -> str:
        """A digest of what the run asks of its queue beyond its shape."""
        request = [self.queue_annotations, self.queue_time_limit, self.least_size]
        return _digest(json.dumps(request, sort_keys=True), 16)

    @property
    def reservation_name(self) -> str:
        """Never that of an earlier one, whose Workload Kueue would take for this one's."""
        version = f"{self.generation} {self.status.attempt} {self.shape} {self.queue_request}"
        return f"{self.stem}-q{_digest(version, 6)}"

    @property
    def seconds_left_in_queue(self) -> int | str | None:
        """Kueue times each Job anew, so each gets what is left. What is no limit is Kueue's to refuse."""
        limit = self.queue_time_limit
        if limit and limit.isdecimal() and int(limit):
            return max(1, int(limit) - self.status.active_seconds)
        return limit

    @property
    def gpu_resource(self) -> str | None:
        if not self.spec.gpus_per_worker:
            return None
        return self.spec.gpu_resource_name or self.defaults.gpu.resource_name

    @property
    def gpu_device_class(self) -> str | None:
        """For Dynamic Resource Allocation. With one, `gpu_resource` only names a taint."""
        if not self.spec.gpus_per_worker or self.spec.gpu_resource_name:
            return None
        return self.spec.gpu_device_class or self.defaults.gpu.device_class or None

    @property
    def gpu_template_name(self) -> str:
        """A ResourceClaimTemplate cannot be edited, so each request has its own."""
        return f"{self.stem}-gpus-{_digest(f'{self.gpu_device_class} {self.spec.gpus_per_worker}', 6)}"

    @property
    def node_selector(self) -> dict[str, str]:
        if self.spec.node_selector is None and self.gpu_resource:
            return self.defaults.gpu.node_selector
        return self.spec.node_selector or {}

    @property
    def storage(self) -> Storage:
        return self.spec.storage or self.defaults.storage

    @property
    def folder(self) -> str:
        return run_folder(self.namespace, self.name, self.uid)

    @property
    def claim_name(self) -> str | None:
        return self.stem if self.storage.claim_template else self.storage.claim_name

    @property
    def makes_served_claim(self) -> bool:
        """Whoever states access modes wants the workers to mount the claim."""
        template = self.storage.claim_template
        return bool(template and not template.access_modes and self.defaults.serves_claims)

    @property
    def is_served(self) -> bool:
        """Once it is, it stays so: a script's work/ is stored in another way then."""
        return bool(self.status.storage and self.status.storage.served)

    @property
    def server_name(self) -> str:
        """Of the server's Job, Service, NetworkPolicy and Secret."""
        return f"{self.stem}{SERVER_SUFFIX}"

    @property
    def server_labels(self) -> dict[str, str]:
        """The operator's watches see them, and no selector of the run's workers does."""
        return {UID_LABEL: f"{self.uid}{SERVER_SUFFIX}", "app.kubernetes.io/managed-by": "mnist-operator"}

    @property
    def location(self) -> StorageStatus | None:
        if self.storage.s3:
            return StorageStatus(folder=self.folder, url=f"{self.storage.s3.url.rstrip('/')}/{self.folder}")
        if self.claim_name is None:
            return None
        known, template = self.status.storage, self.storage.claim_template
        size = (known and known.size) or (template and template.size) or None
        served = self.is_served or None
        return StorageStatus(folder=self.folder, claim_name=self.claim_name, size=size, served=served)

    def continuation(self, field: str) -> str | None:
        """What a new run sets to go on from this one's files, given resumeFrom or recipe.initFrom."""
        if self.location is None:
            return None
        storage = f"storage.claimName: {self.claim_name}" if self.claim_name else "the same storage"
        return f"apply a new run with {storage} and {field}: {self.folder}"
