"""The only module that talks to the API server. Objects stay plain JSON, which is far cheaper than models."""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from enum import Enum
from http import HTTPStatus

import aiohttp
from kubernetes.aio import client, config

from mnist_api.model import Json
from mnist_api.names import API_VERSION, PLURAL
from mnist_api.worker import one_line

_TIMEOUT = 15
_PAGE = 500
RECONNECTING = timedelta(seconds=20)  # a kubelet's call may hang for 10 s, and it then waits up to 10 more
_LONGEST_GAP = 5  # the election calls every 2 s


class ApiKind(Enum):
    TRAINING = (f"/apis/{API_VERSION}", PLURAL)
    JOB = ("/apis/batch/v1", "jobs")
    POD = ("/api/v1", "pods")
    SERVICE = ("/api/v1", "services")
    CLAIM = ("/api/v1", "persistentvolumeclaims")
    SECRET = ("/api/v1", "secrets")
    EVENT = ("/api/v1", "events")
    NETWORK_POLICY = ("/apis/networking.k8s.io/v1", "networkpolicies")
    NODE = ("/api/v1", "nodes")
    WORKLOAD = ("/apis/kueue.x-k8s.io/v1beta2", "workloads")
    OLDER_WORKLOAD = ("/apis/kueue.x-k8s.io/v1beta1", "workloads")
    GPU_TEMPLATE = ("/apis/resource.k8s.io/v1", "resourceclaimtemplates")
    LEASE = ("/apis/coordination.k8s.io/v1", "leases")

    def path(self, namespace: str | None, name: str | None = None) -> str:
        prefix, plural = self.value
        return "/".join(filter(None, [prefix, namespace and f"namespaces/{namespace}", plural, name]))


class ApiError(Exception):
    """A failed call. `code` is the HTTP status, or None if no answer came."""

    def __init__(self, code: int | None, message: str) -> None:
        super().__init__(message)
        self.code = code


OnCall = Callable[[str, ApiError | None], None]


class Contact:
    """For how long the API server has answered without a break, and the time by its clock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._date = clock, ""
        self._since = self._last = clock()
        self._is_away, self._returned = False, -math.inf

    def answered(self, date: str) -> None:
        """`date` is the answer's Date header."""
        if self._clock() > self._last + _LONGEST_GAP:
            self._since = self._returned = self._clock()  # it may have answered only with errors
        if self._is_away:
            self._is_away, self._returned = False, self._clock()
        self._last, self._date = self._clock(), date

    def broke(self) -> None:
        self._since = self._last = self._clock()
        self._is_away = True

    @property
    def was_just_away(self) -> bool:
        """The kubelets may have yet to reach it again."""
        return self._is_away or self._clock() < self._returned + RECONNECTING.total_seconds()

    @property
    def unbroken_for(self) -> timedelta:
        return timedelta(seconds=self._last - self._since)

    @property
    def server_time(self) -> datetime | None:
        """At its last answer."""
        try:
            date = parsedate_to_datetime(self._date)
        except ValueError:
            return None
        return date if date.tzinfo else None


class Cluster:
    def __init__(self, api: client.ApiClient, on_call: OnCall | None = None) -> None:
        self._api, self._on_call = api, on_call or (lambda method, error: None)
        self._quiet_until = 0.0
        self.contact = Contact()

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, on_call: OnCall | None = None, *, kubeconfig: str | None = None
    ) -> AsyncIterator["Cluster"]:
        configuration = client.Configuration()
        if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        else:
            await config.load_kube_config(kubeconfig, client_configuration=configuration)
        # As for the watches. Looking for a proxy would cost every call two trips to a thread.
        configuration.client_session_kwargs = {"trust_env": False}
        async with client.ApiClient(configuration) as api:
            api.user_agent = "mnist-operator"
            yield cls(api, on_call)

    async def credentials(self) -> Json:
        """How to reach the same server as the same user, in the words of kopf.ConnectionInfo."""
        configuration = self._api.configuration
        header = await configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
        return {
            "server": configuration.host,
            "ca_path": configuration.ssl_ca_cert,
            "insecure": not configuration.verify_ssl,
            "token": header.split()[-1] if header else None,
            "certificate_path": configuration.cert_file,
            "private_key_path": configuration.key_file,
        }

    async def get(self, kind: ApiKind, namespace: str | None, name: str) -> Json | None:
        return await self._call("GET", kind.path(namespace, name), harmless=HTTPStatus.NOT_FOUND) or None

    async def pages(self, kind: ApiKind, namespace: str | None, **query: str) -> AsyncIterator[Json]:
        """A consistent listing, a page at a time."""
        query = {"limit": str(_PAGE)} | query
        while True:
            yield (page := await self._call("GET", kind.path(namespace), query=query))
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def create(self, kind: ApiKind, resource: Json, *, dry_run: bool = False) -> Json | None:
        """None if the name is taken."""
        path = kind.path(resource["metadata"]["namespace"])
        # Strict, so that a misspelt field of a podTemplate is refused rather than dropped.
        query = {"dryRun": "All"} if dry_run else {"fieldValidation": "Strict"}
        return await self._call("POST", path, resource, query=query, harmless=HTTPStatus.CONFLICT) or None

    async def replace(self, kind: ApiKind, resource: Json, subresource: str | None = None) -> Json | None:
        """None if the object has changed since the resourceVersion that `resource` carries."""
        metadata = resource["metadata"]
        path = kind.path(metadata["namespace"], "/".join(filter(None, [metadata["name"], subresource])))
        return await self._call("PUT", path, resource, harmless=HTTPStatus.CONFLICT) or None

    async def patch(self, kind: ApiKind, namespace: str, name: str, patch: Json) -> Json | None:
        """None if the object is gone."""
        path = kind.path(namespace, name)
        return await self._call("PATCH", path, patch, harmless=HTTPStatus.NOT_FOUND) or None

    async def delete(
        self, kind: ApiKind, namespace: str, name: str, uid: str, *, grace: int | None = None
    ) -> None:
        # Without a policy a Job's pods would be orphaned.
        options = {
            "propagationPolicy": "Background",
            "preconditions": {"uid": uid},
            "gracePeriodSeconds": grace,
        }
        await self._call("DELETE", kind.path(namespace, name), options, harmless=HTTPStatus.NOT_FOUND)

    async def _call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        query: Json | None = None,
        harmless: int = 0,
    ) -> Json:
        """The answer, or {} for the `harmless` status. Retries are the work queue's business."""
        loop = asyncio.get_running_loop()
        if (pause := self._quiet_until - loop.time()) > 0:
            await asyncio.sleep(pause)
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        _, url, headers, _, _ = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        try:
            async with asyncio.timeout(_TIMEOUT):
                response = await self._api.call_api(method, url, headers, body)
                text = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            failure = ApiError(None, f"{method} {path}: {error or type(error).__name__}")
            self.contact.broke()
        else:
            if response.status < HTTPStatus.MULTIPLE_CHOICES or response.status == harmless:
                self._on_call(method, None)
                self.contact.answered(response.headers.get("Date", ""))
                answer: Json = {} if response.status == harmless else json.loads(text)
                return answer
            if response.status == HTTPStatus.TOO_MANY_REQUESTS:  # every caller waits, not just this one
                wait = response.headers.get("Retry-After", "")
                self._quiet_until = loop.time() + (min(int(wait), 60) if wait.isdigit() else 1)
            failure = ApiError(response.status, _message(text))
        self._on_call(method, failure)
        raise failure


def _message(body: bytes) -> str:
    try:
        text = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):  # a proxy's page
        text = body.decode(errors="replace")
    return one_line(text, 700)
