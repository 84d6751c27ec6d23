"""Elects one replica with a Lease.

Election only spares the API server double work: what keeps two leaders from doing harm is that every
status write is guarded. The client library's election is not used, as it never gives the Lease back.
"""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from mnist_api.model import Json
from mnist_operator.cluster import ApiError, ApiKind, Cluster

logger = logging.getLogger(__name__)

_LEASE_SECONDS = 8  # a lost node may take the leader and a worker at once
_RETRY_SECONDS = 2


class Election:
    def __init__(self, cluster: Cluster, lease: str, identity: str) -> None:
        self._cluster, self._identity = cluster, identity
        self._namespace, self._name = lease.split("/")
        # Expiry is measured on our own clock, from when we first saw a version: nodes' clocks differ.
        self._seen: tuple[str, float] = ("", 0.0)

    async def win(self) -> None:
        while not await self._claim():
            await asyncio.sleep(_RETRY_SECONDS)
        logger.info("leading as %s", self._identity)

    async def hold(self) -> None:
        """Returns once another replica holds the Lease. While the API server is away, nobody can take it."""
        while await self._claim() is not False:
            await asyncio.sleep(_RETRY_SECONDS)
        logger.warning("another replica has taken over")

    async def resign(self) -> None:
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(3):
                lease = await self._cluster.get(ApiKind.LEASE, self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._cluster.replace(ApiKind.LEASE, lease | {"spec": {}})

    async def _claim(self) -> bool | None:
        """Takes or renews the Lease. False if another holds it, None if that could not be settled."""
        try:
            lease = await self._cluster.get(ApiKind.LEASE, self._namespace, self._name)
            if lease is None:
                new = {"metadata": {"namespace": self._namespace, "name": self._name}, "spec": self._record()}
                written = await self._cluster.create(ApiKind.LEASE, new)
            elif lease["spec"].get("holderIdentity") in (None, "", self._identity) or self._expired(lease):
                written = await self._cluster.replace(ApiKind.LEASE, lease | {"spec": self._record()})
            else:
                return False
        except ApiError as error:
            logger.warning("cannot reach the Lease: %s", error)
            return None
        return True if written else None

    def _expired(self, lease: Json) -> bool:
        version = lease["metadata"]["resourceVersion"]
        if self._seen[0] != version:
            self._seen = version, time.monotonic()
        return time.monotonic() - self._seen[1] >= _LEASE_SECONDS

    def _record(self) -> Json:
        return {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
