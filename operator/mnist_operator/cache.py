"""The runs, their Jobs and pods, and the nodes, as the watches and our own calls last showed them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mnist_api.model import Json
from mnist_api.names import UID_LABEL
from mnist_api.reasons import Reason
from mnist_operator.cluster import ApiKind
from mnist_operator.manifests.spares import spare_name
from mnist_operator.observed import RESERVATION_LABEL, Job, NodeState, Observed, Reservation, Rival, WorkerPod
from mnist_operator.policies.cause import lacks_quota
from mnist_operator.settings import Defaults
from mnist_operator.training import SERVER_SUFFIX, Training

logger = logging.getLogger(__name__)

WATCHED = (ApiKind.TRAINING, ApiKind.JOB, ApiKind.POD)


@dataclass(frozen=True, slots=True)
class _Cached:
    kind: ApiKind
    namespace: str
    run: str
    version: int
    value: Training | Job | Reservation | WorkerPod


class Nodes:
    """A node never goes back to an older version. `on_change` hears of each that fails, returns or goes."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self.by_name: dict[str, NodeState] = {}
        self._versions: dict[str, int] = {}
        self.readable = False
        """An operator that is confined to some namespaces may have no right to nodes."""

    def put(self, resource: Json) -> None:
        name, version = resource["metadata"]["name"], int(resource["metadata"]["resourceVersion"])
        if version <= self._versions.get(name, 0):
            return
        known, node = self.by_name.get(name), NodeState.parse(resource)
        self.by_name[name], self._versions[name] = node, version
        if node.ready != (known is None or known.ready):
            self._on_change(name)

    def remove(self, name: str) -> None:
        if self.by_name.pop(name, None):
            del self._versions[name]
            self._on_change(name)

    def keep_only(self, listed: set[str], version: int) -> None:
        """Drops what a listing at `version` should have held."""
        for name in self.by_name.keys() - listed:
            if self._versions[name] <= version:
                self.remove(name)


