"""The preferences and tolerations that are added after the user's podTemplate, whose lists replace ours."""

from collections.abc import Sequence

from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.pod import DOWN_TAINTS, by_node_name

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_OUT_OF_SIGHT_SECONDS = 3600


def avoiding(template: Json, nodes: list[str]) -> Json:
    """Keeps the pods away from these nodes, where the scheduler has a choice."""
    stated = template["spec"]
    for key, absent in (("affinity", {}), ("nodeAffinity", {}), (_PREFERRED, [])):
        stated = stated.get(key, absent) if isinstance(stated, dict) else None
    if not nodes or not isinstance(stated, list):  # the latter is for the API server to refuse
        return template
    ours = {"weight": 100, "preference": by_node_name("NotIn", nodes)}
    return merge(template, {"spec": {"affinity": {"nodeAffinity": {_PREFERRED: [*stated, ours]}}}})


def excluding(template: Json, nodes: Sequence[str]) -> Json:
    """Forbids these nodes to the pods of a template that the API server has accepted.

    A node need meet only one of the terms, so each gets the requirement. An empty term fits no node.
    """
    if not nodes:
        return template
    stated = template["spec"].get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED)
    ours = by_node_name("NotIn", nodes)
    terms = [
        term | {"matchFields": [*term.get("matchFields", []), *ours["matchFields"]]}
        for term in filter(None, stated["nodeSelectorTerms"] if stated else ())
    ]
    required = {_REQUIRED: {"nodeSelectorTerms": terms or [ours]}}
    return merge(template, {"spec": {"affinity": {"nodeAffinity": required}}})


def outlasting_node_taints(template: Json) -> Json:
    """Kubernetes would evict a worker that trains on, five minutes after it loses sight of its node.

    The operator replaces a worker that is really lost much sooner, so the limit only backs it up.
    """
    stated = template["spec"].get("tolerations", [])
    if not isinstance(stated, list):  # left for the API server to refuse, with its own message
        return template
    keys = [each.get("key") for each in stated if isinstance(each, dict)]
    ours = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _OUT_OF_SIGHT_SECONDS}
        for key in DOWN_TAINTS
        if key not in keys
    ]
    return template | {"spec": template["spec"] | {"tolerations": [*stated, *ours]}}
