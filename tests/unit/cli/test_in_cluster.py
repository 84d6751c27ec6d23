"""The client in a pod without kubectl, against a stand-in for the API server on loopback."""

import asyncio
import hashlib
import json
import random
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from aiohttp import web
from kubernetes.config import incluster_config
from urllib3.exceptions import HTTPError

from mnist_client import Client, MnistError
from mnist_client.kube import connection, in_cluster
from mnist_client.kube.connection import ClusterError, ClusterTimeoutError
from mnist_client.kube.in_cluster import InCluster
from mnist_client.kube.runs import RESOURCE
from tests.unit.cli.samples import run

LARGE = random.Random(0).randbytes(3_000_000)


class ApiServer:
    """The name of an object or of a pod says how it is answered."""

    def __init__(self):
        self.requests = []

    async def answer(self, request):
        self.requests.append(request)
        if "/silent" in request.path:
            await asyncio.sleep(600)
        if "/gone" in request.path or "/secret" in request.path:
            status, reason = (404, "NotFound") if "/gone" in request.path else (403, "Forbidden")
            return web.json_response({"reason": reason, "message": "no"}, status=status)
        if "/busy" in request.path and len(self.requests) % 3:
            return web.Response(
                status=429, text="Too many requests", headers={"Retry-After": request.path[-1]}
            )
        if "/unknown" in request.path:
            return web.Response(status=404, text="404 page not found")
        if request.path.endswith("/exec"):
            return await self.execute(request)
        if request.path.endswith("/log"):
            await (log := web.StreamResponse()).prepare(request)
            await log.write(b"first\n")
            await asyncio.sleep(600)
        return web.json_response(await request.json() if request.can_read_body else run())

    async def execute(self, request):
        version = "v4" if "/old" in request.path else "v5"
        await (socket := web.WebSocketResponse(protocols=[f"{version}.channel.k8s.io"])).prepare(request)
        command, given = request.query.getall("command"), b""
        if request.query["stdin"] == "true":
            async for message in socket:
                if message.data == b"\xff\x00":
                    break
                given += message.data[1:]
        output = hashlib.sha256(given).digest() if given else LARGE
        for first in range(0, len(output), 32768):
            await socket.send_bytes(b"\x01" + output[first : first + 32768])
        if command == ["fail"]:
            await socket.send_bytes(b"\x02the storage is full")
        if command != ["cut"]:
            await socket.send_bytes(
                b'\x03{"status": "%s"}' % (b"Failure" if command == ["fail"] else b"Success")
            )
        await socket.close()
        return socket


@pytest.fixture
def server(tmp_path, monkeypatch):
    key, certificate, token = tmp_path / "key", tmp_path / "ca.crt", tmp_path / "token"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    token.write_text("first")
    (tmp_path / "namespace").write_text("team")
    server, started = ApiServer(), threading.Event()

    async def serve():
        server.loop, server.ended = asyncio.get_running_loop(), asyncio.Event()
        listener = await server.loop.create_server(web.Server(server.answer), "127.0.0.1", 0, ssl=tls)
        server.port = listener.sockets[0].getsockname()[1]
        started.set()
        await server.ended.wait()
        listener.close()

    (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
    assert started.wait(30)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(certificate))
    monkeypatch.setattr(in_cluster, "TOKEN", token)
    monkeypatch.setattr(connection, "_CHECK_SECONDS", 0.05)
    in_cluster._configuration.cache_clear()
    yield server
    in_cluster._configuration.cache_clear()
    server.loop.call_soon_threadsafe(server.ended.set)
    thread.join()


def output(cluster, pod, *command, write=None):
    with cluster.execute(pod, *command, write=write) as stream:
        return stream.read()


