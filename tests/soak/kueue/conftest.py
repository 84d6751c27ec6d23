"""Kueue itself with its webhooks, as a process beside the API server. `hack/soak kueue` builds it."""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.cluster.conftest import namespace  # noqa: F401
from tests.cluster.kube import kubectl, until

_PORT = 9443
_CONFIG = {
    "apiVersion": "config.kueue.x-k8s.io/v1beta2",
    "kind": "Configuration",
    "metrics": {"bindAddress": "0"},
    "health": {"healthProbeBindAddress": "127.0.0.1:9444"},
    "leaderElection": {"leaderElect": False},
    "internalCertManagement": {"enable": False},
    "integrations": {"frameworks": ["batch/job"]},
    "featureGates": {"VisibilityOnDemand": False},
}
# It reads a certificate from a fixed place, so it gets an /etc of its own.
_START = """mount -t tmpfs none /etc && mkdir -p /etc/kueue/metrics &&
ln -s "$0" /etc/kueue/metrics/certs && exec "$@"
"""


@pytest.fixture(scope="session", autouse=True)
def _kueue(tmp_path_factory):
    source, folder = Path(os.environ["KUEUE_SOURCE"]), tmp_path_factory.mktemp("kueue")
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=kueue -addext subjectAltName=IP:127.0.0.1"
    files = "-keyout", folder / "tls.key", "-out", folder / "tls.crt"
    subprocess.run(["openssl", *certificate.split(), *files], check=True, capture_output=True)
    webhook = {"host": "127.0.0.1", "port": _PORT, "certDir": str(folder)}
    (folder / "config.json").write_text(json.dumps(_CONFIG | {"webhook": webhook}))
    kubectl("apply", "--server-side", "-f", source / "config/components/crd/bases")
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    command = [os.environ["KUEUE_PROGRAM"], "--config", folder / "config.json"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["unshare", "--mount", "sh", "-c", _START, folder, *command], stderr=log) as kueue,
    ):
        hooks = _webhooks(source, (folder / "tls.crt").read_bytes())
        try:
            kubectl("apply", "-f", "-", given=hooks)
            flavor = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "ResourceFlavor"}
            flavor["metadata"] = {"name": "any"}
            until(lambda: not kubectl("apply", "-f", "-", given=flavor, check=False).returncode, "Kueue", 60)
            yield
        finally:
            kubectl("delete", "-f", "-", given=hooks)
            kueue.kill()


def _webhooks(source, certificate):
    configurations = list(YAML(typ="safe").load_all(source / "config/components/webhook/manifests.yaml"))
    for each in configurations:
        each["webhooks"] = [
            hook
            for hook in each["webhooks"]
            if hook["rules"][0]["apiGroups"] in (["batch"], ["kueue.x-k8s.io"])
        ]
        for hook in each["webhooks"]:
            url = f"https://127.0.0.1:{_PORT}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": base64.b64encode(certificate).decode()}
    return {"apiVersion": "v1", "kind": "List", "items": configurations}
