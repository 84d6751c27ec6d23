"""What the commands read from a pod."""

from mnist_api.model import Json
from mnist_api.names import ATTEMPT_LABEL, CONTAINER, INDEX_ANNOTATION
from mnist_client.kube.connection import Connection
from mnist_client.kube.objects import KubeObject


class Pod(KubeObject):
    @property
    def worker(self) -> int:
        return int(self.annotations[INDEX_ANNOTATION])

    @property
    def attempt(self) -> int:
        return int(self.labels[ATTEMPT_LABEL])

    @property
    def node(self) -> str | None:
        return self.spec.get("nodeName") or None

    @property
    def claims(self) -> list[str]:
        sources = [each.get("persistentVolumeClaim") for each in self.spec.get("volumes", [])]
        return [source["claimName"] for source in sources if source]

    @property
    def command(self) -> list[str]:
        """Of the trainer container. Empty if it is the image's."""
        containers = self.spec.get("containers", [])
        return next((each.get("command", []) for each in containers if each.get("name") == CONTAINER), [])

    @property
    def phase(self) -> str | None:
        return self.raw_status.get("phase")

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def running(self) -> bool:
        return "running" in self._state

    @property
    def started(self) -> bool:
        return self.running or "terminated" in self._state

    @property
    def unschedulable(self) -> str | None:
        for condition in self.raw_status.get("conditions", []):
            if condition.get("reason") == "Unschedulable":
                message = str(condition.get("message", ""))
                return message.partition(" no new claims")[0].partition(" preemption:")[0]
        return None

    @property
    def waiting(self) -> tuple[str, str] | None:
        """The kubelet's reason and message for a container that has not started."""
        state = self._state.get("waiting") or self.raw_status
        return (state["reason"], state.get("message", "")) if "reason" in state else None

    @property
    def _state(self) -> Json:
        statuses = self.raw_status.get("containerStatuses", [])
        return next((each["state"] for each in statuses if each["name"] == CONTAINER), {})


def list_pods(cluster: Connection, selector: str = "") -> list[Pod]:
    return [Pod(each) for each in cluster.items("pods", selector=selector)]
