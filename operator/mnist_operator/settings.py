"""How the chart configures the operator."""

import os
from typing import Literal, Self

from pydantic import Field, ValidationError

from mnist_api.model import Json, Record
from mnist_api.names import GPU_RESOURCE
from mnist_api.pod import POD_SECURITY
from mnist_api.spec import Toleration
from mnist_api.storage import NoStorage, Storage


class GpuDefaults(Record):
    """The GPU pool. CPU runs take none of this, so they stay off it."""

    resource_name: str = GPU_RESOURCE
    device_class: str | None = None
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[Toleration] = Field(default_factory=list)
    runtime_class_name: str | None = None


class Defaults(Record):
    """What a run gets unless its spec says otherwise.

    Runs store these, and after a rollback an older operator reads them. So a new default is a new field
    of this class or of GpuDefaults, where every release skips what it does not know, and the field's own
    default is what runs got before it existed.
    """

    image: str
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    image_pull_secrets: list[Json] = Field(default_factory=list)
    priority_class_name: str | None = None
    storage: Storage = Field(default_factory=lambda: Storage(none=NoStorage()))
    gpu: GpuDefaults = Field(default_factory=GpuDefaults)
    pod_security_context: Json = POD_SECURITY
    supervisor_image: str | None = None
    """Its init container copies the supervisor into a script's pod. Without it, every image must hold one."""
    image_has_supervisor: bool | None = None
    """`image` is this release's own, and not one that the admin chose."""
    ends_hangs_early: bool | None = None
    """Without it, an absent recovery.stallTimeoutSeconds counts as set to 300."""
    serves_claims: bool | None = None
    """Its images can serve a claim, and use one that is served."""

    @classmethod
    def stored(cls, stored: Json) -> tuple[Self, set[str]]:
        """Reads those of any release. Also names the fields whose values this one does not understand."""
        try:
            return cls.model_validate(stored, extra="ignore"), set()
        except ValidationError as error:
            unread = {str(each["loc"][0]) for each in error.errors()}
        rest = {"image": ""} | {name: value for name, value in stored.items() if name not in unread}
        return cls.model_validate(rest, extra="ignore"), unread


class NetworkPolicySettings(Record):
    metrics_from: list[Json]
    """NetworkPolicy peers that may read a trainer's metrics and progress."""


class ChartSettings(Record):
    defaults: Defaults
    namespaces: list[str] = Field(default_factory=list)
    """The namespaces to serve, or all."""
    network_policy: NetworkPolicySettings | None = None
    lease: str | None = None
    """The namespace/name of the Lease that elects the leader. Without it this replica always leads."""
    port: int = 8080

    @classmethod
    def from_environment(cls) -> Self:
        def variable(name: str) -> str:
            return os.environ.get(f"MNIST_OPERATOR_{name}", "")

        policy = variable("NETWORK_POLICY")
        return cls(
            defaults=Defaults.model_validate_json(variable("DEFAULTS") or "{}", extra="ignore"),
            namespaces=[name.strip() for name in variable("NAMESPACES").split(",") if name.strip()],
            network_policy=NetworkPolicySettings.model_validate_json(policy) if policy else None,
            lease=variable("LEASE") or None,
            port=int(variable("PORT") or cls.model_fields["port"].default),
        )
