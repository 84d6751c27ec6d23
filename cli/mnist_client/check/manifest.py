"""The MnistTraining of one round. It goes through the operator, so it meets what a real run would."""

import math
from collections.abc import Sequence
from typing import Any

from mnist_api.check import NODE_VARIABLE, PROBE_MODULE
from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.names import CONTAINER, GROUP
from mnist_api.pod import by_node_name, field_variable
from mnist_client.check.request import Check
from mnist_client.kube.runs import manifest

CHECK_LABEL = f"{GROUP}/check"
# For the start, the measurements of the network and the evaluation.
_OVERHEAD_SECONDS = 600


def deadline_seconds(request: Check) -> int:
    return math.ceil(request.join_timeout + request.duration + _OVERHEAD_SECONDS)


def round_manifest(name: str, nodes: Sequence[str], gpus: int, request: Check, chosen: Json) -> Json:
    spec = chosen | {
        "workers": len(nodes) * request.workers_per_node,
        "gpusPerWorker": gpus,
        "nodeSelector": {},  # or a GPU run would take the chart's pool
        "storage": {"none": {}},
        # The plugin decides who is late. The deadlines free the GPUs if it is killed.
        "recovery": {"maxRestarts": 0, "startTimeoutSeconds": deadline_seconds(request)},
        "activeDeadlineSeconds": deadline_seconds(request),
        "podRetentionSeconds": 600,
        "podTemplate": _pod_template(name, nodes, request, chosen.get("podTemplate") or {}),
    }
    return manifest({"name": name, "labels": {CHECK_LABEL: name}}, spec)


def _pod_template(name: str, nodes: Sequence[str], request: Check, template: Json) -> Json:
    # A term can match only one name, and terms are alternatives.
    terms = [by_node_name("In", [node]) for node in nodes]
    container: Json = {
        "name": CONTAINER,
        "command": ["python", "-m", PROBE_MODULE],
        "args": [f"--seconds={request.duration}", f"--batch-size={request.load[1]}"],
        "env": [field_variable(NODE_VARIABLE, "spec.nodeName")],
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
                "labelSelector": {"matchLabels": {CHECK_LABEL: name}},
            }
        ],
        "terminationGracePeriodSeconds": 5,
    }
    metadata, pod_spec = _part(template, "metadata", dict), _part(template, "spec", dict)
    containers = {each.get("name"): each for each in _part(pod_spec, "containers", list)}
    stated = containers.get(CONTAINER, {})
    containers[CONTAINER] = stated | container | {"env": [*_part(stated, "env", list), *container["env"]]}
    return {
        "metadata": metadata | {"labels": _part(metadata, "labels", dict) | {CHECK_LABEL: name}},
        "spec": pod_spec | pod | {"containers": list(containers.values())},
    }


def _part(parent: Json, field: str, kind: type) -> Any:
    """What the check adds to cannot be removed whole. Removals further down are left for the operator."""
    return parent[field] if isinstance(merge({}, parent).get(field), kind) else kind()