class Cache:
    """Runs are keyed by uid. An object never goes back to an older version, or returns once deleted."""

    def __init__(self, defaults: Defaults, on_change: Callable[[str], None]) -> None:
        self._defaults, self._on_change = defaults, on_change
        self._entries: dict[str, _Cached] = {}
        self._family: defaultdict[str, set[str]] = defaultdict(set)
        self._unschedulable: dict[str, str] = {}
        self._deleted: set[str] = set()
        self._deleted_earlier: set[str] = set()
        self.events_heard: Counter[ApiKind] = Counter()
        self.nodes = Nodes(self._node_changed)

    def _node_changed(self, node: str) -> None:
        for entry in self._entries.values():
            if isinstance(entry.value, WorkerPod) and entry.value.node == node and not entry.value.ended:
                self._on_change(entry.run)

    def hear(self, kind: ApiKind, resource: Json, *, deleted: bool) -> None:
        """Takes in an event of a watch."""
        self.events_heard[kind] += 1
        if kind is ApiKind.NODE and deleted:
            self.nodes.remove(resource["metadata"]["name"])
        elif kind is ApiKind.NODE:
            self.nodes.put(resource)
        elif deleted:
            self.remove(resource["metadata"]["uid"])
        else:
            self.put(kind, resource)

    def put(self, kind: ApiKind, resource: Json) -> bool:
        """Whether this was news."""
        metadata = resource["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        known = self._entries.get(uid)
        if uid in self._deleted or uid in self._deleted_earlier or (known and known.version >= version):
            return False
        try:
            run = uid if kind is ApiKind.TRAINING else metadata["labels"][UID_LABEL]
            run, is_server = run.removesuffix(SERVER_SUFFIX), run.endswith(SERVER_SUFFIX)
            value = self._parse(kind, resource)
        except Exception as error:  # anyone can put our label on anything, and it must not stop the rest
            name = f"{metadata['namespace']}/{metadata['name']}"
            logger.warning("ignoring %s %s: %r", kind.name.lower(), name, error)
            return False
        if known and known.run != run:
            self._forget(uid)
        self._entries[uid] = _Cached(kind, metadata["namespace"], run, version, value)
        self._family[run].add(uid)
        if isinstance(value, WorkerPod) and value.lacks_room and not (value.spare or is_server):
            self._unschedulable[uid] = run
        else:
            self._unschedulable.pop(uid, None)
        if known is None or known.value != value:
            self._on_change(run)
        return True

    def _parse(self, kind: ApiKind, resource: Json) -> Training | Job | Reservation | WorkerPod:
        if kind is ApiKind.TRAINING:
            return Training.parse(resource, self._defaults)
        if kind is ApiKind.JOB and RESERVATION_LABEL in resource["metadata"]["labels"]:
            return Reservation.parse(resource)
        return Job.parse(resource) if kind is ApiKind.JOB else WorkerPod.parse(resource)

    def remove(self, uid: str) -> None:
        self._deleted.add(uid)
        self._forget(uid)

    def _forget(self, uid: str) -> None:
        if entry := self._entries.pop(uid, None):
            self._unschedulable.pop(uid, None)
            self._family[entry.run].discard(uid)
            if not self._family[entry.run]:
                del self._family[entry.run]
            self._on_change(entry.run)

    def keep_only(
        self, kind: ApiKind, listed: set[str], version: int, namespace: str | None, run: str | None
    ) -> None:
        """Drops what a listing at `version` should have held. A watch that restarts misses deletions."""
        for uid in list(self._family.get(run, ()) if run else self._entries):
            entry = self._entries[uid]
            in_scope = entry.kind is kind and namespace in (None, entry.namespace)
            if in_scope and uid not in listed and entry.version <= version:
                self._forget(uid)

    def age_deletions(self) -> None:
        """Called now and then: no answer that is still on its way is as old as two calls."""
        self._deleted_earlier, self._deleted = self._deleted, set()

    def training(self, run: str) -> Training | None:
        entry = self._entries.get(run)
        return entry.value if entry and isinstance(entry.value, Training) else None

    def is_new(self, run: str) -> bool:
        """It has no status, and no Job or pod."""
        training = self.training(run)
        return training is not None and training.status.phase is None and len(self._family[run]) == 1

    def trainings(self) -> Iterator[Training]:
        return filter(None, map(self.training, list(self._family)))

    def observe(self, training: Training) -> Observed:
        """Of Jobs and pods, only those that are really its own: a label alone proves nothing."""
        entries = [self._entries[uid] for uid in sorted(self._family.get(training.uid, ()))]
        values = [entry.value for entry in entries if entry.namespace == training.namespace]
        jobs = [each for each in values if isinstance(each, Job) and each.owner_uid == training.uid]
        pods = [(each, training.job_name(each.attempt)) for each in values if isinstance(each, WorkerPod)]
        return Observed(
            jobs=tuple(job for job in jobs if not job.spare and job.name != training.server_name),
            workers=tuple(pod for pod, name in pods if pod.job_name == name),
            reservations=tuple(
                each for each in values if isinstance(each, Reservation) and each.owner_uid == training.uid
            ),
            spare_jobs=tuple(job for job in jobs if job.spare),
            spares=tuple(pod for pod, name in pods if pod.job_name == spare_name(name)),
            server_job=next((job for job in jobs if job.name == training.server_name), None),
            servers=tuple(pod for pod, _ in pods if pod.job_name == training.server_name),
            nodes=self.nodes.by_name if self.nodes.readable else None,
        )

    def rivals(self, training: Training) -> tuple[Rival, ...]:
        short_of_quota = set()
        if training.status.reason in (Reason.PODS_REFUSED, Reason.UNSCHEDULABLE, Reason.YIELDED):
            neighbours = (each for each in self.trainings() if each.namespace == training.namespace)
            short_of_quota = {each.uid for each in neighbours if lacks_quota(each.status)}
        uids = {*self._unschedulable.values(), *short_of_quota} - {training.uid}
        return tuple(
            Rival(
                run=other,
                holds_nodes=any(worker.node and not worker.ended for worker in self.observe(other).workers),
                lacks_quota=other.uid in short_of_quota,
            )
            for other in filter(None, map(self.training, uids))
        )
