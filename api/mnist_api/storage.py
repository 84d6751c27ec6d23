"""Where a run keeps its checkpoints, model and result."""

from typing import Annotated, Literal

from pydantic import Field

from mnist_api.model import AnyCase, Input, ObjectName, Rule

AccessMode = Annotated[Literal["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"], AnyCase]
_SIZE_PATTERN = r"^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$"


class ClaimTemplate(Input):
    size: str = Field(default="1Gi", max_length=32, pattern=_SIZE_PATTERN)
    """The size to request. It grows if the checkpoints need more, where its class allows."""
    storage_class_name: Annotated[str, Field(max_length=253)] | None = None
    """The storage class. The cluster's default if absent."""
    access_modes: list[AccessMode] = Field(default=[], max_length=3)
    """If empty, ReadWriteOnce, and served to workers on any nodes. If stated, the workers mount the claim,
    so ReadWriteOnce keeps them on one node."""
    when_deleted: Annotated[Literal["Retain", "Delete"], AnyCase] = "Retain"
    """What becomes of the claim when the run is deleted."""


class S3(Input):
    url: str = Field(max_length=512, pattern=r"^s3://[^/\s]+(/.*)?$")
    """s3://bucket/prefix. The bucket must exist."""
    endpoint: str | None = Field(default=None, max_length=512, pattern=r"^https?://\S+$")
    """The server's URL, for anything but AWS."""
    region: str | None = Field(default=None, max_length=64)
    """The bucket's region."""
    secret_name: ObjectName | None = None
    """A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without it the keys come from
    the pod's service account (podTemplate.spec.serviceAccountName)."""


class NoStorage(Input):
    pass


class Storage(Input):
    claim_name: ObjectName | None = None
    """An existing PersistentVolumeClaim. Many runs can share it: each has its own folder."""
    claim_template: ClaimTemplate | None = None
    """A claim that the operator creates for this run."""
    s3: S3 | None = Field(default=None, alias="s3")
    """S3-compatible storage."""
    none: NoStorage | None = None
    """Keep nothing: a restart begins at step 0, and the model ends with its pod."""

    rules = (
        Rule(
            cel="[has(self.claimName), has(self.claimTemplate), has(self.s3), has(self.none)]"
            ".exists_one(given, given)",
            holds=lambda storage: len(storage.to_json()) == 1,
            message="set exactly one of claimName, claimTemplate, s3 and none",
        ),
    )
