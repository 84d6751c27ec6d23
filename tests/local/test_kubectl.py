"""The real kubectl, with a login plugin and a busy API server that are stand-ins on loopback."""

import json
import os
import pty
import select
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mnist_client.kube.connection import ClusterError
from mnist_client.kube.kubectl import Kubectl
from tests.programs import require_program

LOGIN = """printf 'Code: ' >&2; read code
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential",
"status": {"token": "'$code'"}}'"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.refusals -= 1
        busy = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "TooManyRequests"}
        answer = {"login": self.headers["Authorization"]}
        self.send_response(429 if self.server.refusals >= 0 else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(busy | {"code": 429} if self.server.refusals >= 0 else answer).encode())

    def do_POST(self):
        self.rfile.read(2)
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    require_program("kubectl")
    key, certificate = tmp_path / "key", tmp_path / "ca.crt"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket, server.refusals = tls.wrap_socket(server.socket, server_side=True), 0
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Always"}
        users = {
            "token": {"token": "given"},
            "plugin": {"exec": plugin | {"command": "sh", "args": ["-c", LOGIN]}},
        }
        cluster = {
            "server": f"https://127.0.0.1:{server.server_port}",
            "certificate-authority": str(certificate),
        }
        config = {
            "clusters": [{"name": "here", "cluster": cluster}],
            "users": [{"name": name, "user": user} for name, user in users.items()],
            "contexts": [{"name": name, "context": {"cluster": "here", "user": name}} for name in users],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "call",
    [
        "print(cluster.read('/x'))",
        "print(cluster.run('create', '--raw=/x', '--filename=-', given={'a': 1}))",
        "with cluster.watch('/x') as lines: print(*lines)",
    ],
    ids=["read", "create", "watch"],
)
def test_login_plugin_asks_on_the_terminal_and_is_answered(server, call):
    program = (
        f"from mnist_client.kube.kubectl import Kubectl\ncluster = Kubectl({{'context': 'plugin'}})\n{call}"
    )
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], stdin=terminal, **pipes) as client:
        prompt = select.select([client.stderr], [], [], 60)[0] and client.stderr.read1()
        os.write(keyboard, b"1234\n")
        output, errors = client.communicate(timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert (prompt, errors, b"Bearer 1234" in output) == (b"Code: ", b"", True)


def test_request_that_a_busy_server_turns_away_is_sent_again_for_a_while(server, monkeypatch):
    monkeypatch.setattr("mnist_client.kube.connection._BUSY_SECONDS", (0, 0))
    cluster, server.refusals = Kubectl({"context": "token"}), 2
    assert cluster.read("/x") == {"login": "Bearer given"}
    server.refusals = 3
    with pytest.raises(ClusterError, match="too busy"):
        cluster.read("/x")
