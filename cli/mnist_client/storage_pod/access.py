"""Where a run's files are, and what a pod needs to reach them."""

from dataclasses import dataclass, field

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.pod import STORAGE_MOUNT
from mnist_client.kube.runs import RunResource


@dataclass(frozen=True, kw_only=True)
class StorageAccess:
    storage: Json
    """A claimName or s3, as in a spec."""
    defaults: Json
    """The chart's."""
    spec: Json = field(default_factory=dict)
    """The run's, if there is one."""
    stated_image: str | None = None
    writable: bool = False
    tracks: bool = False
    """Whether the pod gets the run's login to its tracker."""

    @property
    def claim(self) -> str | None:
        return self.storage.get("claimName")

    @property
    def s3(self) -> Json:
        return self.storage.get("s3") or {}

    @property
    def root(self) -> str:
        return str(self.s3.get("url", STORAGE_MOUNT))

    @property
    def where(self) -> str:
        return f"on claim {self.claim}" if self.claim else f"in {self.root}"

    @property
    def image(self) -> str:
        """The chart's trainer if the run uses it anyway, else the supervisor's. Both have mnist_store."""
        if self.stated_image:
            return self.stated_image
        own = str(self.spec.get("image") or self.defaults["image"])
        is_charts = own == self.defaults["image"] and self.defaults.get("imageHasSupervisor")
        return own if is_charts else str(self.defaults.get("supervisorImage") or own)


def access_to(run: RunResource, *, writable: bool = False, tracks: bool = False) -> StorageAccess:
    storage, defaults = storage_of(run), run.status.defaults or {}
    return StorageAccess(storage=storage, defaults=defaults, spec=run.spec, writable=writable, tracks=tracks)


def storage_of(run: RunResource) -> Json:
    if run.status.storage is None:
        raise MnistError(f"{run.name} has no storage, so its model is not kept: submit it with --claim NAME")
    return {"claimName": run.claim} if run.claim else run.storage


def require_started(run: RunResource) -> None:
    if run.status.start_time is None:
        raise MnistError(f"{run.name} has not started, so it has no files: watch it first")
