"""Where a run's files are, and what a pod needs to read them. The run itself may be gone."""

from dataclasses import dataclass

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.names import NAME_LABEL
from mnist_api.pod import STORAGE_MOUNT
from mnist_client.cluster.connection import Cluster
from mnist_client.trainings import Training, chart_defaults, find_run


@dataclass(frozen=True, kw_only=True)
class Source:
    claim: str | None
    s3: Json | None
    folder: str | None
    """None if the pod has to look for it by the run's name."""
    image: str
    defaults: Json
    """The chart's."""
    spec: Json
    """The run's, or empty."""
    writable: bool = False
    tracks: bool = False
    """Whether the pod gets the run's login to its tracker."""

    @property
    def root(self) -> str:
        return str(self.s3["url"]) if self.s3 else STORAGE_MOUNT

    @property
    def where(self) -> str:
        return f"on claim {self.claim}" if self.claim else f"in {self.root}"


def locate(
    cluster: Cluster, name: str, *, storage: Json | None, folder: str | None, image: str | None
) -> Source:
    """`storage` and `folder` are the user's word, which holds even if a namesake of the run exists."""
    run = find_run(cluster, name)
    if run and run.status.defaults:
        defaults = run.status.defaults
    else:
        defaults = _defaults_if_told(cluster) if image else chart_defaults(cluster)
    if storage is None and run:
        if run.status.start_time is None:
            raise MnistError(f"{run.name} has not started, so it has no files: watch it first")
        storage = storage_of(run)
        assert run.status.storage
        folder = folder or run.status.storage.folder
    storage = storage or _left_behind(cluster, name, defaults)
    spec = run.spec if run else {}
    return Source(
        claim=storage.get("claimName"),
        s3=storage.get("s3"),
        folder=folder,
        image=image or storage_image(spec, defaults),
        defaults=defaults,
        spec=spec,
    )


def storage_image(spec: Json, defaults: Json) -> str:
    """One that knows the storage's layout, and that the run needs anyway. A script's own image does not."""
    own = str(spec.get("image") or defaults["image"])
    if "script" not in spec or (own == defaults["image"] and defaults.get("imageHasSupervisor")):
        return own
    return str(defaults.get("supervisorImage") or own)


def _defaults_if_told(cluster: Cluster) -> Json:
    """With --image, fetch needs no operator. But only the operator knows which user a pod may run as."""
    try:
        return chart_defaults(cluster, seconds=5)
    except MnistError:
        return {}


def storage_of(run: Training) -> Json:
    status = run.status
    if status.storage is None:
        raise MnistError(f"{run.name} has no storage, so its model is not kept: submit it with --claim NAME")
    if status.storage.claim_name:
        return {"claimName": status.storage.claim_name}
    return dict(run.storage)


def source_of(run: Training, *, writable: bool = False) -> Source:
    storage, defaults = storage_of(run), run.status.defaults or {}
    return Source(
        claim=storage.get("claimName"),
        s3=storage.get("s3"),
        folder=run.status.storage.folder if run.status.storage else None,
        image=storage_image(run.spec, defaults),
        defaults=defaults,
        spec=run.spec,
        writable=writable,
    )


def own_claims(cluster: Cluster, name: str) -> list[Json]:
    """Those that the operator has made for runs of this name."""
    # Compared here: the label of a long name is its start and a hash.
    return [
        claim
        for claim in cluster.items("persistentvolumeclaims", selector=NAME_LABEL)
        if (label := claim["metadata"]["labels"][NAME_LABEL]) == name
        or (len(name) > 63 and label[:54] == name[:54])
    ]


def _left_behind(cluster: Cluster, name: str, defaults: Json) -> Json:
    """The claim that the operator made for the run, else the storage that the chart gives all runs."""
    claims = [claim["metadata"]["name"] for claim in own_claims(cluster, name)]
    if len(claims) > 1:
        raise MnistError(f"{len(claims)} deleted runs were named {name}: pass --claim {' or '.join(claims)}")
    if claims:
        return {"claimName": claims[0]}
    if {"claimName", "s3"} & (shared := dict(defaults.get("storage") or {})).keys():
        return shared
    raise MnistError(
        f"there is no run {name} in this namespace, and no claim of its own: "
        "if it was deleted, say where its files are with --claim or --s3"
    )
