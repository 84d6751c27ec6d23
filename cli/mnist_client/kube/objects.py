"""An object of the API server. It is not parsed, so that a cluster may be newer than this client."""

import math
from dataclasses import dataclass

from mnist_api.model import Json


@dataclass(frozen=True)
class KubeObject:
    resource: Json

    @property
    def name(self) -> str:
        return str(self.resource["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.resource["metadata"].get("namespace", ""))

    @property
    def labels(self) -> dict[str, str]:
        return self.resource["metadata"].get("labels") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.resource["metadata"].get("annotations") or {}

    @property
    def created(self) -> str:
        """Sorts as text."""
        return str(self.resource["metadata"].get("creationTimestamp", ""))

    @property
    def deleted(self) -> bool:
        return "deletionTimestamp" in self.resource["metadata"]

    @property
    def spec(self) -> Json:
        return self.resource.get("spec") or {}

    @property
    def raw_status(self) -> Json:
        return self.resource.get("status") or {}

    @property
    def ready(self) -> bool:
        return self.condition("Ready").get("status") == "True"

    def condition(self, kind: str) -> Json:
        return next((each for each in self.raw_status.get("conditions", []) if each.get("type") == kind), {})


def quantity(text: str) -> float:
    """The number that Kubernetes writes as 8, 1k or 5Gi."""
    number = text.rstrip("kKMGTPi")
    unit = text.removeprefix(number).upper()
    base = 1024 if unit.endswith("I") else 1000
    return float(number) * math.pow(base, " KMGTP".index(unit[:1] or " "))
