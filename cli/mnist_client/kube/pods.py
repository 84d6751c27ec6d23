"""What the commands read from a pod."""

from dataclasses import dataclass

from mnist_api.model import Json
from mnist_api.names import ATTEMPT_LABEL, CONTAINER, INDEX_ANNOTATION


@dataclass(frozen=True)
class Pod:
    resource: Json

    @property
    def name(self) -> str:
        return str(self.resource["metadata"]["name"])

    @property
    def worker(self) -> int:
        return int(self.resource["metadata"]["annotations"][INDEX_ANNOTATION])

    @property
    def attempt(self) -> int:
        return int(self.resource["metadata"]["labels"][ATTEMPT_LABEL])

    @property
    def node(self) -> str | None:
        return self.resource["spec"].get("nodeName") or None

    @property
    def created(self) -> str:
        """Sorts as text."""
        return str(self.resource["metadata"].get("creationTimestamp", ""))

    @property
    def deleted(self) -> bool:
        return "deletionTimestamp" in self.resource["metadata"]

    @property
    def claims(self) -> list[str]:
        sources = [each.get("persistentVolumeClaim") for each in self.resource["spec"].get("volumes", [])]
        return [source["claimName"] for source in sources if source]

    @property
    def command(self) -> list[str]:
        """Of the trainer container. Empty if it is the image's."""
        containers = self.resource["spec"].get("containers", [])
        return next((each.get("command", []) for each in containers if each.get("name") == CONTAINER), [])

    @property
    def phase(self) -> str | None:
        return self._status.get("phase")

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def ready(self) -> bool:
        conditions = self._status.get("conditions", [])
        return any((each.get("type"), each.get("status")) == ("Ready", "True") for each in conditions)

    @property
    def running(self) -> bool:
        return "running" in self._state

    @property
    def started(self) -> bool:
        return self.running or "terminated" in self._state

    @property
    def unschedulable(self) -> str | None:
        for condition in self._status.get("conditions", []):
            if condition.get("reason") == "Unschedulable":
                return (
                    str(condition.get("message", ""))
                    .partition(" no new claims")[0]
                    .partition(" preemption:")[0]
                )
        return None

    @property
    def waiting(self) -> tuple[str, str] | None:
        """The kubelet's reason and message for a container that has not started."""
        state = self._state.get("waiting") or self._status
        return (state["reason"], state.get("message", "")) if "reason" in state else None

    @property
    def _status(self) -> Json:
        return self.resource.get("status") or {}

    @property
    def _state(self) -> Json:
        statuses = self._status.get("containerStatuses", [])
        return next((each["state"] for each in statuses if each["name"] == CONTAINER), {})
