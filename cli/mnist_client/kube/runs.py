"""MnistTrainings as the cluster has them."""

import json
import secrets
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import cached_property
from urllib.parse import urlencode

from mnist_api import names
from mnist_api.errors import MnistError
from mnist_api.fields import flatten
from mnist_api.model import Json
from mnist_api.status import Status
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.objects import KubeObject
from mnist_client.messages import suggestion, warn

RESOURCE = f"{names.PLURAL}.{names.GROUP}"
NO_OPERATOR = (
    "the run has no status yet: check that the operator is running, and that it watches this namespace"
)
OPERATOR_PATIENCE_SECONDS = 30
OUTAGE_SECONDS = 120
_ORIGIN_FIELDS = ("resumeFrom", "recipe.initFrom")


class RunResource(KubeObject):
    @property
    def swept(self) -> Json:
        """Its values of what its sweep varies."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.annotations.get(names.SWEEP_ANNOTATION, "")))
        return {}

    @property
    def pod_selector(self) -> str:
        return f"{names.UID_LABEL}={self.uid},!{names.SPARE_LABEL}"

    @property
    def processes(self) -> int:
        """Ranks in each worker."""
        return int(self.spec.get("gpusPerWorker") or self.spec.get("processesPerWorker") or 1)

    @property
    def world_size(self) -> int:
        return int(self.status.size or self.spec.get("workers", 1)) * self.processes

    @property
    def storage(self) -> Json:
        """Its spec's, else the chart's default."""
        return self.spec.get("storage") or (self.status.defaults or {}).get("storage") or {}

    @property
    def claim(self) -> str | None:
        return (self.status.storage and self.status.storage.claim_name) or self.storage.get("claimName")

    @property
    def folder(self) -> str:
        """In its storage. Empty if it has none."""
        return self.status.storage.folder if self.status.storage else ""

    @cached_property
    def status(self) -> Status:
        return Status.model_validate(self.raw_status)


def code_field(spec: Json) -> str:
    return "script.code" if spec.get("script") else "recipe.code"


def code_of(spec: Json) -> Json:
    return (spec.get("script") or spec.get("recipe") or {}).get("code") or {}


def origins(spec: Json) -> dict[str, str]:
    """The runs or folders that a spec starts from, by the fields that name them."""
    return {field: text for field in _ORIGIN_FIELDS if (text := flatten(spec).get(field))}


def is_shared(storage: Json) -> bool:
    """Whether it is a claim or a bucket that any run may name."""
    return "claimName" in storage or "s3" in storage


def deletes_claim(storage: Json) -> bool:
    """Whether the claim goes with the run."""
    return str((storage.get("claimTemplate") or {}).get("whenDeleted")).lower() == "delete"


def manifest(metadata: Json, spec: Json) -> Json:
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def find_run(cluster: Connection, name: str) -> RunResource | None:
    resource = cluster.get(RESOURCE, name)
    return RunResource(resource) if resource else None


def get_run(cluster: Connection, name: str) -> RunResource:
    if run := find_run(cluster, name):
        return run
    raise no_such_run(name, [each.name for each in list_runs(cluster)])


def no_such_run(
    name: str, known: list[str], where: str = "this namespace", listing: str = "`kubectl get mnist -A`"
) -> MnistError:
    fix = suggestion(name, known) or f"{listing} lists all"
    return MnistError(f"there is no run {name} in {where}: {fix}")


def name_taken(name: str) -> MnistError:
    return MnistError(f"the run {name} exists already: give another NAME, or delete it first")


def list_runs(cluster: Connection, selector: str = "", *, everywhere: bool = False) -> list[RunResource]:
    return [RunResource(each) for each in cluster.items(RESOURCE, selector=selector, everywhere=everywhere)]


def edit_run(cluster: Connection, run: RunResource, changes: Json) -> RunResource:
    return RunResource(cluster.patch(RESOURCE, run.name, {"spec": changes}))


def changes(
    cluster: Connection, runs: list[RunResource], outage: float, check: Callable[[], None]
) -> Generator[list[RunResource]]:
    """Yields what is left of one run or of a sweep's runs, now and after every change.

    It bears with a cluster that is away for `outage` seconds.
    """
    yield runs
    first, order = runs[0], [run.uid for run in runs]
    query = {"fieldSelector": f"metadata.name={first.name}"}
    if len(runs) > 1:
        query = {"labelSelector": f"{names.SWEEP_LABEL}={first.labels[names.SWEEP_LABEL]}"}
    path = f"/apis/{names.API_VERSION}/namespaces/{first.namespace}/{names.PLURAL}?{urlencode(query)}"
    failing_since = None
    while True:
        try:
            for known in _list_and_watch(cluster.checking(check), path):
                failing_since = None
                yield (runs := [known[uid] for uid in order if uid in known])
        except ClusterError as error:
            if error.forbidden or (failing_since and time.monotonic() > failing_since + outage):
                raise
            if failing_since is None:
                failing_since = time.monotonic()
                warn(f"lost the cluster, trying again: {error}")
            yield runs
        time.sleep(1)


def _list_and_watch(cluster: Connection, path: str) -> Generator[dict[str, RunResource]]:
    """The runs by their uids. A list comes first, as a watch alone may say nothing until the next change."""
    listing = cluster.read(path)
    yield (known := {run.uid: run for run in map(RunResource, listing["items"])})
    since = f"watch=true&timeoutSeconds=300&resourceVersion={listing['metadata']['resourceVersion']}"
    with cluster.watch(f"{path}&{since}") as events:
        for event in (json.loads(line) for line in events if line.endswith(b"\n")):
            run = RunResource(event["object"])
            if event["type"] == "DELETED":
                known.pop(run.uid, None)
            elif event["type"] == "MODIFIED":
                known[run.uid] = run
            yield known


def once_seen(cluster: Connection, run: RunResource, seconds: float) -> RunResource | None:
    """The run with its first status, or None if the operator writes none in time."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if (run := get_run(cluster, run.name)).status.phase:
            return run
        time.sleep(0.2)
    return None


def chart_defaults(cluster: Connection, *, seconds: float = OPERATOR_PATIENCE_SECONDS) -> Json:
    """Reads the chart's defaults from the status of an idle run, which needs no right to the operator."""
    name = f"mnist-defaults-{secrets.token_hex(3)}"
    idle = manifest({"name": name}, {"suspend": True, "storage": {"none": {}}})
    try:
        seen = once_seen(cluster, RunResource(cluster.create(idle)), seconds)
    finally:
        cluster.delete(RESOURCE, name)
    if seen is None or not seen.status.defaults:
        raise MnistError(
            "the operator does not say what the chart's defaults are: "
            "check that it is running, or for a fetch pass --image"
        )
    return seen.status.defaults
