"""A proxy on loopback that makes the real S3 server answer as others do, which cannot run here."""

import http.client
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

CONDITIONS = ("If-Match", "If-None-Match")


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>refused</Message></Error>".encode()


def faithful(request, forward):
    return forward(request)


def old_ceph(request, forward):
    """Also Spaces. The quotes count as a part of the ETag, and parts are joined whatever the condition."""
    if request.method == "POST":
        return ignores_conditions(request, forward)
    if request.headers.get("If-Match", "").startswith('"'):
        return refusal(412, "PreconditionFailed")
    return forward(request)


def ignores_bare_etags(request, forward):
    """No known server, but one on which a blind second try without the quotes would break the fence."""
    if not request.headers.get("If-Match", '"').startswith('"'):
        del request.headers["If-Match"]
    return forward(request)


def ignores_conditions(request, forward):
    request.headers = {name: value for name, value in request.headers.items() if name not in CONDITIONS}
    return forward(request)


def refuses_conditions(request, forward):
    if any(name in request.headers for name in CONDITIONS):
        return refusal(501, "NotImplemented")
    return forward(request)


def google(request, forward):
    if request.method == "DELETE" and "uploadId" not in request.path:
        look = SimpleNamespace(method="HEAD", path=request.path, headers={}, body=b"")
        if forward(look)[0] == 404:
            return refusal(404, "NoSuchKey")
    return forward(request)


@contextmanager
def s3_proxy(server):
    """`quirk(request, forward)` gives each answer: status, headers and body, or None to hang up."""
    state = SimpleNamespace(quirk=faithful, requests=[])
    signer = S3SigV4Auth(Credentials(server.access_key, server.secret_key), "s3", server.region)

    def forward(request):
        # Signed anew, since a quirk may have changed a signed header.
        signed = AWSRequest(request.method, server.endpoint + request.path, request.headers, request.body)
        signer.add_auth(signed)
        with closing(http.client.HTTPConnection(server.endpoint.removeprefix("http://"))) as connection:
            connection.request(request.method, request.path, request.body, dict(signed.headers))
            answer = connection.getresponse()
            return answer.status, {"ETag": etag} if (etag := answer.getheader("ETag")) else {}, answer.read()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            request = SimpleNamespace(
                method=self.command,
                path=self.path,
                headers={name: self.headers[name] for name in (*CONDITIONS, "Range") if name in self.headers},
                body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
            )
            state.requests.append(request)
            if (answer := state.quirk(request, forward)) is None:
                self.close_connection = True
                return
            status, headers, body = answer
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        state.endpoint = f"http://127.0.0.1:{proxy.server_port}"
        try:
            yield state
        finally:
            proxy.shutdown()
