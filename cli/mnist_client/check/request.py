"""From what a user asks of a check to its verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from mnist_api.errors import MnistError
from mnist_api.fields import assign
from mnist_api.manifest import parse_spec
from mnist_api.model import Json
from mnist_api.names import GPU_RESOURCE
from mnist_client.check.assessment import Limits, PoolReport, judge
from mnist_client.check.manifest import Orders
from mnist_client.check.pool import find_pool
from mnist_client.check.rounds import check_pool
from mnist_client.kube.connection import Connection
from mnist_client.project.modules import Code

SETTABLE = ("recipe", "resources", "env", "tolerations", "image", "podTemplate")
# The model, and the images in a step of one device. A GPU needs a heavy load to show a fault.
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

    def run(self, cluster: Connection) -> PoolReport:
        code = Code.read([Path(each) for each in self.code]) if self.code else None
        usual_model, usual_batch = CPU_LOAD if self.cpu else GPU_LOAD
        spec = self._spec(code.model(self.model) if code else self.model or usual_model, code)
        gpu = None if self.cpu else self.gpu_resource_name
        pool = find_pool(cluster, self.node_selector, gpu=gpu, include_cordoned=self.include_cordoned)
        if code:
            code.store(cluster)
        orders = Orders(
            spec=spec,
            duration=self.duration,
            join_timeout=self.join_timeout,
            batch_size=self.batch_size or usual_batch,
            workers_per_node=self.workers_per_node,
        )
        outcome = check_pool(cluster, pool.gpus, orders)
        limits = Limits(
            max_slowdown=self.max_slowdown,
            nodes=self.expect_nodes,
            gpus=self.expect_gpus,
            gigabytes_per_second=self.min_bandwidth,
            step_milliseconds=self.max_step_ms,
        )
        return judge(outcome.rounds, [*pool.findings, *outcome.findings], limits)

    def _spec(self, model: str | None, code: Code | None) -> Json:
        spec: Json = {"recipe": {"model": model} | ({"code": {"configMapName": code.name}} if code else {})}
        for path, value in self.fields.items():
            assign(spec, path, value)
        parse_spec(spec)
        if fixed := sorted(spec.keys() - set(SETTABLE)):
            raise MnistError(f"the check decides {fixed[0]} itself: --set takes {', '.join(SETTABLE)}")
        spec |= {} if self.cpu else {"gpuResourceName": self.gpu_resource_name}
        for key in (*self.tolerations, *["node.kubernetes.io/unschedulable"] * self.include_cordoned):
            toleration = {"key": key.partition("=")[0].partition(":")[0], "operator": "Exists"}
            spec.setdefault("tolerations", []).append(toleration)
        return spec
