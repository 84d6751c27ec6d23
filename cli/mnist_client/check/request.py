"""What a user asks of a check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from mnist_api.errors import MnistError
from mnist_api.fields import assign
from mnist_api.manifest import parse_spec
from mnist_api.model import Json
from mnist_api.names import GPU_RESOURCE
from mnist_client.project.archive import Project
from mnist_client.project.config_map import reference
from mnist_client.project.modules import choose_model

SETTABLE = ("recipe", "resources", "env", "tolerations", "image", "podTemplate")
# A GPU needs a heavy load to show a fault.
GPU_LOAD, CPU_LOAD = ("torchvision.models:resnet50", 2048), ("fast", 64)


@dataclass(frozen=True, kw_only=True)
class Check:
    """The flags of `kubectl mnist check`. Times are in seconds."""

    node_selector: str | None = None
    duration: float = 30
    expect_nodes: int | None = None
    expect_gpus: int | None = None
    min_bandwidth: float | None = None
    max_step_ms: float | None = None
    max_slowdown: float = 1.3
    join_timeout: float = 600
    tolerations: Sequence[str] = ()
    include_cordoned: bool = False
    gpu_resource_name: str = GPU_RESOURCE
    cpu: bool = False
    workers_per_node: int = 1
    model: str | None = None
    code: Sequence[str | PathLike[str]] = ()
    batch_size: int | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def load(self) -> tuple[str, int]:
        """The model, and the images in a step of one device."""
        model, batch_size = CPU_LOAD if self.cpu else GPU_LOAD
        return self.model or model, self.batch_size or batch_size

    def spec(self, code: Project | None) -> Json:
        """The fields that the user has chosen: the model, resources, tolerations and the like."""
        spec: Json = {"recipe": {"model": self.load[0]}}
        if code:
            spec["recipe"] = {"model": choose_model(code.entries, self.model), "code": reference(code)}
        for path, value in self.fields.items():
            assign(spec, path, value)
        parse_spec(spec)
        if fixed := sorted(spec.keys() - set(SETTABLE)):
            raise MnistError(f"the check decides {fixed[0]} itself: --set takes {', '.join(SETTABLE)}")
        spec |= {} if self.cpu else {"gpuResourceName": self.gpu_resource_name}
        cordon = ["node.kubernetes.io/unschedulable"] if self.include_cordoned else []
        for key in (*self.tolerations, *cordon):
            toleration = {"key": key.partition("=")[0].partition(":")[0], "operator": "Exists"}
            spec.setdefault("tolerations", []).append(toleration)
        return spec