def test_client_without_kubectl_uses_the_pods_namespace_and_its_newest_token(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert Client().get("demo").name == "demo"
    (tmp_path / "token").write_text("second")
    later = SimpleNamespace(now=lambda: datetime.now() + timedelta(minutes=2))  # noqa: DTZ005
    monkeypatch.setattr(incluster_config, "datetime", SimpleNamespace(datetime=later))
    Client().get("demo")
    assert server.requests[0].path == "/apis/training.mnist.dev/v1/namespaces/team/mnisttrainings/demo"
    assert [each.headers["Authorization"].split()[1] for each in server.requests] == ["first", "second"]


def test_every_request_impersonates_the_user_and_passes_by_a_proxy(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{server.port}")  # which speaks only TLS
    cluster, changes = InCluster({"as": "ann"}), {"spec": {"workers": None}}
    assert cluster.patch(RESOURCE, "demo", changes) == changes
    output(cluster, "pod", "true")
    assert [each.headers["Impersonate-User"] for each in server.requests] == ["ann", "ann"]
    assert server.requests[0].content_type == "application/merge-patch+json"


def test_refusals_read_as_they_do_through_kubectl(server):
    cluster = InCluster()
    assert (cluster.get("pod", "gone"), cluster.delete("pod", "gone")) == (None, None)
    for refused in (lambda: cluster.get("pod", "secret"), lambda: output(cluster, "secret", "true")):
        with pytest.raises(ClusterError, match=r"^Error from server \(Forbidden\): no$"):
            refused()
    with pytest.raises(ClusterError, match="install the mnist-operator chart"):
        cluster.get(RESOURCE, "unknown")


def test_command_takes_and_gives_any_bytes_and_never_ends_quietly(server):
    cluster = InCluster()
    assert output(cluster, "pod", "cat", "a b&c") == LARGE
    assert server.requests[0].query.getall("command") == ["cat", "a b&c"]
    assert (
        output(cluster, "pod", "sum", write=lambda stdin: stdin.write(LARGE))
        == hashlib.sha256(LARGE).digest()
    )
    with pytest.raises(ClusterError, match="the storage is full"):
        output(cluster, "pod", "fail")
    with pytest.raises(ClusterError, match="closed before its command had ended"):
        output(cluster, "pod", "cut")
    with pytest.raises(MnistError, match=r"needs Kubernetes 1\.30"):
        output(cluster, "old", "sum", write=print)


@pytest.mark.parametrize(
    "ask",
    [
        lambda cluster: cluster.log("silent"),
        lambda cluster: cluster.log("pod"),
        lambda cluster: output(cluster, "silent", "true"),
    ],
    ids=["no answer", "half an answer", "no command"],
)
def test_request_that_hangs_is_ended_and_not_sent_again(server, ask):
    begun = time.monotonic()
    with pytest.raises(ClusterTimeoutError):
        ask(InCluster().within(1))
    assert (time.monotonic() - begun < 20, len(server.requests)) == (True, 1)


def test_request_that_its_check_ends_fails_even_if_the_reader_sees_no_error(server):
    with (
        pytest.raises(ClusterTimeoutError),
        InCluster().within(1).watch("/pod/log") as answer,
        suppress(HTTPError),
    ):
        answer.read()


def test_followed_log_comes_line_by_line_until_it_is_closed(server):
    stream = InCluster().follow_log("pod", tail=-1, since_time="", timestamps=True)
    assert next(lines := iter(stream.lines)) == b"first\n"
    stream.close()
    assert (list(lines), dict(server.requests[0].query)) == ([], {"timestamps": "true", "follow": "true"})


def test_plugin_starts_without_the_kubernetes_package():
    program = "import json, sys, mnist_cli.__main__; print(json.dumps(list(sys.modules)))"
    assert not {"kubernetes", "websocket"} & set(
        json.loads(subprocess.check_output([sys.executable, "-c", program]))
    )


def test_request_is_sent_again_when_a_busy_server_says_to(server, monkeypatch):
    monkeypatch.setattr(connection, "_BUSY_SECONDS", (0, 0))
    assert (InCluster().patch("pod", "busy-0", {"a": 1}), len(server.requests)) == ({"a": 1}, 3)
    with pytest.raises(ClusterTimeoutError):
        InCluster().within(0.5).get("pod", "busy-9")
    assert len(server.requests) <= 4
