"""The few calls of MLflow's REST API that a run needs. Its own client would not fit into every pod."""

import base64
import contextlib
import http.client
import json
import os
import posixpath
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from mnist_api.model import Json
from mnist_api.tracking import PASSWORD_VARIABLE, TOKEN_VARIABLE, USER_VARIABLE, Mlflow
from mnist_api.worker import one_line

IDENTITY_TAG = "mnist.uid"
MOST_METRICS = 1000  # of one request
_MOST_WORDS = 100  # parameters or tags of one request
_TIMEOUT_SECONDS = 20
_AUTHORITY_VARIABLE = "MLFLOW_TRACKING_SERVER_CERT_PATH"
_CLIENT_CERTIFICATE_VARIABLE = "MLFLOW_TRACKING_CLIENT_CERT_PATH"
_INSECURE_VARIABLE = "MLFLOW_TRACKING_INSECURE_TLS"
_WORKSPACE_VARIABLE = "MLFLOW_WORKSPACE"


class MlflowError(Exception):
    """The server cannot be reached, or has refused."""


@dataclass(frozen=True, kw_only=True)
class TrackedRun:
    id: str
    url: str
    status: str
    parameters: set[str]
    steps: dict[str, int]
    """The last step that the server has of each metric."""


def key_of(name: str) -> str:
    """MLflow refuses a whole request for one name that it could not use as a path."""
    key = re.sub(r"[^\w\-. /]", "_", name)[:250]
    is_plain = posixpath.normpath(key) == key and not key.startswith((".", "/"))
    return key if is_plain else re.sub(r"[./]", "_", key)


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


