"""The MnistTraining of one round. It goes through the operator, so it meets what a real run would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mnist_api.check import NODE_VARIABLE, PROBE_MODULE
from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.names import CONTAINER, GROUP
from mnist_client.kube.runs import manifest

CHECK_LABEL = f"{GROUP}/check"
# For the start, the measurements of the network and the evaluation.
_OVERHEAD_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Orders:
    spec: Json
    """What the user has chosen: the model, resources, tolerations and the like."""
    duration: float
    join_timeout: float
    batch_size: int
    workers_per_node: int

    @property
    def longest_seconds(self) -> int:
        return math.ceil(self.join_timeout + self.duration + _OVERHEAD_SECONDS)


def round_manifest(name: str, nodes: Sequence[str], gpus: int, orders: Orders) -> Json:
    own = {"matchLabels": {CHECK_LABEL: name}}
    # A term can match only one name, and terms are alternatives.
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]} for node in nodes
    ]
    container: Json = {
        "name": CONTAINER,
        "command": ["python", "-m", PROBE_MODULE],
        "args": [f"--seconds={orders.duration}", f"--batch-size={orders.batch_size}"],
        "env": [{"name": NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    }
    pod: Json = {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        },
        "topologySpreadConstraints": [
            {
                "topologyKey": "kubernetes.io/hostname",
                "maxSkew": 1,
                "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": own,
            }
        ],
        "terminationGracePeriodSeconds": 5,
    }
    template = orders.spec.get("podTemplate") or {}
    metadata, wishes = _part(template, "metadata", dict), _part(template, "spec", dict)
    containers = {each.get("name"): each for each in _part(wishes, "containers", list)}
    stated = containers.get(CONTAINER, {})
    containers[CONTAINER] = stated | container | {"env": [*_part(stated, "env", list), *container["env"]]}
    spec = orders.spec | {
        "workers": len(nodes) * orders.workers_per_node,
        "gpusPerWorker": gpus,
        "nodeSelector": {},  # or a GPU run would take the chart's pool
        "storage": {"none": {}},
        # The plugin decides who is late. The deadlines free the GPUs if it is killed.
        "recovery": {"maxRestarts": 0, "startTimeoutSeconds": orders.longest_seconds},
        "activeDeadlineSeconds": orders.longest_seconds,
        "podRetentionSeconds": 600,
        "podTemplate": {
            "metadata": metadata | {"labels": _part(metadata, "labels", dict) | own["matchLabels"]},
            "spec": wishes | pod | {"containers": list(containers.values())},
        },
    }
    return manifest({"name": name, "labels": own["matchLabels"]}, spec)


def _part(parent: Json, field: str, kind: type) -> Any:
    """What the check adds to cannot be removed whole. Removals further down are left for the operator."""
    return parent[field] if isinstance(merge({}, parent).get(field), kind) else kind()
