"""Has a node missed the renewal of its Lease? Kubernetes itself waits for five misses before it says so.

A Lease is read only while something else casts doubt on its node, and then only when a renewal is due.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from http import HTTPStatus

from mnist_api.model import Json
from mnist_operator.cluster import RECONNECTING, ApiError, ApiKind, Cluster

_NAMESPACE = "kube-node-lease"
_RENEWALS_PER_LEASE = 4
_LATE = timedelta(seconds=3)  # for the kubelet's jitter, its call, and stamps that count whole seconds
_RECHECK = timedelta(seconds=2)
_REMEMBERED = timedelta(seconds=60)


@dataclass(frozen=True)
class _Reading:
    time: datetime
    version: str | None
    """None if there is no Lease, or no right to it."""
    due: datetime
    """When the node is overdue, unless it renews before."""

    @property
    def is_overdue(self) -> bool:
        return self.time >= self.due

    @property
    def valid_until(self) -> datetime:
        return self.time + _RECHECK if self.is_overdue else self.due


class NodeLeases:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._readings: dict[str, _Reading] = {}

    def overdue(self, now: datetime) -> frozenset[str]:
        """The nodes that were overdue when they were last read, not long ago."""
        self._readings = {
            node: each for node, each in self._readings.items() if now <= each.valid_until + _REMEMBERED
        }
        return frozenset(node for node, each in self._readings.items() if each.is_overdue)

    async def check(self, nodes: Iterable[str], now: datetime) -> tuple[frozenset[str], datetime | None]:
        """Those of `nodes` that are overdue, and when that may next change."""
        found = {}
        for node in nodes:
            reading = self._readings.get(node)
            if reading is None or now >= reading.valid_until:
                reading = self._readings[node] = await self._read(node, reading, now)
            found[node] = reading
        overdue = frozenset(node for node, each in found.items() if each.is_overdue)
        return overdue, min((each.valid_until for each in found.values()), default=None)

    async def _read(self, node: str, before: _Reading | None, now: datetime) -> _Reading:
        try:
            lease = await self._cluster.get(ApiKind.LEASE, _NAMESPACE, node)
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
            lease = None
        if not lease or not (seconds := lease["spec"].get("leaseDurationSeconds")):
            return _Reading(now, None, now + _REMEMBERED)
        version, contact = lease["metadata"]["resourceVersion"], self._cluster.contact
        if before and before.version == version:
            due = before.due
        else:
            age = _age(lease, contact.server_time)
            due = now - age + timedelta(seconds=seconds / _RENEWALS_PER_LEASE) + _LATE
        # No node can renew while the API server is away.
        return _Reading(now, version, max(due, now - contact.unbroken_for + RECONNECTING))


def _age(lease: Json, server_time: datetime | None) -> timedelta:
    """By the API server's clock alone, and zero if it does not tell. A node's own clock may be wrong."""
    stamps = [each["time"] for each in lease["metadata"].get("managedFields") or [] if each.get("time")]
    if not stamps or server_time is None:
        return timedelta()
    return max(timedelta(), server_time - max(map(datetime.fromisoformat, stamps)))
