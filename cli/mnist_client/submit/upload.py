"""Puts data, or a project that no ConfigMap holds, into a run's storage, which is suspended until then.

Only the operator knows the chart's default storage, and only it makes a run's own claim.
"""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from mnist_api.errors import MnistError
from mnist_api.export import ARCHIVES_MODULE, UPLOADS_MODULE
from mnist_api.reasons import Reason
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.runs import NO_OPERATOR, OPERATOR_PATIENCE_SECONDS, RunResource, get_run, once_seen
from mnist_client.messages import tell
from mnist_client.project.archive import Project, largest_part
from mnist_client.storage_pod.access import StorageAccess, access_to
from mnist_client.storage_pod.pod import storage_pod
from mnist_client.storage_pod.store import StoreCommands
from mnist_client.submit.dataset import Dataset

_POD_SECONDS = 600


def no_storage(project: Project) -> MnistError:
    largest = largest_part(project.entries)
    return MnistError(
        f"--code is {len(project.archive) / 1e6:.1f} MB, too much for a ConfigMap, and the run has no "
        f"storage: pass --claim NAME, or list what is large in .gitignore, such as {largest}"
    )


def upload(
    cluster: Connection, run: RunResource, project: Project | None, datasets: Sequence[Dataset]
) -> RunResource:
    """Returns the run with its status, which says where the files went."""
    run = _once_storage_is_known(cluster, run, project)
    access = access_to(run, writable=True)
    if project:
        tell(f"Sending {len(project.archive) / 1e6:.1f} MB of code to the run's storage.")
        with storage_pod(cluster, access, timeout=_POD_SECONDS) as store:
            store.run(
                ARCHIVES_MODULE, "put", project.digest, write=lambda stream: stream.write(project.archive)
            )
    for dataset in datasets:
        _send(cluster, access, dataset)
    return run


def _once_storage_is_known(cluster: Connection, run: RunResource, project: Project | None) -> RunResource:
    if (seen := once_seen(cluster, run, OPERATOR_PATIENCE_SECONDS)) is None:
        raise MnistError(NO_OPERATOR)
    if seen.status.reason == Reason.INVALID_SPEC:
        raise MnistError(seen.status.message or Reason.INVALID_SPEC)
    if seen.status.storage is None:
        raise no_storage(project) if project else MnistError("the run has no storage: pass --claim NAME")
    claim, deadline = seen.status.storage.claim_name, time.monotonic() + OPERATOR_PATIENCE_SECONDS
    is_own = "claimTemplate" in seen.storage
    while claim and is_own and not cluster.get("persistentvolumeclaim", claim):
        status = get_run(cluster, run.name).status
        if status.reason == Reason.CREATE_REFUSED or time.monotonic() > deadline:
            raise MnistError(f"the run's claim was not made: {status.message}")
        time.sleep(0.2)
    return seen


def _send(cluster: Connection, access: StorageAccess, dataset: Dataset) -> None:
    """A new pod goes on where one has ended, as it does after an hour, for as long as that gets further."""
    left = len(dataset.files) + 1
    failure = MnistError(f"{dataset.origin} did not arrive whole: submit again")
    while True:
        with storage_pod(cluster, access, timeout=_POD_SECONDS) as store:
            if not (names := _missing(store, dataset)):
                return tell(f"The storage has {dataset.origin} already, as {dataset.path}.")
            if len(names) >= left:
                raise failure
            left = len(names)
            try:
                send_files(store, dataset, names)
                if not _missing(store, dataset):
                    return None
            except ClusterError as error:
                failure = error


def send_files(store: StoreCommands, dataset: Dataset, names: list[str]) -> None:
    """Only those that the storage cannot take from its other uploads."""
    wanted = json.dumps({name: [dataset.files[name].size, dataset.files[name].sha256] for name in names})
    with suppress(ClusterError):  # the image of an earlier release has no such command
        store.run(UPLOADS_MODULE, "reuse", dataset.digest, write=lambda stream: stream.write(wanted.encode()))
    rest = _missing(store, dataset)
    if reused := set(names).difference(rest):
        tell(f"The storage has {dataset.describe(reused)} from earlier uploads.")
    if rest:
        tell(f"Sending {dataset.describe(rest)} to the run's storage, as {dataset.path}.")
        store.run(UPLOADS_MODULE, "put", dataset.digest, write=partial(dataset.pack, names=rest))


def _missing(store: StoreCommands, dataset: Dataset) -> list[str]:
    stored = set(json.loads(store.run(UPLOADS_MODULE, "list", dataset.digest)))
    return [name for name in dataset.files if name not in stored]