class Server:
    def __init__(self, settings: Mlflow) -> None:
        self._settings, self._uri = settings, settings.uri.rstrip("/")
        self._workspace = os.environ.get(_WORKSPACE_VARIABLE, "").strip()

    def experiment(self) -> str:
        """Its id."""
        name = self._settings.experiment
        by_name = f"experiments/get-by-name?{urlencode({'experiment_name': name})}"
        if not (found := self._call(by_name, expected="RESOURCE_DOES_NOT_EXIST")):
            # Another run of a sweep may be quicker.
            self._call("experiments/create", {"name": name}, expected="RESOURCE_ALREADY_EXISTS")
            found = self._call(by_name)
        experiment = str(found["experiment"]["experiment_id"])
        if found["experiment"].get("lifecycle_stage") == "deleted":  # its name stays taken
            raise MlflowError(
                f"MLflow's experiment {name} is deleted: restore it with `mlflow experiments restore "
                f"--experiment-id {experiment}`, or name another in tracking.mlflow.experiment"
            )
        return experiment

    def run(self, experiment: str, *, identity: str, name: str, began: float) -> TrackedRun:
        """The one with this identity, which is created if need be."""
        search = {"experiment_ids": [experiment], "filter": f"tags.`{IDENTITY_TAG}` = '{identity}'"}
        found = self._call("runs/search", search | {"order_by": ["attributes.start_time ASC"]}).get("runs")
        if not found:
            new = {"experiment_id": experiment, "run_name": name, "start_time": milliseconds(began)}
            found = [self._call("runs/create", new | {"tags": _pairs({IDENTITY_TAG: identity})})["run"]]
        run_id, data = found[0]["info"]["run_id"], found[0].get("data", {})
        query = f"?{urlencode({'workspace': self._workspace})}" if self._workspace else ""
        return TrackedRun(
            id=run_id,
            status=found[0]["info"].get("status", ""),
            url=f"{self._uri}/#/experiments/{experiment}/runs/{run_id}{query}",
            parameters={each["key"] for each in data.get("params", [])},
            steps={each["key"]: int(each.get("step", 0)) for each in data.get("metrics", [])},
        )

    def log_metrics(self, run: TrackedRun, metrics: list[Json]) -> None:
        self._call("runs/log-batch", {"run_id": run.id, "metrics": metrics})

    def log_words(self, run: TrackedRun, kind: str, words: Mapping[str, str]) -> None:
        """`kind` is params or tags."""
        pairs = _pairs(words)
        for first in range(0, len(pairs), _MOST_WORDS):
            self._call("runs/log-batch", {"run_id": run.id, kind: pairs[first : first + _MOST_WORDS]})

    def set_status(self, run: TrackedRun, status: str) -> None:
        end = {} if status == "RUNNING" else {"end_time": milliseconds(time.time())}
        self._call("runs/update", {"run_id": run.id, "status": status, **end})

    def _call(self, route: str, body: Json | None = None, *, expected: str | None = None) -> Json:
        """The answer is empty if the server refuses with the `expected` code."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._uri}/api/2.0/mlflow/{route}", data)
        request.add_header("Content-Type", "application/json")
        if self._workspace:
            request.add_header("X-MLFLOW-WORKSPACE", self._workspace)
        trust = _trust() if self._uri.startswith("https:") else None
        if login := _authorization():
            request.add_unredirected_header("Authorization", login)
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=trust) as answer:
                return dict(json.load(answer))
        except urllib.error.HTTPError as error:
            code, text = "", error.read(4096).decode(errors="replace")
            with contextlib.suppress(ValueError, KeyError, TypeError):
                code, text = (str(json.loads(text)[field]) for field in ("error_code", "message"))
            if code == expected:
                return {}
            raise self._refusal(error.code, text) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or error
            fix = "check it, and the uri"
            if isinstance(cause, ssl.SSLCertVerificationError):
                fix = f"set {_AUTHORITY_VARIABLE} to the certificate of its authority"
            elif isinstance(cause, ssl.SSLError) and "CERTIFICATE" in str(cause):
                fix = f"set {_CLIENT_CERTIFICATE_VARIABLE} to a certificate and key that it accepts"
            raise MlflowError(f"cannot reach MLflow at {self._uri} ({cause}): {fix}") from None
        except (ValueError, TypeError):
            raise MlflowError(f"{self._uri} does not answer as MLflow does: correct the uri") from None

    def _refusal(self, status: int, text: str) -> MlflowError:
        fix = "check the server, and the uri"
        if "Host header" in text:
            fix = "add that host to the server's --allowed-hosts"
        elif "workspace" in text.lower() and status not in (401, 403):
            fix = f"check {_WORKSPACE_VARIABLE}, which is {self._workspace or 'not set'}"
        elif status in (401, 403):
            secret = self._settings.secret_name
            where = f"the Secret {secret}" if secret else "tracking.mlflow.secretName"
            fix = f"check {USER_VARIABLE} and {PASSWORD_VARIABLE}, or {TOKEN_VARIABLE} (in a pod, {where})"
        return MlflowError(f"MLflow at {self._uri} answered {status} ({one_line(text, 120)}): {fix}")


def _trust() -> ssl.SSLContext:
    """From the variables that MLflow's client reads, and those of `requests`, on which that is built."""
    is_insecure = os.environ.get(_INSECURE_VARIABLE, "").lower() in ("true", "1")
    if is_insecure and os.environ.get(_AUTHORITY_VARIABLE):
        raise MlflowError(f"{_INSECURE_VARIABLE} and {_AUTHORITY_VARIABLE} are both set: remove one")
    bundles = () if is_insecure else (_AUTHORITY_VARIABLE, "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    variable = next(filter(os.environ.get, bundles), "")
    try:
        authority = os.environ.get(variable)
        if authority and Path(authority).is_dir():
            trust = ssl.create_default_context(capath=authority)
        else:
            trust = ssl.create_default_context(cafile=authority)
        if own := os.environ.get(variable := _CLIENT_CERTIFICATE_VARIABLE):
            trust.load_cert_chain(own, password="")  # or OpenSSL would ask for one
    except OSError as error:
        raise MlflowError(f"cannot load {variable} ({error}): set it to a readable PEM file") from None
    if is_insecure:
        trust.check_hostname, trust.verify_mode = False, ssl.CERT_NONE
    return trust


def _authorization() -> str | None:
    """A Secret that was made from a file or by echo ends in a newline."""
    user, password, token = (
        os.environ.get(name, "").strip("\r\n") for name in (USER_VARIABLE, PASSWORD_VARIABLE, TOKEN_VARIABLE)
    )
    if user and password:
        return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    return f"Bearer {token}" if token else None


def _pairs(words: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in words.items()]
