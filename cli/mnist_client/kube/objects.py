"""Objects of the API server. They are not validated, so that a cluster may be newer than this client."""

from mnist_api.model import Json
from mnist_api.names import ATTEMPT_LABEL, INDEX_ANNOTATION, SUPERVISOR_MODULE
from mnist_api.pod import trainer_among, without_preemption
from mnist_client.kube.connection import Connection


class KubeObject:
    def __init__(self, resource: Json) -> None:
        metadata = resource.get("metadata") or {}
        self.resource = resource
        self.name: str = metadata.get("name", "")
        self.namespace: str = metadata.get("namespace", "")
        self.uid: str = metadata.get("uid", "")
        self.labels: dict[str, str] = metadata.get("labels") or {}
        self.annotations: dict[str, str] = metadata.get("annotations") or {}
        self.created: str = metadata.get("creationTimestamp", "")
        """Sorts as text."""
        self.deleted = "deletionTimestamp" in metadata
        self.spec: Json = resource.get("spec") or {}
        self.raw_status: Json = resource.get("status") or {}
        self.ready = self.condition("Ready").get("status") == "True"

    def condition(self, kind: str) -> Json:
        return next((each for each in self.raw_status.get("conditions", []) if each.get("type") == kind), {})


class Pod(KubeObject):
    def __init__(self, resource: Json) -> None:
        super().__init__(resource)
        self.node: str | None = self.spec.get("nodeName") or None
        self.command: list[str] = trainer_among(self.spec.get("containers", [])).get("command", [])
        """Of the trainer container. Empty if it is the image's."""
        self.phase: str | None = self.raw_status.get("phase")
        self.ended = self.phase in ("Succeeded", "Failed")
        self._state = trainer_among(self.raw_status.get("containerStatuses", [])).get("state", {})
        self.running = "running" in self._state
        self.started = self.running or "terminated" in self._state

    @property
    def worker(self) -> int:
        return int(self.annotations[INDEX_ANNOTATION])

    @property
    def attempt(self) -> int:
        return int(self.labels[ATTEMPT_LABEL])

    @property
    def python(self) -> list[str]:
        """Runs a module of ours. A worker's image may have another Python than its supervisor's."""
        return self.command[:-1] if self.command[-1:] == [SUPERVISOR_MODULE] else ["python", "-m"]

    @property
    def claims(self) -> list[str]:
        sources = [each.get("persistentVolumeClaim") for each in self.spec.get("volumes", [])]
        return [source["claimName"] for source in sources if source]

    @property
    def unschedulable(self) -> str | None:
        for condition in self.raw_status.get("conditions", []):
            if condition.get("reason") == "Unschedulable":
                return without_preemption(condition.get("message", ""))
        return None

    @property
    def waiting(self) -> tuple[str, str] | None:
        """The kubelet's reason and message for a container that has not started."""
        state = self._state.get("waiting") or self.raw_status
        return (state["reason"], state.get("message", "")) if "reason" in state else None


def list_pods(cluster: Connection, selector: str = "") -> list[Pod]:
    return [Pod(each) for each in cluster.items("pods", selector=selector)]
