"""Creates drafted runs on a cluster, with their code and data."""

from contextlib import suppress

from mnist_api.errors import MnistError
from mnist_api.fields import assign
from mnist_api.model import Json
from mnist_api.names import API_VERSION, KIND
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.runs import (
    NO_OPERATOR,
    RESOURCE,
    RunResource,
    deletes_claim,
    edit_run,
    name_taken,
    once_seen,
    origins,
)
from mnist_client.messages import tell, warn
from mnist_client.project.archive import Project
from mnist_client.project.config_map import config_map, create_config_map
from mnist_client.submit.base_spec import require_its_code
from mnist_client.submit.data import choose_storage
from mnist_client.submit.draft import Draft
from mnist_client.submit.origin import find_origins
from mnist_client.submit.upload import no_storage, upload

_FIRST_STATUS_SECONDS = 5


def start(cluster: Connection, draft: Draft) -> list[RunResource]:
    """Creates all the runs, or none."""
    large = _prepare(cluster, draft, is_real=True)
    if draft.code and not large:
        create_config_map(cluster, draft.code)
    (first, *others), uploads = draft.resources, bool(large or draft.datasets)
    runs = [_create_with_uploads(cluster, draft, large) if uploads else _create(cluster, first)]
    try:
        claim = _claim_with_uploads(cluster, runs[0]) if others and uploads else None
        for resource in others:
            resource["spec"] |= {"storage": {"claimName": claim}} if claim else {}
            runs.append(_create(cluster, resource))
        if runs[0].claim and (claim or origins(first["spec"])):
            _keep_until_all_are_deleted(cluster, runs[0].claim, runs)
    except BaseException:
        with suppress(MnistError):
            cluster.delete(RESOURCE, *(run.name for run in runs))
        raise
    if not first["spec"].get("storage"):
        _warn_of_defaults(cluster, runs[0])
    return runs


def preview(cluster: Connection, draft: Draft, *, on_server: bool) -> list[Json]:
    """What `start` would create."""
    large = _prepare(cluster, draft, is_real=False)
    for resource in draft.resources if on_server else ():
        _create(cluster, resource, dry_run=True)
    if large:
        warn("the code is too large for a ConfigMap, and only a real submit puts it into the storage")
    for each in draft.datasets:
        warn(f"only a real submit puts {each.origin} into the storage")
    config_maps = [config_map(draft.code, cluster.flags.get("namespace"))] if draft.code and not large else []
    return [*config_maps, *draft.resources]


def _prepare(cluster: Connection, draft: Draft, *, is_real: bool) -> Project | None:
    """Sets the runs' namespace and storage. Returns the code if it has to go into the storage."""
    specs = [each["spec"] for each in draft.resources]
    for resource in draft.resources if "namespace" in cluster.flags else ():
        resource["metadata"]["namespace"] = cluster.flags["namespace"]
    large = draft.code if draft.code and draft.code.is_large else None
    if large and "none" in (specs[0].get("storage") or {}):
        raise no_storage(large)
    _find_all_origins(cluster, specs, also_folders=is_real)
    if is_real:
        before = specs[0].get("storage")
        choose_storage(cluster, specs[0], draft.datasets)
        for spec in specs[1:] if specs[0].get("storage") != before else ():
            spec["storage"] = specs[0]["storage"]
    if draft.earlier and not draft.code:
        require_its_code(draft.earlier, specs[0])
    _warn_if_not_kept(specs[0].get("storage"))
    return large


def _find_all_origins(cluster: Connection, specs: list[Json], *, also_folders: bool) -> None:
    """Asks the cluster once for all the runs that start from the same."""
    found: dict[str, Json] = {}
    for spec in specs:
        named = origins(spec)
        if also_folders or any("/" not in text for text in named.values()):
            if repr(named) not in found:
                find_origins(cluster, spec)
                found[repr(named)] = {**origins(spec), "storage": spec.get("storage")}
            for field, value in found[repr(named)].items():
                assign(spec, field, value)


def _create_with_uploads(cluster: Connection, draft: Draft, project: Project | None) -> RunResource:
    """Creates the first run. If the upload fails it could never start, so it goes with its own claim."""
    first = draft.resources[0]
    run = _create(cluster, first | {"spec": first["spec"] | {"suspend": True}})
    try:
        run = upload(cluster, run, project, draft.datasets)
        return run if first["spec"].get("suspend") else edit_run(cluster, run, {"suspend": False})
    except BaseException:
        with suppress(MnistError):
            cluster.delete(RESOURCE, run.name)
            for claim in cluster.items("persistentvolumeclaims", selector=run.pod_selector):
                cluster.delete("persistentvolumeclaim", claim["metadata"]["name"])
        raise


def _create(cluster: Connection, resource: Json, *, dry_run: bool = False) -> RunResource:
    try:
        return RunResource(cluster.create(resource, dry_run=dry_run))
    except ClusterError as error:
        if not error.already_exists:
            raise
        raise name_taken(resource["metadata"].get("name")) from None


def _claim_with_uploads(cluster: Connection, first: RunResource) -> str | None:
    is_own = "claimTemplate" in first.storage
    if not is_own or not (claim := cluster.get("persistentvolumeclaim", str(first.claim))):
        return None
    tell(f"The runs share the claim {first.claim}, which has the upload.")
    if "ReadWriteMany" not in claim["spec"]["accessModes"]:
        warn(
            "only one node at a time can mount that claim: to use several, give the sweep ReadWriteMany or S3"
        )
    return first.claim


def _keep_until_all_are_deleted(cluster: Connection, name: str, runs: list[RunResource]) -> None:
    """A claim that goes with one run now holds the files of these too."""
    claim = cluster.get("persistentvolumeclaim", name)
    owners = (claim and claim["metadata"].get("ownerReferences")) or []
    if not any(each["kind"] == KIND for each in owners):
        return
    new = [run for run in runs if run.uid not in {each["uid"] for each in owners}]
    owners += [{"apiVersion": API_VERSION, "kind": KIND, "name": run.name, "uid": run.uid} for run in new]
    cluster.patch("persistentvolumeclaim", name, {"metadata": {"ownerReferences": owners}})
    warn(f"the claim {name} is deleted with the last run that uses it: fetch the models before that")


def _warn_if_not_kept(storage: Json | None) -> None:
    if storage and "none" in storage:
        fix = "pass --claim NAME, or --set storage.claimTemplate.size=10Gi"
        warn(f"the run has no storage, so its model will not be kept and a restart begins at step 0: {fix}")
    elif deletes_claim(storage or {}):
        warn("the run's claim is deleted with the run, and the model with it: fetch the model before that")


def _warn_of_defaults(cluster: Connection, run: RunResource) -> None:
    """Only the operator knows the chart's default storage."""
    if seen := once_seen(cluster, run, _FIRST_STATUS_SECONDS):
        _warn_if_not_kept((seen.status.defaults or {}).get("storage"))
    else:
        warn(NO_OPERATOR)
