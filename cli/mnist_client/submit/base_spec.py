"""What a new run starts from: a file, standard input, or an earlier run."""

import copy
import sys
from pathlib import Path

from mnist_api.errors import MnistError
from mnist_api.manifest import read_manifest
from mnist_api.model import Json
from mnist_api.names import SWEEP_ANNOTATION, SWEEP_LABEL
from mnist_client.kube.runs import RunResource, code_of

# The rest of a live object's metadata is the server's.
_OWN_METADATA = ("name", "generateName", "namespace", "labels", "annotations")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def from_file(path: Path) -> tuple[Json, Json]:
    """The metadata, and the spec with only what the file states."""
    is_piped = str(path) == "-"
    found = read_manifest(sys.stdin.buffer, called="standard input") if is_piped else read_manifest(path)
    metadata = {key: found.metadata[key] for key in _OWN_METADATA if found.metadata.get(key)}
    if isinstance(annotations := metadata.get("annotations"), dict):
        annotations.pop(_LAST_APPLIED, None)
        # A copy of a sweep's run is not of the sweep.
        if annotations.pop(SWEEP_ANNOTATION, None) and isinstance(labels := metadata.get("labels"), dict):
            labels.pop(SWEEP_LABEL, None)
    return metadata, found.spec.model_dump(mode="json", by_alias=True, exclude_unset=True)


def from_run(run: RunResource) -> tuple[Json, Json]:
    """A variation starts now and from step 0, in the same queue.

    Other labels stay behind, or Argo CD or Flux would take the new run for theirs and prune it.
    """
    spec = {key: value for key, value in run.spec.items() if key not in ("suspend", "resumeFrom")}
    metadata: Json = {"generateName": f"{run.name[:57].rstrip('.-')}-"}
    for part, stated in (("labels", run.labels), ("annotations", run.annotations)):
        if queue := {key: value for key, value in stated.items() if "kueue.x-k8s.io/" in key}:
            metadata[part] = queue
    return metadata, copy.deepcopy(spec)


def code_beside(manifest: Path | None, spec: Json) -> list[Path]:
    """The folder that a manifest's code.path names on this machine, where mnist-train would take it from."""
    if manifest is None or (path := code_of(spec).get("path")) is None:
        return []
    return [folder] if (folder := manifest.parent / path).is_dir() else []


def bring_code(spec: Json, earlier: RunResource) -> None:
    """A script that continues another, and has no code or image of its own, gets that one's code."""
    if not (script := spec["script"]).get("code") and spec.get("image") in (None, earlier.spec.get("image")):
        theirs = earlier.spec.get("script") or {}
        spec["script"] = {key: theirs[key] for key in ("code", "requirements") if key in theirs} | script


def require_a_model(first: RunResource) -> None:
    if first.spec.get("script"):
        raise MnistError(
            f"{first.name} is a script's run, which has no model for --init-from: "
            "continue it with --resume-from, which also brings its work/ folder"
        )


def require_its_code(earlier: RunResource, spec: Json) -> None:
    """A variation gets a new claim from a template, which does not hold the earlier run's archive."""
    path, claim = code_of(spec).get("path"), earlier.status.storage and earlier.status.storage.claim_name
    is_on_claim = claim and path and "://" not in path and path == code_of(earlier.spec).get("path")
    storage = spec.get("storage") or (earlier.status.defaults or {}).get("storage") or {}
    if is_on_claim and storage.get("claimName") != claim:
        raise MnistError(f"the code of {earlier.name} is on its claim: pass --code again, or --claim {claim}")
