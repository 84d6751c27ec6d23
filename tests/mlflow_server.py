"""A real MLflow server for tests, with a database and a login."""

import base64
import json
import os
import secrets
import signal
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from tests.programs import free_ports, require_program, wait_until_serving

_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class MlflowServer:
    """Listens only on `host`, and keeps its data and its port from one `start` to the next."""

    def __init__(self, host, folder):
        self._program, self._folder, self._process = require_program("mlflow"), folder, None
        (port,) = free_ports(host, 1)
        self._address, self.uri = (f"--host={host}", f"--port={port}"), f"http://{host}:{port}"
        self.login = {"MLFLOW_TRACKING_USERNAME": "admin", "MLFLOW_TRACKING_PASSWORD": secrets.token_hex(12)}

    def start(self):
        if self._process:
            return
        variables = {
            "HOME": str(self._folder),
            "DO_NOT_TRACK": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_AUTH_ADMIN_PASSWORD": self.login["MLFLOW_TRACKING_PASSWORD"],
            "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16),
        }
        flags = (
            "--app-name=basic-auth",
            "--backend-store-uri=sqlite:///mlflow.db",
            "--workers=1",
            "--enable-workspaces",
            *self._address,
        )
        with (log := self._folder / "mlflow.log").open("ab") as output:
            self._process = subprocess.Popen(
                [self._program, "server", *flags],
                cwd=self._folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        wait_until_serving(self._process, self._serves, log)

    def stop(self):
        """At once, as in an outage."""
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    @contextmanager
    def frozen(self):
        """It takes connections, and answers none until it wakes."""
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def runs(self, experiment):
        with suppress(urllib.error.HTTPError):
            found = self._call("experiments/get-by-name", experiment_name=experiment)["experiment"]
            return self._call("runs/search", {"experiment_ids": [found["experiment_id"]]}).get("runs", [])
        return []

    def delete_experiment(self, experiment_id):
        self._call("experiments/delete", {"experiment_id": experiment_id})

    def create_workspace(self, name):
        self._call("workspaces", {"name": name}, version="3.0")

    def history(self, run, key):
        """Each value with its step, as often as the server has it."""
        found = self._call(
            "metrics/get-history", run_id=run["info"]["run_id"], metric_key=key, max_results=25000
        )
        return sorted((int(each.get("step", 0)), each["value"]) for each in found.get("metrics", []))

    def _call(self, route, body=None, version="2.0", **query):
        login = base64.b64encode(":".join(self.login.values()).encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Content-Type": "application/json"}
        url = f"{self.uri}/api/{version}/mlflow/{route}?{urlencode(query)}"
        with _HTTP.open(
            urllib.request.Request(url, body and json.dumps(body).encode(), headers), timeout=60
        ) as answer:
            return json.load(answer)

    def _serves(self):
        with suppress(OSError):
            return self._call("experiments/get", experiment_id="0")
        return False


def pairs(run, kind):
    """Its params, tags or last metrics."""
    return {each["key"]: each["value"] for each in run["data"].get(kind, [])}
